"""What must be the same on two copies for replay to give the same bits."""

import logging
import platform
from importlib.metadata import version

import numpy as np

logger = logging.getLogger("paramserver")


def own() -> dict[str, str]:
    found = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    cpu = " ".join([platform.machine(), *found])
    return {"paramserver": version("paramserver"), "numpy": np.__version__, "CPU": cpu}


def compare(standbys: dict[str, str]) -> None:
    for name, here in own().items():
        if standbys.get(name) != here:
            logger.warning(
                "the standby's %s is %r and the primary's %r, so their weights may differ in "
                "their last bits",
                name,
                standbys.get(name),
                here,
            )
