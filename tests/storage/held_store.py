"""The server, with a store that holds parts back: python held_store.py FOLDER serve …

While FOLDER/hold exists, writing a part makes FOLDER/held and waits. If FOLDER/fail exists by then,
the write fails. Parts and backlogs are small, so that small tables fill them.
"""

import errno
import runpy
import sys
import time
from pathlib import Path

from paramserver.app.engine import pacing
from paramserver.app.storage import cuts
from paramserver.app.storage.folder import Folder
from paramserver.app.tables.dense import shard
from paramserver.app.tables.rows import view

FOLDER, write = Path(sys.argv.pop(1)), Folder.write


def write_when_allowed(folder, name, *pieces):
    if name.endswith(".safetensors"):
        if (FOLDER / "hold").exists():
            (FOLDER / "held").touch()
        while (FOLDER / "hold").exists():
            time.sleep(0.01)
        if (FOLDER / "fail").exists():
            raise OSError(errno.EIO, "the store has failed")
    write(folder, name, *pieces)


Folder.write = write_when_allowed
cuts.PART_BYTES = shard.PART_BYTES = view.PART_BYTES = 1 << 17
pacing._LEAST_BACKLOG, pacing._LONGEST_STALL = 4 << 20, 5
runpy.run_module("paramserver.app", run_name="__main__")
