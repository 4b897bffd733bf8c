"""The order in which plans run. Steps are held back by events, so nothing depends on timing."""

import asyncio
import random
import threading
import time
from functools import partial

import pytest

from paramserver.app.engine import scheduler as module
from paramserver.app.engine.calls import parse_call
from paramserver.app.engine.scheduler import Scheduler
from paramserver.app.tables.plan import THREAD_COST, Plan, Shard, ShardTask

from .test_engine import running


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.setattr(module, "usable_cpus", lambda: 4)
    scheduler = Scheduler()
    scheduler.start()
    return scheduler


def plan(*steps, large=False, **options):
    tasks = [ShardTask(own if isinstance(own, list) else [own], run) for own, run in steps]
    return Plan(tasks, cost=THREAD_COST if large else 1, **options)


def submit(scheduler, *plans):
    return scheduler.submit(plans, lambda error: None)


async def let_others_run():
    for _ in range(20):
        await asyncio.sleep(0)


class HeldStep:
    """A step that lasts until `go` is set."""

    def __init__(self, ran):
        self.ran, self.go = ran, threading.Event()

    def __call__(self):
        assert self.go.wait(20)
        self.ran.append("held")


@pytest.mark.parametrize("seed", range(3))
def test_each_shard_runs_its_steps_one_at_a_time_in_the_order_submitted(scheduler, seed):
    chance, shards = random.Random(seed), [Shard() for _ in range(4)]
    expected, ran, threads = {s: [] for s in shards}, {s: [] for s in shards}, set()

    def step(shard, number, seconds):
        ran[shard].append(("begins", number))
        threads.add(threading.current_thread())
        time.sleep(seconds)
        ran[shard].append(("ends", number))

    def random_plan(number):
        large, steps = chance.random() < 0.3, []
        for shard in chance.sample(shards, chance.randint(1, 4)):
            expected[shard] += [("begins", number), ("ends", number)]
            steps.append((shard, partial(step, shard, number, large * chance.random() / 1000)))
        in_turn = chance.random() < 0.3
        return plan(*steps, large=large, in_turn=in_turn, result=lambda: {"number": number})

    async def main():
        futures, inline = [], 0
        for number in range(0, 400, 2):
            futures.append(await submit(scheduler, random_plan(number), random_plan(number + 1)))
            inline += futures[-1].done()
            if chance.random() < 0.4:
                await chance.choice([futures[-1], asyncio.ensure_future(asyncio.sleep(0))])
        results = await asyncio.wait_for(asyncio.gather(*futures), 60)
        assert [each["number"] for pair in results for each in pair] == list(range(400))
        assert 0 < inline < 200

    asyncio.run(main())
    assert ran == expected
    assert threading.main_thread() in threads
    assert len(threads) > 1


def test_a_small_plan_waits_for_a_large_one_on_its_own_shard_only(scheduler):
    async def main():
        busy, idle, ran = Shard(), Shard(), []
        held = HeldStep(ran)
        await submit(scheduler, plan((busy, held), large=True))
        behind = await submit(scheduler, plan((busy, partial(ran.append, "behind"))))
        await submit(scheduler, plan((idle, partial(ran.append, "beside"))))
        assert ran == ["beside"]
        held.go.set()
        await behind
        assert ran == ["beside", "held", "behind"]
        assert (await submit(scheduler, plan((busy, dict)))).done()

    asyncio.run(main())


def test_a_task_for_two_shards_keeps_its_place_on_the_one_that_is_free(scheduler):
    async def main():
        busy, free, ran, release = Shard(), Shard(), [], threading.Event()
        await submit(scheduler, plan((busy, release.wait), large=True))
        await submit(scheduler, plan(([busy, free], lambda: ran.append("both"))))
        await submit(scheduler, plan((free, lambda: ran.append("later"))))
        await asyncio.sleep(0.05)
        release.set()
        await scheduler.drain()
        assert ran == ["both", "later"]

    asyncio.run(main())


@pytest.mark.parametrize("in_turn", [False, True])
def test_only_steps_in_turn_wait_for_other_shards_and_they_keep_their_place(scheduler, in_turn):
    async def main():
        first, second, ran = Shard(), Shard(), []
        held = HeldStep(ran)
        await submit(scheduler, plan((first, held), large=True))
        steps = (first, partial(ran.append, 1)), (second, partial(ran.append, 2))
        await submit(scheduler, plan(*steps, in_turn=in_turn))
        await submit(scheduler, plan((second, partial(ran.append, "later"))))
        await let_others_run()
        held.go.set()
        await scheduler.drain()
        assert ran == (["held", 1, 2, "later"] if in_turn else [2, "later", "held", 1])

    asyncio.run(main())


def test_a_write_runs_to_its_end_though_its_caller_is_cancelled():
    async def main():
        async with running() as engine:
            held, table = HeldStep([]), engine.catalog["rows"]
            (busy, *idle), push = table.shards, {"ids": list(range(99)), "grads": [[1]] * 99}
            await submit(engine.scheduler, plan((busy, held), large=True))
            call = asyncio.create_task(engine.execute([parse_call("rows", "push_sparse", push)]))
            await let_others_run()
            call.cancel()
            await let_others_run()
            assert call.cancelled()
            assert len(busy.rows) == 0
            held.go.set()
            await engine.scheduler.drain()
            assert len(busy.rows) == 99 - sum(len(shard.rows) for shard in idle) > 0

    asyncio.run(main())


def test_drain_waits_for_earlier_plans_and_their_results_but_not_for_later_ones(scheduler):
    async def main():
        ran = []
        earlier, later = HeldStep(ran), HeldStep([])
        result = partial(ran.append, "result")
        await submit(scheduler, plan((Shard(), earlier), large=True, result=result))
        draining = asyncio.create_task(scheduler.drain())
        await let_others_run()
        unfinished = await submit(scheduler, plan((Shard(), later), large=True))
        assert not draining.done()
        earlier.go.set()
        await draining
        assert ran == ["held", "result"]
        assert not unfinished.done()
        later.go.set()
        await unfinished

    asyncio.run(main())


@pytest.mark.parametrize("large", [False, True])
def test_a_fault_is_reported_while_its_shard_is_still_locked(scheduler, large):
    async def main():
        shard, faults = Shard(), []

        def on_fault(error):
            faults.append((type(error), shard.lock.locked()))

        with pytest.raises(ZeroDivisionError):
            await (await scheduler.submit([plan((shard, lambda: 1 / 0), large=large)], on_fault))
        assert faults == [(ZeroDivisionError, True)]
        assert (await submit(scheduler, plan((shard, dict)))).done()

    asyncio.run(main())
