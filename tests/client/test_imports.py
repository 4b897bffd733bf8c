"""The client's modules import each other one way."""

import ast
import graphlib
import re
from importlib.util import resolve_name

from ..helpers import ROOT


def python_imports():
    """Each module of the client, with the client's modules that it imports."""
    root = ROOT / "clients/python"
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "paramserver").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        package = ".".join(path.parent.relative_to(root).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{source}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else source for name in names}
    return graph


def test_the_python_client_has_no_import_cycle():
    graph = python_imports()
    assert "paramserver._session" in graph["paramserver._client"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_typescript_client_has_no_import_cycle():
    graph = {
        path.stem: re.findall(r'from "\./(\w+)\.js"', path.read_text())
        for path in (ROOT / "clients/typescript/src").glob("*.ts")
    }
    assert "tables" in graph["client"]
    graphlib.TopologicalSorter(graph).prepare()
