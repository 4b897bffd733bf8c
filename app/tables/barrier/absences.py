"""Who keeps a barrier waiting, and who was dropped. It is for people, and decides nothing."""

import time
from collections.abc import Iterable

from ..plan import Result


class Absences:
    def __init__(self) -> None:
        self.timeouts = 0  # of the open round
        self.dropped: dict[int, tuple[int, float]] = {}  # by worker: the round, and the Unix time
        # Unlike the timeout's clock, this runs on when callers time out and try again.
        self._held_up_since: float | None = None

    def start_waiting(self) -> None:
        self._held_up_since = self._held_up_since or time.monotonic()

    def stop_waiting(self) -> None:
        self._held_up_since, self.timeouts = None, 0

    def waited_seconds(self) -> float:
        return 0.0 if self._held_up_since is None else time.monotonic() - self._held_up_since

    def drop(self, workers: Iterable[int], round: int, at: float) -> None:
        self.dropped |= dict.fromkeys(workers, (round, at))

    def forget(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self.dropped.pop(worker, None)

    def stats(self) -> Result:
        """Only what there is to tell."""
        now = time.time()
        dropped = [
            {"worker": worker, "round": missed, "seconds_ago": round(max(0.0, now - at), 3)}
            for worker, (missed, at) in sorted(self.dropped.items())
        ]
        told: Result = {"timeouts": self.timeouts, "dropped": dropped}
        return {name: value for name, value in told.items() if value}
