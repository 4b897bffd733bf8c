"""A virtual environment for each peer, made on first use, and a network with only loopback."""

import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
# By contender. The others run in the project's own environment.
_NEEDS = {
    "paddle_server": ["paddlepaddle==2.6.2", "protobuf==4.25.8", "numpy<2", "setuptools"],
    "torch_rpc": ["torch==2.13.0", "numpy"],
    "ray_actor": ["ray==2.61.0", "numpy"],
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
