"""Asking for a resize and following it to its end, for the command and the Ray launcher."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..protocol.errors import Error, Unavailable
from ..protocol.layout import copies_in
from ..protocol.wire import Message
from .io import Blocking
from .routes import check_url
from .sender import PreparedRequest, RetryingSender, encoded
from .tokens import credentials

_PATH = "/v1/resize"
_POLL_SECONDS, _ANSWER_SECONDS = 0.1, 2.0
_CHECK_SECONDS = 60.0  # in which the lead asks every server whether the resize can work


class Progress(NamedTuple):
    peers: list[str]  # for now, with those that join and those that leave
    left: float  # the share of all slots that has yet to move
    waits_for: str | None


def resize(
    urls: Sequence[str], token: str | None, target: list[str], timeout: float | None
) -> Iterator[Progress]:
    """Ends when the cluster has the target's servers. The lead goes on without its caller."""
    for url in urls:
        check_url(url)
    io = Blocking(None, os.environ.get("PARAMSERVER_CA") or None)
    try:
        sender = RetryingSender(io, credentials(token), _ANSWER_SECONDS)
        moved_at = time.monotonic()
        for progress in _follow(sender, [url.rstrip("/") for url in urls], target):
            if progress.waits_for is None:
                moved_at = time.monotonic()
            elif timeout is not None and time.monotonic() - moved_at > timeout:
                raise Unavailable(
                    f"the resize has been held up for {timeout:g} s, and goes on by itself "
                    f"when it can: {progress.waits_for}"
                )
            yield progress
    finally:
        io.drive(io.close())


def _follow(sender: RetryingSender, urls: list[str], target: list[str]) -> Iterator[Progress]:
    status = _ask(sender, urls, target)
    # The server that was asked may be one that leaves, or fail. Rank 0 always stays.
    urls = list(dict.fromkeys([*urls, *copies_in(target[0])]))
    while True:
        peers, left = status["peers"], status["left"]
        # A server that runs alone may not know its URL.
        if status["target"] is None and (peers == target or len(peers) <= len(target) == 1):
            return
        if status["error"] and not status["running"]:
            raise Error(f"the resize has stopped: {status['error']}")
        yield Progress(peers, left, status["error"])
        time.sleep(_POLL_SECONDS)
        # A lead that is restarted before its first step has forgotten the request.
        is_known = status["running"] and status["target"] == target
        try:
            status = _ask(sender, urls, None if is_known else target)
        except Unavailable as error:
            status |= {"running": True, "target": target, "error": error.detail}


def _ask(sender: RetryingSender, urls: list[str], target: list[str] | None) -> Message:
    """The status, from the first that has it. With a target, this also starts the resize."""
    method, body = ("POST", encoded({"peers": target}, False)) if target else ("GET", [])
    failures = []
    for url in urls:
        request = PreparedRequest(url, method, _PATH, body)
        sending = sender.send([request], [], _ANSWER_SECONDS, _CHECK_SECONDS if target else 0)
        (answer,) = Blocking.drive(sending)
        if not isinstance(answer, Error):
            return answer
        if not isinstance(answer, Unavailable):
            raise answer
        failures.append(answer)
    raise failures[0]
