"""The writes that tables ask for as time passes: timeouts, and expiry."""

import asyncio
import time

from ..tables.refusals import Refusal
from .calls import Call
from .engine import Engine

_TICK_SECONDS = 0.05


async def run_timers(engine: Engine) -> None:
    while True:
        due = time.monotonic() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        # If this process stood still, workers that came in time have not been heard yet.
        if (late := time.monotonic() - due) > _TICK_SECONDS:
            engine.extend_deadlines(late)
        engine.memory.watch()
        async with engine.between_pauses():
            if engine.ready:
                await _commit_those_due(engine)


async def _commit_those_due(engine: Engine) -> None:
    for table in engine.catalog.tables.values():
        if engine.rewrites.running and engine.rewrites.holding_up([table.name]):
            continue
        if (operation := table.timed_operation(time.monotonic())) is not None:
            try:
                await engine.commit_directly([Call(table.name, operation)])
            except Refusal as refusal:
                table.interrupt(refusal)
