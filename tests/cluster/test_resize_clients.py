"""Clients go on through a resize, with no restart."""

import pickle  # noqa: TID251 (only what the test itself has pickled)
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import ZEROS, Server
from .test_resize import COUNTER, IDS, resize

ONES = np.ones((len(IDS), 1), np.float32)


@pytest.fixture(scope="module")
def pool():
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        each = [Server(), Server(spare=True), Server(spare=True)]
        yield list(threads.map(stack.enter_context, each))


@pytest.fixture
def servers(pool):
    """One that runs alone and has no tables, and two spares."""
    yield pool
    resize(pool[0])
    for table in httpx.get(f"{pool[0].url}/v1/tables").json()["tables"]:
        httpx.delete(f"{pool[0].url}/v1/tables/{table['config']['name']}").raise_for_status()


class Network(httpx.HTTPTransport):
    """Notes each request's URL, and refuses connections to the servers in `down`."""

    def __init__(self):
        super().__init__()
        self.urls, self.down = [], ()

    def handle_request(self, request):
        self.urls.append(url := str(request.url))
        if any(url.startswith(f"{server.url}/") for server in self.down):
            raise httpx.ConnectError("refused")
        return super().handle_request(request)


@contextmanager
def running(*steps):
    """Repeat each step in a thread of its own. Gives how often each has been done."""
    done, counts = threading.Event(), [0] * len(steps)

    def repeat(n):
        while not done.is_set():
            steps[n]()
            counts[n] += 1

    with ThreadPoolExecutor(len(steps)) as threads:
        jobs = [threads.submit(repeat, n) for n in range(len(steps))]
        try:
            yield counts
        finally:
            done.set()
            for job in jobs:
                job.result()


def test_sums_stay_exact_from_one_server_to_three_and_back(servers):
    a, b, c = servers
    with ps.Client(a.url) as client:
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        dense = client.dense_table("dense", size=7, **COUNTER)
        with running(lambda: rows.push(IDS, ONES), lambda: dense.push(np.ones(7))) as counts:
            for target in [(a, b), (a, c, b), (a, c), (a,), (a, b, c)]:
                resize(*target)
        assert (rows.pull(IDS) == counts[0]).all()
        assert (dense.pull() == counts[1]).all()


def test_a_client_splits_only_while_there_is_a_cluster(servers):
    a, b, c = servers
    with ps.Client(a.url, transport=(network := Network())) as client:
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        config = {"optimizer": {"type": "rowwise_adagrad"}, "initializer": ZEROS}
        undivided = [client.dense_table(f"whole{n}", size=3, **config) for n in range(4)]
        for target in [(a, b), (a, c, b), (a, c), (a,)]:
            resize(*target)
            for _ in range(2):  # The second time, the client knows all that it needs.
                network.urls.clear()
                rows.push(IDS, ONES)
                assert not any(table.pull().any() for table in undivided)
            parts = [url for url in network.urls if url.endswith("/parts")]
            assert len(network.urls) == len(target) + len(undivided)
            assert parts == (network.urls if target[1:] else [])
        assert "placement" not in rows.activity()


@pytest.mark.parametrize("after", ["abc", "ac", "a"])
def test_finish_completes_a_write_that_a_resize_overtook(servers, after):
    a, b, _ = servers
    resize(a, b)
    with ps.Client(a.url, transport=(network := Network()), timeout=1) as client:
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        ids, grads, network.down = IDS.copy(), ONES.copy(), [b]
        with pytest.raises(ps.Unavailable, match="took the write") as failure:
            rows.push(ids, grads)
        ids[:], grads[:] = 0, 9
        resize(*[servers["abc".index(name)] for name in after])
        network.down, client._session.timeout = [] if "b" in after else [b], 30
        failure.value.finish()
        assert (rows.pull(IDS) == 1).all()


def test_a_client_sleeps_while_its_server_leaves_and_stops(servers):
    a, b, _ = servers
    with Server(spare=True) as leaver:
        resize(a, leaver)
        with ps.Client(leaver.url) as client:
            rows = client.sparse_table("rows", dim=1, **COUNTER)
            rows.push(IDS, ONES)
            theirs = IDS[client._session.layout.share.owners(IDS) == 1]
            asleep = pickle.dumps(rows)
        resize(a, b)
    assert pickle.loads(asleep).stats()["rows"] == len(IDS)
    assert (pickle.loads(asleep).pull(theirs) == 1).all()
    pickle.loads(asleep).push(IDS, ONES)
    assert pickle.loads(asleep).delete(IDS[:5]) == 5
    assert (pickle.loads(asleep).pull(IDS[5:]) == 2).all()
