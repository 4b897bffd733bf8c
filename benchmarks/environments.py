"""Environments for peers and earlier commits, made on first use, and a network of only loopback."""

import os
import socket
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
# By contender. The others run in the project's own environment.
_NEEDS = {
    "paddle_server": ["paddlepaddle==2.6.2", "protobuf==4.25.8", "numpy<2", "setuptools"],
    "torch_rpc": ["torch==2.13.0", "numpy"],
    "ray_actor": ["ray==2.61.0", "numpy"],
    "fbgemm": ["torch==2.13.0", "fbgemm-gpu-cpu==1.8.*", "numpy"],
    "valkey_reads": ["redis[hiredis]", "numpy", "psutil"],
    "valkey_saves": ["redis[hiredis]", "numpy", "psutil"],
}


def python_for(contender: str) -> Path:
    if contender not in _NEEDS:
        return Path(sys.executable)
    folder, needs = ROOT / "build" / "peers" / contender, _NEEDS[contender]
    python, receipt = folder / "bin" / "python", folder / "installed"
    if not receipt.exists() or receipt.read_text().split() != needs:
        print(f"installing {' '.join(needs)}", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *needs], check=True)
        receipt.write_text(" ".join(needs))
    return python


def package_at(commit: str) -> Path:
    """A folder for the front of PYTHONPATH, with paramserver as it was at that commit."""
    full = _git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    folder = ROOT / "build" / "commits" / full
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            archive = _git("archive", full, "app", "clients/python")
            subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
            tree = Path(scratch, "clients", "python")
            Path(scratch, "app").rename(tree / "paramserver" / "app")
            tree.rename(folder)
    return folder


def _git(*arguments: str) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if result.returncode:
        sys.exit(f"git {' '.join(arguments)}: {result.stderr.decode().strip()}")
    return result.stdout


def cut_off_from_the_network() -> None:
    """Start this command again in a namespace of its own, unless it is in one. Linux only."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        enter = [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
        ]
        os.execvp("unshare", [*enter, "sh", *sys.orig_argv])
