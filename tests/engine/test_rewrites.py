"""What goes on while a rewrite is held up halfway, and what a kill or a lack of memory leaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Cluster, Server, contents, refused, until
from . import held_rewrite

pytestmark = pytest.mark.timeout(120)

IDS = np.arange(30_000)
ONES = np.ones((len(IDS), 8), np.float32)
ADAGRAD = {"type": "adagrad", "lr": 2}


class Rig:
    """Servers of which the last can be held up. It has a table `rows`, whose weights are -1."""

    def __init__(self, client, last, folder, pool):
        self.client, self.last, self.folder, self.later = client, last, folder, pool.submit
        self.count = max(1, len(client.info()["peers"]))
        self.rows = client.sparse_table("rows", dim=8, optimizer=SGD, initializer=ZEROS)
        self.rows.push(IDS, ONES)

    @contextmanager
    def holding(self, change, *arguments, **changes):
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").touch()
        try:
            answer = self.later(change, *arguments, **changes)
            until((self.folder / "held").exists)
            yield answer
        finally:
            (self.folder / "hold").unlink()
        answer.result()

    def copy(self, name, **changes):
        url = f"{self.client.url}/v1/tables/rows/copy"
        return httpx.post(url, json={"name": name, **changes}, timeout=60, trust_env=False)


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "cluster"])
def servers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewrites")
    flags = {"max_memory": "32MiB", "checkpoint_dir": folder / "checkpoints"}
    if request.param == 1:
        running = first = last = Server(data_dir=folder / "data", **flags)
    else:
        running = Cluster(2, folder, **flags)
        first, last = running.servers
    last.prepare = partial(held_rewrite.install, folder)
    with running, ps.Client(first.url) as client:
        yield client, last, folder


@pytest.fixture
def rig(servers):
    client = servers[0]
    for table in sorted(client.tables(), key=lambda table: table.config["kind"] == "barrier"):
        table.drop()
    with ThreadPoolExecutor(4) as pool:
        yield Rig(*servers, pool)


def test_other_tables_go_on_and_calls_to_this_one_wait(rig):
    client, rows = rig.client, rig.rows
    other = client.sparse_table("other", dim=8, optimizer=SUM, initializer=ZEROS)
    with rig.holding(rows.update, optimizer=ADAGRAD) as patch:
        push = rig.later(rows.push, IDS, 3 * ONES)
        second = rig.later(rows.update, shards=2)
        other.push(IDS, ONES)  # large enough for a thread
        other.update(optimizer={"lr": 5})
        tower = client.dense_table("tower", size=2, optimizer=SUM)
        tower.update(size=3)
        tower.clear()
        with pytest.raises(ps.OutOfSpace):  # which takes a pause, and an exact measurement
            client.dense_table("large", size=8_000_000 * rig.count, optimizer=SUM)
        other.push(IDS, ONES)
        assert (other.pull(IDS) == 2).all()
        listed = httpx.get(f"{client.url}/v1/tables", trust_env=False).json()["tables"]
        assert [each["stats"]["rows"] for each in listed] == [len(IDS), len(IDS), 3]
        assert not any(call.done() for call in (patch, push, second))
    push.result()
    second.result()
    assert (rows.pull(IDS) == -3).all()


def test_a_save_waits_for_a_rewrite_and_holds_up_nobody(rig):
    client, rows = rig.client, rig.rows
    other = client.dense_table("other", size=2, optimizer=SUM)
    client.save_checkpoint("before")
    with rig.holding(rows.update, optimizer=ADAGRAD):
        save = rig.later(client.save_checkpoint, "delta", base="before")
        for _ in range(30):
            other.push([1, 1])
            other.update(optimizer={"lr": 2})
        assert not save.done()
    save.result()
    saved = contents(client, ignoring=["version"])
    client.load_checkpoint("before")
    assert client.table("rows").config["optimizer"]["type"] == "sgd"
    client.load_checkpoint("delta")
    assert contents(client, ignoring=["version"]) == saved


def test_the_source_of_a_copy_can_be_read_and_its_writes_come_after(rig):
    with rig.holding(rig.copy, "copy"):
        push = rig.later(rig.client.table("rows").push, IDS, ONES)
        assert rig.rows.pull([1, 2, 3]).max() <= -1
        assert not push.done()
    push.result()
    assert (rig.client.table("copy").pull(IDS) == -1).all()
    assert (rig.rows.pull(IDS) == -2).all()


def test_a_round_closes_after_the_rewrite(rig):
    other = rig.client.dense_table("other", size=2, optimizer=SUM)
    rig.client.barrier("round", workers=1)
    rig.rows.update(mode="sync", barrier="round")
    with ps.Client(rig.client.url, worker=0) as worker:
        barrier = worker.barrier("round", workers=1)
        worker.table("rows").push(IDS, 3 * ONES)
        with rig.holding(rig.rows.update, optimizer=ADAGRAD):
            arrival = rig.later(barrier.wait)
            for _ in range(20):
                other.update(optimizer={"lr": 2})
            assert not arrival.done()
        arrival.result()
    assert (rig.rows.pull(IDS) == -3).all()


def test_a_kill_in_a_rewrite_loses_nothing(rig):
    with rig.holding(rig.rows.update, optimizer=ADAGRAD, shards=3):
        rig.last.kill()
        (rig.folder / "hold").rename(rig.folder / "aside")
        rig.last.start()
        (rig.folder / "aside").rename(rig.folder / "hold")
    rig.rows.push(IDS, 3 * ONES)
    assert (rig.rows.pull(IDS) == -3).all()


def test_a_change_that_does_not_fit_is_refused_beforehand(rig):
    rig.copy("wide", dim=150).raise_for_status()
    before = contents(rig.client)
    refused(rig.copy("wider", dim=1000), 507, "out_of_memory", "--max-memory")
    with pytest.raises(ps.OutOfSpace, match="max-memory"):
        rig.client.table("wide").update(optimizer={"type": "adam", "amsgrad": True})
    assert contents(rig.client) == before
    rig.last.restart()
    assert contents(rig.client) == before
