"""A store that holds parts back, for a server's `prepare`.

While FOLDER/hold exists, writing a part makes FOLDER/held and waits. If FOLDER/fail exists by then,
the write fails. Parts and backlogs are small, so that small tables fill them.
"""

import errno
import time

from paramserver.app.engine import pacing
from paramserver.app.storage import cuts
from paramserver.app.storage.folder import Folder
from paramserver.app.tables.dense import shard
from paramserver.app.tables.rows import view


def install(folder):
    write = Folder.write

    def write_when_allowed(store, name, *pieces):
        if name.endswith(".safetensors"):
            if (folder / "hold").exists():
                (folder / "held").touch()
            while (folder / "hold").exists():
                time.sleep(0.01)
            if (folder / "fail").exists():
                raise OSError(errno.EIO, "the store has failed")
        write(store, name, *pieces)

    Folder.write = write_when_allowed
    cuts.PART_BYTES = shard.PART_BYTES = view.PART_BYTES = 1 << 17
    pacing._LEAST_BACKLOG, pacing._LONGEST_STALL = 4 << 20, 5
