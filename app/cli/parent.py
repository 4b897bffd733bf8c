"""Ending with the process that started this one."""

import os
import threading
from collections.abc import Callable


def when_it_ends(stop: Callable[[], None]) -> None:
    """The parent holds the other end of stdin, which closes however the parent ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        stop()

    threading.Thread(target=watch, daemon=True).start()
