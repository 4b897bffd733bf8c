"""What the commands for standbys share: finding a rank's copies, and calling one of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from paramserver.protocol.errors import Error
from paramserver.protocol.wire import Message
from paramserver.transport.io import Blocking
from paramserver.transport.routes import address_of
from paramserver.transport.sender import (
    CHECKPOINT_SECONDS,
    PreparedRequest,
    RetryingSender,
    encoded,
)
from paramserver.transport.tokens import credentials

from .failure import Failure

_RETRY_SECONDS = 10.0  # which outlasts a failover


class Pairs:
    def __init__(self, url: str, sender: RetryingSender) -> None:
        self._url, self._sender = url, sender
        info = self._send(PreparedRequest(url, "GET", "/v1/info"))
        self._own_rank = info.get("rank")
        self.urls: dict[int, list[str]] = {
            rank: copies for rank, copies in enumerate(info.get("copies", ())) if len(copies) > 1
        }
        if self._own_rank is None and "placement" in info:  # which release 0.1.0 lacks
            raise Failure(f"{url} is a spare; give the URL of a server of the cluster")
        if not self.urls:
            raise Failure(f"{url} has no standbys; they are started with --peers URL+URL")

    @classmethod
    @contextmanager
    def at(cls, url: str, token: str | None) -> Iterator["Pairs"]:
        url = address_of(url)
        io = Blocking(None, os.environ.get("PARAMSERVER_CA") or None)
        try:
            yield cls(url, RetryingSender(io, credentials(token), _RETRY_SECONDS))
        finally:
            io.drive(io.close())

    def chosen(self, rank: int | None) -> list[int]:
        """This rank, or with None every rank that has a standby."""
        if rank is None:
            return list(self.urls)
        if rank not in self.urls:
            raise Failure(f"rank {rank} has no standby; these have: {self.listed}")
        return [rank]

    @property
    def listed(self) -> str:
        return ", ".join(map(str, self.urls))

    def copies(self, rank: int) -> list[Message]:
        """What each says of itself now."""
        reply = self._send(PreparedRequest(self._url, "GET", "/v1/pair/copies"))
        return list(reply["ranks"][rank])

    def primary(self, rank: int) -> int:
        copies = self.copies(rank)
        # A primary that is cut off may not know yet that it was deposed, but its term is older.
        terms = {
            number: (copy["pair"] or {}).get("term") or 0
            for number, copy in enumerate(copies)
            if copy.get("role") == "primary"
        }
        if not terms:
            raise Failure(f"rank {rank} has no primary. {reasons(copies)}")
        return max(terms, key=terms.__getitem__)

    def call(self, rank: int, copy: int, path: str, body: Message | None = None) -> Message:
        """Through the given URL if it is of that rank, since the others may be out of reach."""
        url = self._url if rank == self._own_rank else self.urls[rank][copy]
        if body is None:
            return self._send(PreparedRequest(url, "GET", path), CHECKPOINT_SECONDS)
        return self._send(PreparedRequest(url, "POST", path, encoded(body, False)), 60)

    def _send(self, request: PreparedRequest, extra_seconds: float = 0) -> Message:
        (answer,) = Blocking.drive(self._sender.send([request], [], _RETRY_SECONDS, extra_seconds))
        if isinstance(answer, Error):
            raise answer
        return answer


def reasons(copies: list[Message]) -> str:
    """Why these copies are not in step, in their own words."""
    said = (copy.get("error") or (copy["pair"] or {}).get("reason") for copy in copies)
    return " ".join(f"Copy {n}: {text.rstrip('.')}." for n, text in enumerate(said) if text)
