"""Choosing among the URLs that can take a request: a rank's two copies, or a caller's list."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence

import httpx

from ..protocol.errors import InvalidInput
from ..protocol.wire import Message

INFO_PATH = "/v1/info"
# A server's `/v1/info`: empty if it answers with something else, and None if it does not answer.
Probe = Callable[[str], Awaitable[Message | None]]

_QUIET_SECONDS = 0.5  # A request may go unanswered for this long before any server is probed.
_RECHECK_SECONDS = 1.0  # after a server has shown that it is alive; a takeover takes longer
_UNREACHABLE_SECONDS = 3.0  # A server that is silent for this long is left for any that answers.
_AVOID_FACTOR, _MAX_AVOID_SECONDS = 10, 30.0


class Route:
    """Several URLs, and the one in use. Threads share it, and a race costs only an attempt."""

    def __init__(self, urls: Sequence[str], ranks: dict[str, int]) -> None:
        self.urls = urls
        self.current = urls[0]
        self._ranks = ranks
        self._has_answered: set[str] = set()
        self._silent_since: dict[str, float] = {}
        self._abandoned_at: dict[str, float] = {}
        self._avoided_until: dict[str, float] = {}
        self._next_probe = 0.0

    def answered(self, url: str, is_forwarded: bool) -> None:
        self._has_answered.add(url)
        self._silent_since.pop(url, None)
        if is_forwarded and url == self.current:
            other = self._others(url)[0]
            if time.monotonic() >= self._avoided_until.get(other, 0):
                self.current = other

    def failed(self, url: str, seconds_lost: float) -> None:
        # A primary that only its standby can reach must not hold up every other request.
        seconds = min(_AVOID_FACTOR * seconds_lost, _MAX_AVOID_SECONDS)
        self._avoided_until[url] = time.monotonic() + seconds
        if url == self.current:
            self.current = self.urls[(self.urls.index(url) + 1) % len(self.urls)]

    async def should_abandon(self, url: str, sent_at: float, probe: Probe) -> bool:
        """Asked again and again while a request waits. Waiting requests share their probes."""
        now = time.monotonic()
        if now - sent_at >= _QUIET_SECONDS and now >= self._next_probe:
            self._next_probe = math.inf
            try:
                if successor := await self._successor(url, probe):
                    self.current, self._abandoned_at[url] = successor, time.monotonic()
            finally:
                is_alive = url not in self._silent_since
                self._next_probe = time.monotonic() + (_RECHECK_SECONDS if is_alive else 0)
        return self._abandoned_at.get(url, -math.inf) > sent_at

    async def _successor(self, url: str, probe: Probe) -> str | None:
        """Where to go instead. None if the server may just be waiting, as at a barrier."""
        now, own = time.monotonic(), await probe(url)
        if own is None:
            silence = now - self._silent_since.setdefault(url, now)
            is_unreachable = silence >= _UNREACHABLE_SECONDS or url not in self._has_answered
        else:
            self.answered(url, is_forwarded=False)
            is_unreachable = False
            if "rank" in own:
                self._ranks[url] = own["rank"]
        for other in self._others(url):
            if not (is_unreachable or self._may_be_paired(url, other)):
                continue
            if (info := await probe(other)) and (
                is_unreachable or self._has_taken_over(url, own, info)
            ):
                return other
        return None

    def _has_taken_over(self, url: str, own: Message | None, other: Message) -> bool:
        if other.get("role") != "primary" or not other.get("pair"):
            return False
        # A deposed primary may not know it yet, so the later term decides.
        is_later = own is None or (bool(own) and _term(other) > _term(own))
        return is_later and self._ranks.get(url, other["rank"]) == other["rank"]

    def _may_be_paired(self, url: str, other: str) -> bool:
        ranks = self._ranks
        return url not in ranks or other not in ranks or ranks[url] == ranks[other]

    def _others(self, url: str) -> list[str]:
        """In turn from this one, but the same rank's other copy first."""
        place = self.urls.index(url)
        others = [*self.urls[place + 1 :], *self.urls[:place]]
        return sorted(others, key=lambda other: not self._may_be_paired(url, other))


class Routes:
    """The route for each address. An address is a URL, or several joined by commas."""

    def __init__(self) -> None:
        self._copies: Sequence[Sequence[str]] = ()
        self._primary: str | None = None
        self._by_address: dict[str, Route | None] = {}
        self._by_urls: dict[frozenset[str], Route] = {}

    def learn(self, copies: Sequence[Sequence[str]], primary: str | None = None) -> None:
        """Take note of each rank's URLs, and of one that is known to be a primary."""
        if copies != self._copies:
            self._copies, self._primary = copies, primary
            self._by_address, self._by_urls = {}, {}

    def of(self, address: str, path: str) -> Route | None:
        """None if there is only the one URL."""
        if path == INFO_PATH:  # Each process describes itself, so start with the one named.
            return self._new_route(address)
        by_address = self._by_address
        if address not in by_address:
            if route := self._new_route(address):
                if self._primary is not None and self._primary in route.urls:
                    route.current = self._primary
                route = self._by_urls.setdefault(frozenset(route.urls), route)
            by_address[address] = route
        return by_address[address]

    def _new_route(self, address: str) -> Route | None:
        ranks = {url: rank for rank, urls in enumerate(self._copies) for url in urls}
        # A URL that is not among the peers may be a proxy, past which nothing can be reached.
        urls = [
            url
            for given in urls_in(address)
            for url in (given, *(self._copies[ranks[given]] if given in ranks else ()))
        ]
        urls = list(dict.fromkeys(urls))
        return Route(urls, ranks) if len(urls) > 1 else None


def primary_in(info: Message) -> str | None:
    """The URL of the primary of the pair that gave this `/v1/info`, if there is one."""
    copy = (info.get("pair") or {}).get("primary")
    return None if copy is None else str(info["copies"][info["rank"]][copy])


def address_of(urls: str | Sequence[str]) -> str:
    """Check a URL or a list of them, and write it in one way."""
    entries = [urls] if isinstance(urls, str) else urls
    if not isinstance(entries, Sequence) or not all(isinstance(each, str) for each in entries):
        raise InvalidInput(f"{urls!r} is neither a URL nor a list of URLs")
    if not entries:
        raise InvalidInput("the list of URLs is empty")
    found = dict.fromkeys(url.rstrip("/") for entry in entries for url in urls_in(entry))
    for url in found:
        check_url(url)
    return ",".join(found)


def urls_in(address: str) -> list[str]:
    return re.split(r"\s*[,+]\s*(?=https?://)", address)


def check_url(url: str) -> None:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidInput(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8000")


def _term(info: Message) -> int:
    return int((info.get("pair") or {}).get("term") or 0)
