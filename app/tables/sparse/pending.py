"""The ids of a shard that are being counted, and have no row yet."""

import numpy as np

from ..arrays import I64, U64
from ..rows.recency import Recency
from ..rows.store import RowStore
from .gradients import Gradients
from .usage import Usage, WriteContext


class PendingIds:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self.rows = RowStore(usage.columns)
        self._recency = Recency(self.rows)
        self.forgotten = 0  # for want of room

    def admit(self, pushed: Gradients, unknown: I64, write: WriteContext, room: int) -> Gradients:
        """Count the ids at the places `unknown`, and leave out those that must go on waiting.

        The ones that are admitted bring along all that was tallied for them.
        """
        ids, config = pushed.ids[unknown], write.config
        rows, batch, new = self.rows.find(ids, "stamp", *self._usage.columns)
        rows[new] = self.rows.add(ids[new], write.stamp)
        batch["stamp"].fill(write.stamp)
        self._usage.start(batch, new)
        self._usage.record(
            batch, {name: sums[unknown] for name, sums in pushed.tallies.items()}, write
        )
        self.rows.write(rows, batch)

        admitted = np.ones((len(ids), 1), bool) & config.accessor.admits(batch)
        if config.admission is not None:
            counts = batch["count"], pushed.tallies["count"][unknown]
            # These vary the draw, or an id whose count was forgotten would lose it every time.
            draw = write.shrinks + self.forgotten
            admitted &= config.admission.admits(config.name, ids, *counts, draw)
        self.rows.remove(rows[admitted[:, 0]])
        if (excess := len(self.rows) - room) > 0:
            self.rows.remove(self._recency.oldest(excess))
            self.forgotten += excess

        for name in config.tallies():
            pushed.tallies[name][unknown] = batch[name]
        return pushed.take(np.delete(np.arange(len(pushed.ids)), unknown[~admitted[:, 0]]))

    def discard(self, ids: U64) -> None:
        """Stop counting these distinct ids."""
        if len(self.rows):
            rows, _, _ = self.rows.find(ids)
            self.rows.remove(rows[rows >= 0])
