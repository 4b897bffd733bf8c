"""A dense shard as it was at a cut. The first write after that copies all that is unread."""

import threading
from collections import deque
from collections.abc import Iterable
from copy import deepcopy

from ..plan import Result
from ..views import Abandoned


class DenseView:
    backlog = 0  # The copy does not grow, so holding writes back would gain nothing.

    def __init__(self, parts: Iterable[Result]) -> None:
        """`parts` hold slices of the shard's own arrays."""
        self._parts: deque[Result] | None = deque(parts)
        self._lock = threading.Lock()
        self._is_copied = False

    @property
    def is_closed(self) -> bool:
        return self._parts is None

    def preserve(self) -> None:
        with self._lock:
            try:
                self._parts, self._is_copied = deepcopy(self._parts), True
            except MemoryError:  # The write has been logged, so it is the save that must fail.
                self._parts = None

    def next_part(self) -> Result | None:
        with self._lock:
            if self._parts is None:
                raise Abandoned
            if not self._parts:
                return None
            return self._parts.popleft() if self._is_copied else deepcopy(self._parts.popleft())

    def close(self) -> None:
        with self._lock:
            self._parts = None
