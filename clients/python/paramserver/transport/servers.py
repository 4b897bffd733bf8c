"""Which servers a client calls, and keeping that right while their cluster is resized."""

import time
from collections.abc import Collection, Sequence

from ..protocol.layout import LEAD, Layout
from ..protocol.wire import Message
from .routes import primary_in, urls_in
from .sender import RetryingSender

_ASK_SECONDS = 1.0  # for an answer from a server that is asked for the layout
_ASK_PAUSE = 0.5
_UNREACHABLE_PAUSE = 10.0


class Servers:
    """Threads share it. A race leaves an older layout, which the next refusal replaces."""

    def __init__(self, address: str, direct: bool) -> None:
        self.address = address  # where whole requests go
        self.layout = Layout(())  # the latest that is known, unless only `address` may be called
        self.is_cluster = False
        self._direct = direct
        self._listed_as: str | None = None  # in the layout, if `address` has another spelling
        self._asked_at, self._pause = 0.0, 0.0

    def meet(self, info: Message, sender: RetryingSender) -> None:
        """Take the first `/v1/info`."""
        self.is_cluster = len(info["peers"]) > 1
        if not self._direct:
            return
        layout = _layout_in(info)
        if info["rank"] is None and layout.version:  # It has left its cluster.
            self.address = layout.peers[LEAD]
        elif info["rank"] and len(urls_in(self.address)) == 1:
            self._listed_as = layout.peers[info["rank"]]
        self.layout = layout
        sender.routes.learn(layout.copies, primary_in(info))

    def learn(self, facts: Message, sender: RetryingSender) -> None:
        """Take the layout in a `resized` refusal or a `/v1/info`, if it is a later one."""
        if not facts.get("placement") or facts["placement"]["version"] <= self.layout.version:
            return
        layout = _layout_in(facts)
        gone = _urls(self.layout) - _urls(layout)
        staying = [url for url in urls_in(self.address) if url not in gone]
        if self._listed_as in gone:
            staying, self._listed_as = [], None
        sender.routes.learn(layout.copies)
        sender.forget_paths()
        self.address = ",".join(staying) or layout.peers[LEAD]
        self.layout, self.is_cluster = layout, layout.servers > 1

    async def ask_others(self, failing: Collection[str], sender: RetryingSender) -> None:
        """These addresses fail, perhaps since their servers have left. The lead never does."""
        urls = {url for address in failing for url in urls_in(address)}
        if self.layout.servers < 2 or urls <= set(self.layout.copies[LEAD]) or not self._may_ask():
            return
        for copies in self.layout.copies:
            info = None if urls & set(copies) else await _first_info(copies, sender)
            if info and info.get("rank") is not None:
                self.learn(info, sender)
                return

    async def ask_lead(self, sender: RetryingSender) -> None:
        if self.layout.servers and (info := await _first_info(self.layout.copies[LEAD], sender)):
            self.learn(info, sender)

    async def note_growth(self, sender: RetryingSender) -> None:
        """A reply came from several servers, where only one was known."""
        self.is_cluster = True
        if not self._direct or not self._may_ask():
            return
        info = await _first_info(urls_in(self.address), sender)
        if not info or not info.get("placement"):
            return
        # A lone server may have been reached through a proxy, past which nothing can be.
        if await _first_info(info["copies"][-1], sender):
            self.learn(info, sender)
        else:
            self._pause = _UNREACHABLE_PAUSE

    def _may_ask(self) -> bool:
        now = time.monotonic()
        if 0 <= now - self._asked_at < self._pause:  # A pickle may bring another host's clock.
            return False
        self._asked_at, self._pause = now, _ASK_PAUSE
        return True


async def _first_info(urls: Sequence[str], sender: RetryingSender) -> Message | None:
    for url in urls:
        if info := await sender.probe(url, _ASK_SECONDS):
            return info
    return None


def _layout_in(facts: Message) -> Layout:
    entries = ["+".join(urls) for urls in facts.get("copies") or ()] or facts["peers"]
    return Layout(entries, facts.get("placement"))


def _urls(layout: Layout) -> set[str]:
    return {url for copies in layout.copies for url in copies}
