"""Taking the digests of a copy's tables while training goes on."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from paramserver.protocol.wire import Message

from ..engine import Engine
from ..engine.pacing import write_paced
from ..engine.storage_calls import storage_errors
from ..storage.cuts import Cut
from ..storage.digests import digests


def start_digests(engine: Engine, pause: AsyncExitStack) -> asyncio.Task[Message]:
    """Of the tables as they are in this pause of writes, which it takes over."""
    cut = Cut(engine.catalog.tables, None, with_open_round=True)
    own = pause.pop_all()

    async def take() -> Message:
        with storage_errors():
            return {"tables": await write_paced(engine, own, cut, partial(digests, cut))}

    return asyncio.create_task(take())
