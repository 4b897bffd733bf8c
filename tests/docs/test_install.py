"""The README's two commands install what they need, and the first no more."""

import os
import re
import shlex
import subprocess

from ..helpers import ROOT, needs_program


def packages_for(program):
    """What the README's `uv run ... program` would install, on any platform and Python."""
    readme = (ROOT / "README.md").read_text()
    options = re.search(rf"^uv run (.*?){program}\b", readme, re.MULTILINE)[1]
    uv = os.environ.get("UV") or needs_program("uv")
    command = [uv, "export", "--frozen", "--offline", "--no-hashes", *shlex.split(options)]
    listed = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout
    return {"paramserver", *re.findall(r"^(\S+)==", listed, re.MULTILINE)}


def test_the_demo_installs_at_most_60_packages():
    packages = packages_for("paramserver demo")
    assert {"fastapi", "numba"} <= packages
    assert not packages & {"ray", "playwright", "pytest", "torch"}
    assert len(packages) <= 60


def test_the_second_command_brings_the_tools_of_the_tests():
    assert {"pytest", "pytest-xdist", "hypothesis", "mkdocs"} <= packages_for("pytest")
