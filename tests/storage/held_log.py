"""A disk that holds large writes back, for a server's `prepare`.

While FOLDER/hold exists, such a write stops halfway and makes FOLDER/held.
"""

import time
from typing import Literal

from paramserver.app.storage import files
from paramserver.app.tables.optimizers import OPTIMIZERS, Optimizer


def install(folder):
    write_all = files.write_all

    @OPTIMIZERS.register
    class Careless(Optimizer):
        type: Literal["careless"] = "careless"

        def update(self, weights, grads, state, lr):
            grads *= 2
            weights += grads

    def write_in_halves(file, pieces):
        content = b"".join(pieces)
        half = len(content) // 2
        write_all(file, [content[:half]])
        if half > 100_000 and (folder / "hold").exists():
            (folder / "held").touch()
            while (folder / "hold").exists():
                time.sleep(0.01)
        write_all(file, [b"".join(pieces)[half:]])  # from the arrays as they are by now

    files.write_all = write_in_halves
