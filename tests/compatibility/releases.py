"""Earlier releases, from git history, beside the current code.

A release is unpacked as its wheel would be, and put first on the path of the processes that use it.
It shares this environment's dependencies, so nothing is downloaded and nothing here changes.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest

from ..helpers import ROOT, Cluster, Server

# Each public release's commit, and the newest stored format that it reads.
RELEASES = {
    "825f151": 1,
}


class Version(NamedTuple):
    """An installed release, or without a folder the current code."""

    folder: Path | None = None
    format: int | None = None

    @property
    def env(self):
        return self.folder and os.environ | {"PYTHONPATH": str(self.folder)}

    def launch(self, program, *arguments):
        """Start one of the programs beside this file."""
        command = [sys.executable, "-P", Path(__file__).with_name(program), *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=self.env, text=True, **pipes)

    def answer(self, process):
        """What the program printed, given that it used this version and no other."""
        with process:
            try:
                output = process.communicate(timeout=200)[0]
            finally:
                process.kill()
        assert process.returncode == 0
        result = json.loads(output)
        assert Path(result.pop("package")).is_relative_to(self.folder or ROOT / "clients")
        return result

    def run(self, program, *arguments):
        return self.answer(self.launch(program, *arguments))

    def servers(self, count, folder, **flags):
        """One server or a cluster, with data and checkpoints in `folder`."""
        flags |= {"env": self.env, "log_level": "warning", "checkpoint_dir": folder / "checkpoints"}
        if count == 1:
            return Server(data_dir=folder / "data", **flags)
        return Cluster(count, folder, **flags)


CURRENT = Version()


def install(commit, parent):
    """Kept between runs, since compiling its kernels takes longer than all else."""
    folder = parent / commit
    if not folder.exists():
        archive = shutil.which("git") and subprocess.run(
            ["git", "archive", commit, "app", "clients"], cwd=ROOT, capture_output=True
        )
        if not archive or archive.returncode:
            pytest.skip(f"git history lacks release {commit}")
        with TemporaryDirectory(dir=parent) as scratch:
            tree = Path(scratch, "tree")
            tree.mkdir()
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
            (tree / "clients" / "python" / "paramserver").rename(tree / "paramserver")
            (tree / "app").rename(tree / "paramserver" / "app")
            try:
                tree.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another of pytest's workers was quicker.
                    raise
    return Version(folder, RELEASES[commit])
