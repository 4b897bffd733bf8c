"""Writing a cut while training goes on, and slowing writes if the store cannot keep up."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from ..storage.cuts import Cut
from .engine import Engine

T = TypeVar("T")

_POLL_SECONDS = 0.005
_REST_FACTOR = 4.0  # times the event loop's CPU time, so that training keeps about half its speed
# Writes wait while the rows copied for a cut take more than this, and this share of its tables.
_LEAST_BACKLOG, _BACKLOG_SHARE = 32 << 20, 0.06
# A store that takes nothing for so long has failed, and must not hold up training.
_LONGEST_STALL = 30.0


async def pause_for_cut(engine: Engine) -> AsyncExitStack:
    """Pause writes until the stack is closed."""
    # A long write, such as a shrink, should hold up the save and not other writes.
    await engine.scheduler.drain()
    pause = AsyncExitStack()
    await pause.enter_async_context(engine.writes_paused())
    return pause


async def write_paced(
    engine: Engine,
    pause: AsyncExitStack,
    cut: Cut,
    write: Callable[[], T],
    is_urgent: Callable[[], bool] = lambda: False,
) -> T:
    """End the `pause` in which `cut` was made, and run `write` in a thread.

    Once it `is_urgent`, writes wait until it is done.
    """
    most = max(_LEAST_BACKLOG, int(_BACKLOG_SHARE * cut.nbytes))
    writing = asyncio.ensure_future(asyncio.to_thread(write))
    try:
        async with pause:
            if not engine.memory.has_room_for_copies(cut.copied_at_once, most):
                await _wait(engine, cut, writing, lambda: False)
        while not writing.done():
            start = time.thread_time()
            await asyncio.wait([writing], timeout=_POLL_SECONDS)
            # The busier the server, the slower the save.
            cut.rest += _REST_FACTOR * (time.thread_time() - start)
            if cut.backlog > most or is_urgent():
                async with engine.writes_paused(beside_rewrites=True):
                    await _wait(
                        engine, cut, writing, lambda: cut.backlog <= most and not is_urgent()
                    )
    finally:
        cut.close()
        await asyncio.wait([writing])  # No file may appear after a failed save has been removed.
        writing.exception()  # which asyncio would log if this task is being cancelled
    return writing.result()


async def _wait(
    engine: Engine, cut: Cut, writing: "asyncio.Future[T]", is_over: Callable[[], bool]
) -> None:
    written, since = cut.bytes_written, time.monotonic()
    engine.waits_for_store = True
    try:
        while not writing.done() and not is_over():
            await asyncio.wait([writing], timeout=_POLL_SECONDS)
            if cut.bytes_written > written:
                written, since = cut.bytes_written, time.monotonic()
            elif time.monotonic() - since > _LONGEST_STALL:
                cut.close()
                return
    finally:
        engine.waits_for_store = False
