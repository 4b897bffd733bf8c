"""What a table has been asked lately. It is sampled, is not stored, and affects no result."""

import math
import random
import time
from collections import deque

import numpy as np

from paramserver.protocol.splitting import ByRank, Split, TableLayout, first

from .arrays import F32, U64
from .plan import Result

_SAMPLE_SECONDS = 0.1
_IDS_A_SAMPLE, _IDS_KEPT, _VALUES_A_SAMPLE = 256, 16_384, 4096
_ARRAY_OVERHEAD = 16  # An array's own object takes as much memory as this many ids.
HOT_IDS = 10
COUNTS = ("pulls", "pushes", "ids_pulled", "ids_pushed", "refused")
_STRETCHES = np.arange(_IDS_A_SAMPLE)
_JITTER = np.random.default_rng(0).integers(2**30, size=_IDS_A_SAMPLE)  # to avoid aliasing


def mean_square(values: F32) -> float | None:
    """Estimate it from evenly spaced values."""
    flat = values.reshape(-1)
    sample = flat[:: len(flat) // _VALUES_A_SAMPLE | 1].astype(np.float64)
    return float(sample @ sample) / len(sample) if len(sample) else None


class Activity:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(COUNTS, 0)
        self.gradient_mean_square: float | None = None
        self._samples: deque[U64] = deque()
        self._sampled = 0
        self._next_pull = self._next_push = 0.0

    def pulled(self) -> None:
        self.counts["pulls"] += 1

    def pulled_rows(self, ids: U64, start: int, stop: int, now: float) -> None:
        self.counts["pulls"] += 1
        self.counts["ids_pulled"] += stop - start
        if now > self._next_pull:
            self._next_pull = now + _SAMPLE_SECONDS
            self._sample(ids[start:stop])

    def pushed(self, grads: F32) -> None:
        self.counts["pushes"] += 1
        if (now := time.monotonic()) > self._next_push and grads.size:
            self.sample_push(grads, None, now)

    def pushed_rows(self, count: int, now: float) -> bool:
        """Returns whether a sample is due."""
        self.counts["pushes"] += 1
        self.counts["ids_pushed"] += count
        return now > self._next_push and count > 0

    def sample_push(self, grads: F32, ids: U64 | None, now: float) -> None:
        self._next_push = now + _SAMPLE_SECONDS
        self.gradient_mean_square = mean_square(grads)
        if ids is not None:
            self._sample(ids)

    def hot_ids(self) -> list[Result]:
        recent = np.concatenate([np.empty(0, np.uint64), *self._samples])
        ids, counts = np.unique(recent, return_counts=True)
        top = np.argsort(-counts, kind="stable")[:HOT_IDS]
        total = len(recent)
        return [{"id": str(ids[n]), "share": int(counts[n]) / total} for n in top if counts[n] > 1]

    def _sample(self, ids: U64) -> None:
        if len(ids) > _IDS_A_SAMPLE:  # One id from each equal stretch, so none is drawn twice.
            stretch = len(ids) // _IDS_A_SAMPLE
            places = _STRETCHES * len(ids) // _IDS_A_SAMPLE + _JITTER % stretch
            ids = ids.take(places + random.randrange(len(ids)), mode="wrap")
        self._samples.append(ids.copy())
        self._sampled += len(ids) + _ARRAY_OVERHEAD
        while self._sampled > _IDS_KEPT:
            self._sampled -= len(self._samples.popleft()) + _ARRAY_OVERHEAD


def split_activity(fields: Result, table: TableLayout) -> Split:
    """One table's activity, from that of its shares."""

    def join(replies: ByRank) -> Result:
        shares, whole = replies.values(), dict(first(replies))
        # Every server sees each push, and only its own ids. A pull skips those that have none.
        for name in COUNTS:
            whole[name] = (sum if name.startswith("ids") else max)(own[name] for own in shares)
        for name in ("gradient_norm", "weight_norm"):
            squares = [own[name] ** 2 for own in shares if own[name] is not None]
            parts = len(squares) if "dim" in table.config else 1
            whole[name] = math.sqrt(sum(squares) / parts) if squares else None
        hot = [
            {"id": each["id"], "share": each["share"] * _traffic(own) / _traffic(whole)}
            for own in shares
            for each in own["hot_ids"]
        ]
        return whole | {"hot_ids": sorted(hot, key=lambda each: -each["share"])[:HOT_IDS]}

    return Split(table.everywhere(fields), join)


def _traffic(activity: Result) -> int:
    return int(activity["ids_pulled"] + activity["ids_pushed"])
