"""Committing the records of a log again: in recovery, and on a standby."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message

from .calls import from_record
from .engine import SHUTTING_DOWN, Commit, Engine


async def replay(engine: Engine, record: Message, log: Callable[[], None] | None = None) -> Commit:
    """A standby gives `log`, which logs the record when its turn has come."""
    calls, key = from_record(record["ops"]), record["key"] and RetryKey(*record["key"])
    with ExitStack() as pins:
        if (fetches := engine.fetches("nothing" if log is None else "damage")) is not None:
            pins.callback(fetches.close)
        while True:
            if log is not None:
                await engine.wait_for_turn(calls, writes=True)
            checked = engine.validator.check(calls, sys.maxsize)
            if fetches is None or not await fetches.had_to_wait(checked.calls):
                break
        if log is not None:
            log()
        commit = await engine.commit(checked, key, fetches)
        if not commit.done.done():
            until_done = pins.pop_all()
            commit.done.add_done_callback(lambda _: until_done.close())
    if key:
        engine.idempotency.set_time(key.client, record["time"])
    return commit


def end_replay(engine: Engine) -> None:
    engine.catalog.is_replaying = False
    engine.memory.forget()
    for table in engine.catalog.tables.values():
        table.interrupt(SHUTTING_DOWN)  # Those callers are gone, and timeouts start afresh.
