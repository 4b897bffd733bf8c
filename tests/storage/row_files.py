"""What the tests of tables on disk share: rows that can be found in a file, and a probe."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from paramserver.app.tables.disk.file import RowFile

from ..helpers import SUM, ZEROS, until

DIM = 64
ROW_BYTES = 4 * DIM
TINY = {"type": "disk", "memory": "8KiB"}
CONFIG = {"dim": DIM, "optimizer": SUM, "initializer": ZEROS, "storage": TINY}


def rows_for(ids, plus=0):
    return np.repeat(np.asarray(ids, np.float32)[:, None] + 0.5 + plus, DIM, axis=1)


def ones(ids):
    return np.ones((len(ids), DIM), np.float32)


def filled(client, name, count, **changes):
    """A table whose rows are `rows_for` their ids, of which the early ones have left memory."""
    table = client.sparse_table(name, **CONFIG | changes)
    # The first rows that a cache takes may stay for long.
    last = np.arange(max(0, count - 600), count)
    for ids in (last, *np.array_split(np.arange(count), 1 + count // 10_000)):
        table.assign(ids, rows_for(ids))
    make_cold(table)
    return table


def make_cold(table):
    """A read of many rows pushes all others out of a tiny memory, by the time of the next read."""
    count = table.stats()["rows"]
    for ids in np.array_split(np.arange(count - 600, count), 3):
        table.pull(ids)


def files(server):
    return sorted(Path(server.flags["data_dir"]).glob("rows/*.rows"))


def file_bytes(server):
    total = 0
    for path in files(server):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def damage(server, id_):
    """Flip a bit of every copy of this row. Gives the file, if it has any."""
    for path in files(server):
        content, row = path.read_bytes(), rows_for([id_]).tobytes()
        if (place := content.find(row)) >= 0:
            with path.open("r+b") as file:
                while place >= 0:
                    file.seek(place + 9)
                    file.write(bytes([row[9] ^ 1]))
                    place = content.find(row, place + 1)
            return path
    return None


def snapshot(table):
    """A purge writes one, and waits for it."""
    table.delete([2**40], purge=True)


def generation(server):
    return json.loads((Path(server.flags["data_dir"]) / "current.json").read_text())["generation"]


def moved_bytes(server):
    """What the process has read and written so far, as the kernel counts them."""
    lines = Path(f"/proc/{server.process.pid}/io").read_text().splitlines()
    return np.array([int(line.split()[1]) for line in lines[:2]])


def probe(folder):
    """For a server's `prepare`. A call on the event loop leaves the file FOLDER/on-loop-METHOD.

    While FOLDER/hold-METHOD exists, a call makes FOLDER/held-METHOD, and waits.
    """

    def watched(name, method):
        def call(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                (folder / f"on-loop-{name}").touch()
            elif (folder / f"hold-{name}").exists():
                (folder / f"held-{name}").touch()
                while (folder / f"hold-{name}").exists():
                    time.sleep(0.005)
            return method(*arguments, **options)

        return call

    for name in ("read", "write", "sync", "shorten", "erase"):
        setattr(RowFile, name, watched(name, getattr(RowFile, name)))


def hold(folder, method):
    (folder / f"held-{method}").unlink(missing_ok=True)
    (folder / f"hold-{method}").touch()


def until_held(folder, method):
    until((folder / f"held-{method}").exists)


def let_go(folder, method):
    (folder / f"hold-{method}").unlink()


def calls_on_loop(folder):
    return [path.name for path in folder.glob("on-loop-*")]
