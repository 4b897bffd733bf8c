"""Random operations under faults, against a model of exact sums.

Every operation meets every fault, at a random server and a random stage. A refused one must have
changed nothing, and one that was left open must count exactly once after `finish`.

    python -m tests.faults.fault_model --servers 3 --rounds 10 --seed 1
"""

import argparse
import copy
import itertools
import random
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import paramserver as ps

from ..helpers import ZEROS, Cluster, until

IDS = np.arange(48)
ONES = np.ones((len(IDS), 1))
SGD = {"optimizer": {"type": "sgd", "lr": 1}, "initializer": ZEROS}
ON_DISK = {"type": "disk", "memory": 1024}  # for a few of the rows
SCHEDULE = {"type": "exponential", "gamma": 1}
OPERATIONS = {}


def operation(atomic):
    """It gives a call, and changes `self.next` to what the call leads to.

    An `atomic` one may never be seen in part, not even before it is finished.
    """

    def register(function):
        OPERATIONS[function.__name__] = function, atomic
        return function

    return register


class Job:
    """A state has, for each table, its values and its rate."""

    def __init__(self, cluster, client, seed, storage):
        self.cluster, self.client, self.random = cluster, client, random.Random(seed)
        self.barrier = client.barrier("round", workers=1)
        self.rows = client.sparse_table("rows", dim=1, storage=storage, **SGD)
        self.tower = client.dense_table("tower", size=len(IDS), **SGD)
        self.synced = client.sparse_table(
            "synced", dim=1, mode="sync", barrier="round", storage=storage, **SGD
        )
        self.held = client.dense_table("held", size=len(IDS), mode="sync", **SGD)
        self.step = client.global_step("step", schedule=SCHEDULE)
        self.state = {name: fresh() for name in ("rows", "tower", "synced", "held")} | {"step": 0}
        self.saved, self.next_saved, self.numbers = {}, {}, itertools.count()
        self.outcomes = Counter()

    def amounts(self):
        return np.array([self.random.randint(1, 9) for _ in IDS], np.float32)

    def descend(self, table):
        """Gradients, which the model takes a step with."""
        grads, own = self.amounts(), self.next[table]
        own["values"] = (own["values"] - own["lr"] * grads).tolist()
        return grads

    @operation(atomic=False)
    def push(self):
        sparse, dense = self.descend("rows"), self.descend("tower")
        self.next["step"] += 1

        def call():
            with self.client.batch() as batch:
                batch.push(self.rows, IDS, sparse[:, None])
                batch.push(self.tower, dense)
                batch.advance(self.step)

        return call

    @operation(atomic=False)
    def assign(self):
        self.next["rows"]["values"] = values = self.amounts().tolist()
        return lambda: self.rows.assign(IDS, np.array(values)[:, None])

    @operation(atomic=False)
    def delete(self):
        self.next["rows"]["values"][::2] = [0] * (len(IDS) // 2)
        return lambda: self.rows.delete(IDS[::2])

    @operation(atomic=False)
    def pour(self):
        self.held.clear()  # of what a refused pour has left
        self.state["held"]["values"] = self.next["held"]["values"] = fresh()["values"]
        self.held.push(self.descend("held"))
        return self.held.pour

    @operation(atomic=False)
    def round(self):
        self.barrier.join()
        self.synced.push(IDS, self.descend("synced")[:, None])
        return self.barrier.wait

    @operation(atomic=False)
    def join(self):
        self.barrier.join()
        self.synced.push(IDS, ONES)  # which must never count
        return self.barrier.join

    @operation(atomic=True)
    def create(self):
        if "extra" in self.state:
            self.client.table("extra").drop()
            del self.state["extra"]
        self.next["extra"] = fresh()
        return lambda: self.client.sparse_table("extra", dim=1, **SGD)

    @operation(atomic=True)
    def drop(self):
        table = self.client.sparse_table("extra", dim=1, **SGD)
        table.assign(IDS, ONES)
        self.state["extra"] = fresh() | {"values": [1] * len(IDS)}
        self.next.pop("extra", None)
        return table.drop

    @operation(atomic=True)
    def patch(self):
        self.next["rows"]["lr"] = lr = self.state["rows"]["lr"] % 4 + 1
        return lambda: self.rows.update(optimizer={"lr": lr})

    @operation(atomic=True)
    def clear(self):
        self.next["rows"]["values"] = fresh()["values"]
        return self.rows.clear

    @operation(atomic=True)
    def save(self):
        name, base = f"c{next(self.numbers)}", self.random.choice([None, *self.saved])
        self.next_saved[name] = copy.deepcopy(self.state)
        return lambda: self.client.save_checkpoint(name, base=base)

    @operation(atomic=True)
    def load(self):
        if not self.saved:
            self.perform("save")
            self.perform("push")
        name = self.random.choice(list(self.saved))
        self.next = copy.deepcopy(self.state | self.saved[name])
        self.next_saved = dict(self.saved)
        return lambda: self.client.load_checkpoint(name)

    @contextmanager
    def no_fault(self):
        yield

    @contextmanager
    def full_disk(self):
        """With room for none, or some, of the records that an operation logs."""
        server = self.random.choice(self.cluster.servers)
        room = self.random.choice([0, self.random.randrange(1200)])
        with server.full_disk(self.random.choice([1, *[log_size(server) + room] * 3])):
            yield

    @contextmanager
    def dead_server(self):
        """It dies first, or a moment after some server has logged the operation's next step."""
        victim, watched = self.random.choices(self.cluster.servers, k=2)
        growth, delay = self.random.choice([0, 1, 1, 500]), self.random.random() / 200
        size, deadline = log_size(watched) + growth, time.monotonic() + 0.5

        def kill():
            while log_size(watched) < size and time.monotonic() < deadline:
                time.sleep(0.0002)
            time.sleep(delay)
            victim.kill()

        with ThreadPoolExecutor(1) as pool:
            killing = pool.submit(kill)
            if not growth:  # On a busy machine, every operation could otherwise outrun its kill.
                killing.result()
            yield
            killing.result()
        victim.start()

    def restart(self):
        for server in (chosen := self.random.sample(self.cluster.servers, self.size())):
            server.kill()
            server.launch()
        for server in chosen:
            server.ready()

    def snapshot(self):
        """Write until a server has replaced its log."""
        folder = self.random.choice(self.cluster.servers).flags["data_dir"]
        older = max(folder.glob("generation-*"))
        until(lambda: self.step.advance(0) and not older.exists())

    def size(self):
        return self.random.randint(1, len(self.cluster.servers))

    def perform(self, name, fault="no_fault"):
        function, atomic = OPERATIONS[name]
        self.next, self.next_saved = copy.deepcopy(self.state), dict(self.saved)
        call, error = function(self), None
        with self.hasty(fault != "no_fault"), getattr(self, fault)():
            try:
                call()
            except (ps.Unavailable, ps.OutOfSpace) as raised:
                error = raised
                with suppress(ps.Unavailable):
                    assert not atomic or self.read() in (self.state, self.next), (name, fault)
        if isinstance(error, ps.Unavailable):
            assert not atomic or self.read() in (self.state, self.next), (name, fault, error)
            call() if name == "round" else error.finish()
        if not isinstance(error, ps.OutOfSpace):
            self.state, self.saved = self.next, self.next_saved
        self.outcomes[fault, type(error).__name__ if error else "done"] += 1
        assert self.read() == self.state, (name, fault, error)
        assert [each["name"] for each in self.client.checkpoints()] == list(self.saved)

    @contextmanager
    def hasty(self, is_wanted):
        """Give up soon, while a fault lasts."""
        session, patient = self.client._session, self.client._session.timeout
        session.timeout = 0.5 if is_wanted else patient
        try:
            yield
        finally:
            session.timeout = patient

    def read(self):
        """Twice if need be, since a change may complete between one table and the next."""
        found, earlier = self._read(), None
        while found not in (self.state, self.next, earlier):
            found, earlier = self._read(), found
        return found

    def _read(self):
        found = {"step": self.client.table("step").stats()["step"]}
        for name in ("rows", "tower", "synced", "held", "extra"):
            try:
                table = self.client.table(name)
                values = (
                    table.pull(IDS)[:, 0] if isinstance(table, ps.SparseTable) else table.pull()
                )
            except ps.NotFound as error:
                if "is missing on" in error.detail:
                    raise
                continue
            found[name] = {"values": values.tolist(), "lr": table.config["optimizer"]["lr"]}
        return found


def fresh():
    return {"values": [0] * len(IDS), "lr": 1}


def log_size(server):
    try:
        return server.log_size()
    except (FileNotFoundError, ValueError):  # A snapshot is replacing it.
        return 0


def run(folder, servers, rounds, seed, direct=True, disk=False):
    """Returns how the operations ended, by fault."""
    store = folder / "checkpoints"
    with (
        Cluster(servers, folder, checkpoint_dir=store, snapshot_after="600KB") as cluster,
        ps.Client(cluster.urls[-1], worker=0, direct=direct) as client,
        warnings.catch_warnings(action="ignore", category=ps.EpochWarning),
    ):
        job = Job(cluster, client, seed, ON_DISK if disk else {"type": "memory"})
        plan = [*itertools.product(OPERATIONS, ["full_disk", "dead_server"])] * rounds
        job.random.shuffle(plan)
        for number, (name, fault) in enumerate(plan):
            job.perform("push")
            job.perform(job.random.choice(list(OPERATIONS)))
            job.perform(name, fault)
            if number % 6 == 2:
                job.snapshot()
            if number % 6 == 5:
                job.restart()
        job.perform("save")
        until(lambda: {path.parent.name for path in store.glob("*/*")} == set(job.saved))
    return job.outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"servers": 3, "rounds": 10, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--forwarded", dest="direct", action="store_false")
    parser.add_argument("--disk", action="store_true", help="keep the sparse tables on disk")
    with tempfile.TemporaryDirectory() as scratch:
        for outcome, count in sorted(run(Path(scratch), **vars(parser.parse_args())).items()):
            print(*outcome, count)
