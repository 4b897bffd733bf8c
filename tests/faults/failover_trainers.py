"""Trainers and an operator on the real client. Each checks what it reads by arithmetic."""

import random
import time
from contextlib import suppress
from queue import Empty, Queue

import numpy as np
from numpy.testing import assert_array_equal

import paramserver as ps

from .crash import CONFIG, DIM, by_id
from .failover_hosts import TOKEN

WORKERS, ROWS, ENDLESS, PAUSE = 2, 2_000, 2**62, 0.04
STILL = np.arange(30_000)  # rows that nobody trains, so that saves and loads take a while


def connect(urls, **options):
    return ps.Client(urls, token=TOKEN, timeout=120, connect_timeout=30, **options)


def _draw(data, sums):
    """A push, which is added to `sums`. The largest give each server over 1 MiB."""
    ids = data.integers(0, ROWS, data.choice([1, 100, 20_000], p=[0.49, 0.5, 0.01]))
    amounts = data.integers(-3, 4, len(ids))
    np.add.at(sums, ids, amounts)
    return ids, np.repeat(amounts[:, None], DIM, axis=1)


def _check(table, ids, sums):
    expected = np.repeat(sums[ids, None], DIM, axis=1)
    assert_array_equal(table.pull(ids), expected, "a wrong sum")


class Trainer:
    """What the run shares with one trainer's process. `limit` is the step before which it ends."""

    def __init__(self, context, train, *arguments):
        self.steps, self.limit = context.RawValue("q"), context.RawValue("q", ENDLESS)
        self.name = f"the trainer {train.__name__}"
        self.process = context.Process(
            target=train, args=(self.steps, self.limit, *arguments), daemon=True
        )


def counted(steps, limit):
    """It leaves the cores to others until its end is known."""
    while steps.value < limit.value:
        yield
        steps.value += 1
        time.sleep(PAUSE if limit.value == ENDLESS else 0)


def in_batches(steps, limit, urls, seed):
    data, sums = np.random.default_rng([seed, 10]), np.zeros(ROWS)
    with connect(urls) as client:
        direct, twin = client.table("direct"), client.table("twin")
        for _ in counted(steps, limit):
            ids, grads = _draw(data, sums)
            with client.batch() as batch:
                batch.push(direct, ids, grads)
                batch.push(twin, ids, grads)
            _check(direct, ids, sums)
        for table in (direct, twin):
            _check(table, np.arange(ROWS), sums)


def in_async_mode(steps, limit, urls, seed):
    """It leaves the splitting to the servers."""
    data, sums = np.random.default_rng([seed, 11]), np.zeros(ROWS)
    with connect(urls, direct=False) as client:
        with client.communicator("async") as server:
            table = server.sparse_table("merged", **CONFIG)
            for _ in counted(steps, limit):
                table.push(*_draw(data, sums))
                server.step()
                if steps.value % 4 == 0:
                    server.flush()
        _check(client.table("merged"), np.arange(ROWS), sums)


def in_sync_mode(steps, limit, urls, seed, worker):
    """Each worker draws every worker's pushes, and so knows the table after each round."""
    datas, sums = [np.random.default_rng([seed, n]) for n in range(WORKERS)], np.zeros(ROWS)
    with (
        connect(urls, worker=worker) as client,
        client.communicator("sync", workers=WORKERS) as server,
    ):
        table = server.sparse_table("held", reduce="sum", **CONFIG)
        for _ in counted(steps, limit):
            pushes = [_draw(data, sums) for data in datas]
            table.push(*pushes[worker])
            server.step()
            _check(table, np.concatenate([ids for ids, _ in pushes]), sums)
        _check(table, np.arange(ROWS), sums)


class Operator:
    """Saves and loads when it is asked to. Only the table `still` is ever loaded."""

    def __init__(self, hosts, seed):
        self._hosts, self._chance, self._asked = hosts, random.Random(seed), Queue()
        self._client, self._added = connect(hosts.urls), 0
        self.saved, self.loads = {}, 0  # by checkpoint, what had been added to `still`
        self._client.sparse_table("direct", **CONFIG)
        self._client.sparse_table("twin", storage={"type": "disk", "memory": "32KiB"}, **CONFIG)
        self._still = self._client.sparse_table("still", **CONFIG | {"dim": 4})
        self._still.assign(STILL, np.repeat(STILL[:, None], 4, axis=1))
        self.save()

    def ask(self, action, begun, done):
        self._asked.put((action, begun, done))

    def work(self, stop):
        while not stop.is_set():
            with suppress(Empty):
                action, begun, done = self._asked.get(timeout=0.1)
                begun.set()
                getattr(self, action)()
                # A load that was lost, or done again later, would show in the next check.
                self._still.push(STILL[:100], np.ones((100, 4)))
                self._added += 1
                self._check(self._still.pull(STILL), self._added)
                done.set()

    def save(self):
        count = len(self.saved)
        self._client.save_checkpoint(f"c{count}", base=f"c{count - 1}" if count % 3 else None)
        self.saved[f"c{count}"] = self._added

    def load(self):
        name = self._chance.choice(list(self.saved))
        self._client.load_checkpoint(name, tables=["still"])
        self._still = self._client.table("still")  # in its new epoch
        self._added, self.loads = self.saved[name], self.loads + 1

    def check_all(self):
        with self._client as client:
            self._check(self._still.pull(STILL), self._added)
            for name, added in self.saved.items():
                client.verify_checkpoint(name)
                tables = ps.read_checkpoint(self._hosts.checkpoints / name)
                self._check(by_id(tables["still"], len(STILL)), added)
                # Every batch pushes the same to both, so they differ unless each share is a cut.
                assert_array_equal(by_id(tables["direct"]), by_id(tables["twin"]), name)

    def _check(self, values, added):
        assert_array_equal(values[:, 3], STILL + added * (STILL < 100), "a wrong sum in still")
