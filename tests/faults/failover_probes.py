"""A writer and a reader beside each copy, which no cut separates from it and which ask no other.

Each writer counts up one row of its rank. So what a read may give is known at every moment.
"""

import threading
import time

import numpy as np

from paramserver.protocol import wire
from paramserver.protocol.layout import Layout, owners

from ..helpers import BINARY
from .failover_hosts import ask

TABLE, _PAUSE = "counts", 0.04


def _part(op, ids, **fields):
    call = {"table": TABLE, "op": op, "ids": np.array(ids, np.uint64), **fields}
    return b"".join(wire.encode({"ops": [call]}))


class Probes:
    """Those of one pair."""

    def __init__(self, hosts, pair):
        self._pair, self._path = pair, Layout(hosts.peers).path(pair.rank, "parts")
        ids = np.arange(100, dtype=np.uint64)
        self.ids = ids[owners(ids, len(hosts.pairs)) == pair.rank][:2].tolist()
        self.acknowledged, self.reads, self._seen = [0, 0], [0, 0], [[0, 0], [0, 0]]
        self.writing = [threading.Lock(), threading.Lock()]  # Hold one to keep that writer quiet.

    def write(self, copy, stop):
        """Each write is sent until it is acknowledged, so in the end the row equals the count."""
        while not stop.is_set():
            while (answer := self._push(copy))[0] != 200:
                self._check_retryable(copy, *answer)
                time.sleep(_PAUSE)
            self.acknowledged[copy.number] += 1
            time.sleep(_PAUSE)

    def _push(self, copy):
        key = {"idempotency-key": f"{copy.name}:{self.acknowledged[copy.number] + 1}"}
        body = _part("push_sparse", [self.ids[copy.number]], grads=np.ones((1, 1), np.float32))
        with self.writing[copy.number]:
            return ask(copy.host, self._path, body, headers=BINARY | key)

    def read(self, copy, stop):
        while not stop.is_set():
            # A write that some reader has seen may no more be lost than an acknowledged one.
            least = np.max([self.acknowledged, *self._seen], axis=0).tolist()
            status, reply = self.pull(copy)
            if status == 200:
                counts = [row[0] for row in reply["results"][0]["values"]]
                most = [count + 1 for count in self.acknowledged]
                problem = f"{copy.name} gave {counts}, after {least} was acknowledged or read"
                assert np.all(np.greater_equal(counts, least)), f"stale or lost: {problem}"
                assert np.all(np.less_equal(counts, most)), f"doubled: {problem}"
                self._seen[copy.number] = counts
                self.reads[copy.number] += 1
            else:
                self._check_retryable(copy, status, reply)
            time.sleep(_PAUSE)

    def pull(self, copy, seconds=0.5):
        """The short timeout leaves reads queued for a frozen copy, to be answered as it wakes."""
        body = _part("pull_sparse", self.ids, training=False)
        return ask(copy.host, self._path, body, seconds=seconds, headers=BINARY)

    def _check_retryable(self, copy, status, reply):
        assert status in (None, 503), f"{copy.name} answered {status}: {reply}"
