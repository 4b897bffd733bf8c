"""How much of the machine this process may use."""

import os


def usable_cpus() -> int:
    return os.cpu_count() or 1
