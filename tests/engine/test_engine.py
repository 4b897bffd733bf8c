"""What cannot be seen from outside the process: when the log is synced, and what is freed."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager

import pytest

from paramserver.app.engine import Call, Service
from paramserver.app.engine.calls import parse_call
from paramserver.app.engine.catalog import Create, Drop
from paramserver.app.engine.changes import Patch
from paramserver.app.settings import Settings
from paramserver.protocol.retry_keys import RetryKey

from ..helpers import SUM

CONFIG = {"name": "rows", "kind": "sparse", "dim": 1, "optimizer": SUM}
PUSH = parse_call("rows", "push_sparse", {"ids": [1], "grads": [[1]]})


@asynccontextmanager
async def running(**flags):
    service = Service(Settings(**flags))
    task = asyncio.create_task(service.run())
    await service.started.wait()
    await service.engine.execute([Call("rows", Create.parse({"config": CONFIG}))])
    try:
        yield service.engine
    finally:
        await service.stop(task)


def run_without_collecting(scenario):
    """So that only counting references can free anything."""
    gc.disable()
    try:
        asyncio.run(scenario)
    finally:
        gc.enable()


def test_fsync_always_answers_after_a_sync_that_writers_share(tmp_path):
    async def scenario():
        async with running(data_dir=tmp_path, fsync="always") as engine:
            log, syncs = engine.log_writer.log, []
            real_sync = log.sync
            log.sync = lambda: syncs.append(real_sync())

            async def push():
                end_of_earlier_records = log.size
                await engine.execute([PUSH])
                assert log.synced > end_of_earlier_records

            await asyncio.gather(*(push() for _ in range(50)))
            assert len(syncs) < 10

    asyncio.run(scenario())


@pytest.mark.timeout(30)
def test_by_default_the_log_is_synced_by_flush_and_by_itself(tmp_path):
    async def scenario():
        async with running(data_dir=tmp_path) as engine:
            log = engine.log_writer.log
            await engine.execute([PUSH, parse_call("rows", "flush", {})])
            assert log.synced == log.size
            await engine.execute([PUSH])
            assert log.synced < log.size == log.path.stat().st_size
            while log.synced < log.size:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    asyncio.run(scenario())


def test_a_dropped_table_is_freed_at_once():
    async def scenario():
        async with running() as engine:
            await engine.execute([PUSH])
            await asyncio.sleep(0.2)  # The clock looks at every table meanwhile.
            rows = weakref.ref(engine.catalog["rows"].shards[0].rows)
            await engine.execute([Call("rows", Drop(name="rows"))])
            assert rows() is None

    run_without_collecting(scenario())


def test_a_rewrite_frees_the_old_rows_at_once():
    async def scenario():
        async with running() as engine:
            many = {"ids": list(range(20_000)), "grads": [[1]] * 20_000}
            await engine.execute([parse_call("rows", "push_sparse", many)])
            rows = weakref.ref(engine.catalog["rows"].shards[0].rows)
            await engine.execute([Call("rows", Patch(changes={"shards": 3}))], RetryKey("a", 1))
            await engine.execute([PUSH])
            await asyncio.sleep(0.01)  # for the thread to let go of its job
            assert rows() is None

    run_without_collecting(scenario())
