"""The code in the README and the docs runs, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import ROOT, SGD, Cluster, missing, needs_module, needs_program, run
from .tables import drop_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples" / "README.md"]
BLOCK = re.compile(r"^```(python|sh|js)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Lines of our own command, in which a shell would have only quotes and comments to handle.
PLAIN_COMMANDS = re.compile(r"(paramserver( +([\w./:=,-]+|'[^'\n]*'))*( +#.*)?\n)+")
TYPESCRIPT = ROOT / "clients" / "typescript"
# These pages go on from a table that the reader already has.
WITH_ITEMS = {"checkpoints.md", "formats.md", "monitoring.md"}
# The tutorial starts servers of its own, and has its own test.
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text()) and page.stem != "tutorial"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ps.local(checkpoint_dir=tmp_path_factory.mktemp("checkpoints")) as client:
        yield client


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_code_blocks(server, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARAMSERVER_URL", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    drop_tables(server)
    if page.name in WITH_ITEMS:
        server.sparse_table("items", dim=2, optimizer=SGD).push([7], np.ones((1, 2)))
        assert run("export", "items.safetensors", "--table=items").returncode == 0

    names, has_started_one = {"__name__": __name__}, False
    for language, text in BLOCK.findall(page.read_text()):
        code = text.replace("http://127.0.0.1:8000", server.url)
        if language == "python":
            for module in re.findall(r"import (torch|faiss)", code):
                needs_module(module)
            exec(compile(code, page.name, "exec"), names)
            continue
        if language == "sh" and PLAIN_COMMANDS.fullmatch(code):
            if has_started_one:  # Imports are most of a command's time, so the others are forked.
                for line in code.splitlines():
                    done = run(*shlex.split(line, comments=True)[1:])
                    assert done.returncode == 0, line + done.stderr
                continue
            has_started_one = True
        if language == "js" and not (TYPESCRIPT / "dist").exists():
            missing("`npm ci` in clients/typescript")
        command = {
            "sh": ["bash", "-ec", f'curl() {{ command curl --fail "$@"; }}\n{code}'],
            "js": ["node", "--input-type=module", "--eval", code],
        }[language]
        needs_program(command[0])
        folder = TYPESCRIPT if language == "js" else tmp_path
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=120)
        assert done.returncode == 0, code + done.stderr


def test_adding_a_kind_of_table_as_the_architecture_page_says(tmp_path):
    text = (ROOT / "docs" / "architecture.md").read_text()
    code = re.search(r"```python notest\n(.*?)```", text, re.DOTALL)[1]
    (tmp_path / "counter.py").write_text(code)
    script = f"from paramserver.app import tables; tables.__path__.append({str(tmp_path)!r})"
    script += "\nimport paramserver.app.tables.counter"
    cluster = Cluster(2, tmp_path, checkpoint_dir=tmp_path / "saved")
    for server in cluster.servers:
        server.command = [
            sys.executable,
            "-c",
            f"{script}\nfrom paramserver.app.cli import main; main()",
        ]

    def post(rank, path, **body):
        return httpx.post(f"{cluster.urls[rank]}/v1/{path}", json=body, trust_env=False).json()

    with cluster:
        post(0, "tables", name="visits", kind="counter")
        assert [post(rank, "tables/visits/add", amount=2)["total"] for rank in (0, 1)] == [2, 4]
        post(1, "checkpoints", name="four")
        post(0, "tables/visits/add")
        post(1, "checkpoints/four/load")
        assert post(1, "tables/visits/add")["total"] == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
