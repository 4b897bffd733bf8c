"""paramserver saves a checkpoint under load: VARIANT ROWS ROUNDS FOLDER."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import paramserver as ps

from ..memory import CONFIG, push_range
from ..workloads import DIM, spread_ids
from .under_load import Write, measure

# Run by the server as it starts. One file is written at a time, at 50 MB/s.
_SLOW_STORE = """
import threading, time
from paramserver.app.storage.folder import Folder

def write(self, name, *pieces, quickly=Folder.write, turn=threading.Lock()):
    with turn:
        time.sleep(sum(map(len, pieces)) / 50e6)
    quickly(self, name, *pieces)

Folder.write = write
"""


def connect(url: str) -> Write:
    table, grads = ps.Client(url).sparse_table("table", **CONFIG), np.ones((4096, DIM), np.float32)
    return lambda numbers: table.push(spread_ids(numbers), grads)


def main(variant: str, rows: int, rounds: int, folder: Path) -> None:
    flags: dict[str, Any] = {"checkpoint_dir": folder / "saved"}
    if variant == "logged":
        flags["data_dir"] = folder / "data"
    if variant == "slow":
        (folder / "sitecustomize.py").write_text(_SLOW_STORE)
        os.environ["PYTHONPATH"], rounds = str(folder), 1
    with ps.local(**flags) as client:
        (server,) = psutil.Process().children()
        push_range(client.sparse_table("table", **CONFIG), 0, rows)
        for _ in range(rounds):
            os.sync()
            save = partial(client.save_checkpoint, "saved")
            measure(partial(connect, client.url), save, server, rows)
            client.delete_checkpoint("saved")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
