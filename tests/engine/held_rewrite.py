"""Rewrites that can be held up, for a server's `prepare`.

While FOLDER/hold exists, a rewrite in a thread stops after its first part, and makes FOLDER/held.
"""

import threading
import time
from itertools import chain

from paramserver.app.tables.trainable import Trainable


def install(folder):
    def held_up(parts):
        for part in parts:
            yield part
            is_large = threading.current_thread() is not threading.main_thread()
            if is_large and part["part"] != "deleted" and (folder / "hold").exists():
                (folder / "held").touch()
                while (folder / "hold").exists():
                    time.sleep(0.01)

    fill = Trainable.fill
    Trainable.fill = lambda table, *parts: fill(table, held_up(chain(*parts)))
