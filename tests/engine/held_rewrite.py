"""The server, with rewrites that can be held up: python held_rewrite.py FOLDER serve …

While FOLDER/hold exists, a rewrite in a thread stops after its first part, and makes FOLDER/held.
"""

import runpy
import sys
import threading
import time
from itertools import chain
from pathlib import Path

from paramserver.app.tables.trainable import Trainable

FOLDER, fill = Path(sys.argv.pop(1)), Trainable.fill


def held_up(parts):
    for part in parts:
        yield part
        is_large = threading.current_thread() is not threading.main_thread()
        if is_large and part["part"] != "deleted" and (FOLDER / "hold").exists():
            (FOLDER / "held").touch()
            while (FOLDER / "hold").exists():
                time.sleep(0.01)


Trainable.fill = lambda table, *parts: fill(table, held_up(chain(*parts)))
runpy.run_module("paramserver.app", run_name="__main__")
