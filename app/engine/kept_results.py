"""The memory of the results that are kept for retry keys."""

from collections import OrderedDict
from collections.abc import Sequence

import orjson

from paramserver.protocol.retry_keys import RetryKey

from ..tables.plan import Result
from .idempotency import IdempotencyCache

RESULT_BYTES = 256
_BYTES_A_CHARACTER = 6  # as Python objects, against as JSON


class KeptResults:
    """Counts batches, and descriptions of tables. --max-clients bounds the small remainder."""

    def __init__(self, idempotency: IdempotencyCache) -> None:
        self._idempotency = idempotency
        self._sizes: OrderedDict[str, tuple[int, int]] = OrderedDict()  # key's number, and bytes
        self.nbytes = 0

    def growth(self, key: RetryKey, writes: int) -> int:
        return max(0, RESULT_BYTES * writes - self._sizes.get(key.client, (0, 0))[1])

    def note(self, key: RetryKey, results: Sequence[Result]) -> int:
        """These take the place of the client's earlier ones. Returns the bytes gained."""
        size = 0
        if (tables := sum([len(result.get("epochs", ())) or 1 for result in results])) > 1:
            size = RESULT_BYTES * tables
        elif results and "config" in results[0]:
            size = _BYTES_A_CHARACTER * len(orjson.dumps(results[0]))
        elif key.client not in self._sizes:
            return 0
        gained = size - self._sizes.pop(key.client, (0, 0))[1]
        if size:
            self._sizes[key.client] = key.number, size
        self.nbytes += gained
        self._drop_forgotten()
        return gained

    def recount(self) -> None:
        self._sizes.clear()
        self.nbytes = 0
        for client, number, _, results, *_ in self._idempotency.dump():
            self.note(RetryKey(client, number), results)

    def _drop_forgotten(self) -> None:
        """Clients are forgotten oldest first."""
        while len(self._sizes) > 1:
            client, (number, size) = next(iter(self._sizes.items()))
            if self._idempotency.knows(RetryKey(client, number)):
                return
            del self._sizes[client]
            self.nbytes -= size
