"""The resize run's trainers, beside those of the failover run. Each has tables of its own."""

import random
import threading
import time
from types import SimpleNamespace

import httpx
import numpy as np
from numpy.testing import assert_array_equal

from paramserver.protocol import wire

from ..helpers import BINARY, SUM, ZEROS, contents
from .failover_hosts import TOKEN
from .failover_trainers import ENDLESS, WORKERS, connect, counted

_COUNTER = {"optimizer": SUM, "initializer": ZEROS}
_DECAY = {"type": "exponential", "gamma": 0.99, "decay_steps": 3}
_ROWS, _SIZE = 400, 37
AUTHORIZED = {"authorization": f"Bearer {TOKEN}"}


class Trainer(threading.Thread):
    """`limit` is the step before which it ends."""

    def __init__(self, train, *arguments, limit=ENDLESS):
        super().__init__(name=f"the trainer {train.__name__}", daemon=True)
        self.steps, self.limit = SimpleNamespace(value=0), SimpleNamespace(value=limit)
        self.train, self.arguments, self.error = train, arguments, None

    def run(self):
        try:
            self.train(self.steps, self.limit, *self.arguments)
        except BaseException as error:
            self.error = error


def of_every_kind(steps, limit, url, seed, direct):
    """A write to each kind of table, in one batch or one by one, and then a check of each."""
    data, name = np.random.default_rng([seed, 20, direct]), f"kinds{direct:d}"
    sums, dense_sums = np.zeros((3, _ROWS)), np.zeros(_SIZE)
    with connect(url, direct=direct) as client:
        *group, bags = [client.sparse_table(f"{name}.{n}", dim=2, **_COUNTER) for n in range(3)]
        dense = client.dense_table(f"{name}.dense", size=_SIZE, **_COUNTER)
        tensors = client.tensor_table(f"{name}.tensors")
        step = client.global_step(f"{name}.step", schedule=_DECAY)
        for _ in counted(steps, limit):
            ids, amounts = data.integers(0, _ROWS, (3, 60)), data.integers(1, 4, (3, 60))
            amounts[2], grads = np.repeat(amounts[2, :20], 3), data.integers(1, 4, _SIZE)
            rows = np.repeat(amounts[:, :, None], 2, axis=2)
            with client.batch() as batch:
                for n, table in enumerate(group):
                    batch.push(table, ids[n], rows[n])
                batch.push(bags, ids[2], rows[2, ::3], offsets=np.arange(0, 61, 3))
                if is_together := steps.value % 3:
                    batch.push(dense, grads)
                    batch.advance(step)
            if not is_together:
                dense.push(grads)
                step.advance()
                tensors.send("latest", np.array([steps.value]))
            for n in range(3):
                np.add.at(sums[n], ids[n], amounts[n])
            dense_sums += grads
            with client.batch() as batch:
                pulls = [batch.pull(table, np.arange(_ROWS)) for table in (*group, bags)]
                weights = batch.pull(dense)
            assert_array_equal([pull.result()[:, 1] for pull in pulls], sums, "a wrong sum")
            assert_array_equal(weights.result(), dense_sums, "a wrong sum of a dense table")
            if is_together == 2:
                assert tensors.recv("latest").values.tolist() == [steps.value - 2]
                assert step.stats()["step"] == steps.value + 1, "a wrong sum of steps"


def without_keys(steps, limit, members, seed):
    """Plain HTTP to any member, with no retry key unless a refusal gives one.

    If no answer comes, nobody can know what became of the write. It then goes on with other rows.
    """
    chance, ids, pushes = random.Random(seed), np.arange(50, dtype=np.uint64), 0
    with connect(members[0]) as client, httpx.Client(headers=AUTHORIZED, timeout=120) as http:
        table = client.sparse_table("keyless", dim=1, **_COUNTER)
        for _ in counted(steps, limit):
            body = b"".join(wire.encode({"ids": ids, "grads": np.ones((len(ids), 1), np.float32)}))
            applied = _post(http, lambda: chance.choice(members[:]), body)
            if applied is None:
                assert set(table.pull(ids)[:, 0]) <= {pushes, pushes + 1}, "a wrong sum"
                ids, pushes = ids + len(ids), 0
            else:
                pushes += applied
                assert_array_equal(table.pull(ids), pushes, "a wrong sum without a key")


def _post(http, any_member, body):
    """Whether it was applied, or None if that is unknown."""
    key = {}
    while True:
        try:
            url = f"{any_member()}/v1/tables/keyless/push_sparse"
            response = http.post(url, content=body, headers=BINARY | key)
        except httpx.ConnectError:
            response = None
        except httpx.TransportError:
            if not key:
                return None
            response = None
        if response is not None and response.is_success:
            return True
        if response is not None:
            assert response.status_code == 503, response.text
            key = key or ({"idempotency-key": own} if (own := response.json().get("key")) else {})
        if not key:
            return False
        time.sleep(0.1)


def undivided(steps, limit, url, seed):
    """Its optimizer needs the whole table on one server. A step too many changes every bit."""
    data = np.random.default_rng([seed, 21])
    with connect(url) as client:
        config = {"size": _SIZE, "optimizer": {"type": "rowwise_adagrad", "lr": 0.01}}
        tables = [client.dense_table(f"learnt.whole{n}", **config) for n in range(3)]
        for _ in counted(steps, limit):
            with client.batch() as batch:
                for table in tables[: 1 + steps.value % 3]:
                    batch.push(table, data.normal(size=_SIZE))


def with_adam(steps, limit, url, seed, worker):
    """A sync worker. Its gradients depend on the weights, so any error spreads."""
    data = np.random.default_rng([seed, 22, worker])
    with (
        connect(url, worker=worker, direct=worker == 0) as client,
        client.communicator("sync", workers=WORKERS, barrier={"name": "adam"}) as server,
    ):
        client.barrier("adam", workers=WORKERS)
        client.global_step("learnt.step", schedule=_DECAY, barrier="adam")
        config = {
            "optimizer": {"type": "adam", "lr": 0.05},
            "initializer": {"type": "normal", "std": 0.3, "seed": 1},
            "global_step": "learnt.step",
        }
        rows = server.sparse_table("learnt.rows", dim=_SIZE, **config)
        tower = server.dense_table("learnt.tower", size=_SIZE, **config)
        whole = server.dense_table(
            "learnt.whole", size=_SIZE, **config | {"optimizer": {"type": "rowwise_adagrad"}}
        )
        for _ in counted(steps, limit):
            ids, targets = data.integers(0, _ROWS, (8, 5)), data.normal(size=8)
            pooled, weights = rows.pull(ids).sum(axis=1), tower.pull() + whole.pull()
            errors = (pooled * weights).sum(axis=1) - targets
            rows.push(ids.ravel(), np.outer(errors, weights), offsets=np.arange(0, 41, 5))
            for table in (tower, whole):
                table.push((errors[:, None] * pooled).sum(axis=0))
            server.step()


def learnt(url):
    """What `undivided` and `with_adam` have made."""
    with connect(url) as client:
        tables = contents(client, only="learnt", ignoring=["version"])
    return {name: {k: v for k, v in own.items() if k != "age"} for name, own in tables.items()}
