"""The manual builds into a site, whose reference has every public call."""

import inspect
import json
import re
import subprocess
import sys
import textwrap

import pytest

import paramserver as ps

from ..helpers import ROOT, needs_module
from .tables import drop_tables

MODULES = ["paramserver", "paramserver.torch", "paramserver.ray"]
# They only keep torch's own behaviour, and torch documents that.
AS_IN_TORCH = {"extra_repr", "named_parameters", "parameters"}


def build(root, site):
    needs_module("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, capture_output=True, text=True, cwd=root)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    done = build(ROOT, site)
    assert done.returncode == 0, done.stderr
    return site


def public_calls(module_name):
    """Each exported class and function, and each method and property, by its dotted name."""
    if module_name != "paramserver":
        needs_module(module_name.removeprefix("paramserver."))
    module = needs_module(module_name)
    for name in module.__all__:
        exported = getattr(module, name)
        yield f"{module_name}.{name}", exported
        if not inspect.isclass(exported) or exported is ps.AsyncClient:  # Its calls are Client's.
            continue
        for base in exported.__mro__:
            is_listed_apart = base is not exported and base.__name__ in module.__all__
            if is_listed_apart or not base.__module__.startswith("paramserver"):
                continue
            for member in vars(base).keys() - AS_IN_TORCH:
                value = getattr(exported, member, None)
                if member[0] != "_" and (inspect.isroutine(value) or isinstance(value, property)):
                    yield f"{module_name}.{name}.{member}", value


def test_the_async_client_has_the_calls_of_the_blocking_one():
    assert dir(ps.AsyncClient) == dir(ps.Client)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_call_has_a_docstring(module):
    calls = dict(public_calls(module))
    calls.pop("paramserver.AnyTable", None)  # An alias has its docstring in the source only.
    # A named tuple without a docstring gets one that lists its fields.
    assert not [name for name, call in calls.items() if re.match(r"$|\w+\(", call.__doc__ or "")]


@pytest.mark.parametrize("module", MODULES)
def test_every_public_call_is_in_the_reference(site, module):
    pages = "".join(page.read_text() for page in site.glob("reference/*.html"))
    headings = set(re.findall(r'<h\d id="([^"]+)"', pages))
    assert dict(public_calls(module)).keys() - headings == set()


@pytest.mark.parametrize("module", ["paramserver", "paramserver.torch"])
def test_the_examples_in_the_docstrings_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = [
        (name, textwrap.dedent(code))
        for name, call in public_calls(module)
        for code in re.findall(r"```python\n(.*?)```", call.__doc__ or "", re.DOTALL)
    ]
    assert examples
    with ps.local(checkpoint_dir="checkpoints") as server:
        for name, code in examples:
            with ps.Client(server.url) as client:
                code = code.replace("http://127.0.0.1:8000", server.url)
                exec(compile(code, name, "exec"), {"ps": ps, "client": client})
            drop_tables(server)


def test_the_reference_has_the_commands_and_their_flags(site):
    page = (site / "reference" / "cli.html").read_text()
    for text in ["paramserver serve", "--data-dir", "paramserver checkpoint save", "--base"]:
        assert text in page


def test_search_covers_the_guides_and_the_reference(site):
    index = json.loads((site / "search" / "search_index.json").read_text())
    found = {entry["location"] for entry in index["docs"]}
    assert {"glossary.html#pour", "reference/client.html#paramserver.Client.batch"} <= found


def test_no_page_loads_anything_from_another_host(site):
    for page in site.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*="(?:https?:)?//.*', page.read_text())


def test_no_code_fence_is_left_as_text(site):
    for page in [*site.glob("*.html"), *site.glob("reference/*.html")]:
        assert not re.findall(r"(?:<p>|^)```.*", page.read_text(), re.MULTILINE), page.name


def test_strict_mode_refuses_broken_links_and_takes_those_to_the_repository(tmp_path):
    links = ["../examples/a.py", "../examples/gone.py", "gone.md", "../examples/README.md#nowhere"]
    for folder in ("docs", "examples"):
        (tmp_path / folder).mkdir()
    (tmp_path / "docs" / "hooks").symlink_to(ROOT / "docs" / "hooks")
    (tmp_path / "docs" / "index.md").write_text(" ".join(f"[link]({link})" for link in links))
    (tmp_path / "examples" / "README.md").write_text("# Examples")
    (tmp_path / "examples" / "a.py").write_text("print(1)")
    own = {"INHERIT": str(ROOT / "mkdocs.yml"), "nav": ["index.md"], "plugins": [], "watch": []}
    (tmp_path / "mkdocs.yml").write_text(json.dumps(own))

    done = build(tmp_path, tmp_path / "site")
    refused = re.findall(r"WARNING.*? link '(.*?)'", done.stderr)
    assert done.returncode != 0
    assert sorted(refused) == [links[1], "gone.md", "repository/examples/README.md#nowhere"]
