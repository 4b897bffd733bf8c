"""Calling the other servers, with no server behind them."""

import asyncio
import gc
from types import SimpleNamespace

import httpx

from paramserver.app.cluster.peers import Peers
from paramserver.protocol.layout import Layout
from paramserver.transport.io import Awaiting

URLS = ["http://127.0.0.1:1", "http://127.0.0.1:2"]


def urls_in_memory():
    gc.collect()
    return sum(type(each) is httpx.URL for each in gc.get_objects())


def test_the_steps_of_a_resize_leave_no_urls_behind():
    async def confirm():
        pass

    async def ping_in(versions):
        for version in versions:
            membership.layout = Layout(URLS, {"runs": [], "holders": [], "version": version})
            assert await peers.ask_others("ping", {}, 5) == [{}]

    membership = SimpleNamespace(rank=0, layout_with=lambda rank: membership.layout)
    peers = Peers(membership, "", None, lambda: None, confirm)
    peers._sender.io = Awaiting(httpx.MockTransport(lambda _: httpx.Response(200, json={})), None)
    asyncio.run(ping_in([1]))
    before = urls_in_memory()
    asyncio.run(ping_in(range(2, 102)))
    assert urls_in_memory() <= before
