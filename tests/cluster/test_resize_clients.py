"""Clients go on through a resize, with no restart."""

import pickle  # noqa: TID251 (only what the test itself has pickled)
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol.layout import Share

from ..client.test_other_clients import TYPESCRIPT, node  # noqa: F401
from ..compatibility.conftest import release  # noqa: F401
from ..helpers import ZEROS, Cluster, Server, needs_module, until
from ..replica.watching import assert_follows
from .test_resize import COUNTER, IDS, resize

ONES = np.ones((len(IDS), 1), np.float32)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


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
    with ps.Client(pool[0].url) as client:
        for table in sorted(client.tables(), key=lambda table: table.config["kind"] == "barrier"):
            table.drop()


class Network(httpx.HTTPTransport):
    """Notes each request's URL, and refuses connections to the servers in `down`."""

    def __init__(self):
        super().__init__()
        self.urls, self.down, self.sent = [], (), 0
        self.is_resizing = False  # A real resize would be over before the test could look.

    def handle_request(self, request):
        self.urls.append(url := str(request.url))
        self.sent += int(request.headers["content-length"])
        if any(url.startswith(f"{server.url}/") for server in self.down):
            raise httpx.ConnectError("refused")
        if self.is_resizing and url.endswith("/v1/resize"):
            return httpx.Response(200, json={"running": True})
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
            for target in [(a, b), (a, c, b), (a, c), (a,)]:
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


@pytest.mark.parametrize("after", ["ac", "a"])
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


def test_clients_and_a_replica_sleep_while_their_server_leaves_and_stops(servers, node):  # noqa: F811
    a, b, _ = servers
    script = """
        import { Client } from "./dist/src/index.js";
        const client = new Client(process.argv[1]);
        const table = await client.openSparse("rows");
        console.log("ready");
        await new Promise((resolve) => process.stdin.on("end", resolve).resume());
        await table.push([...Array(3000).keys()], Array(3000).fill(1));
        console.log((await client.info()).rank);
    """
    with ExitStack() as stack:
        leaver = stack.enter_context(Server(spare=True))
        resize(a, leaver)
        rows = stack.enter_context(ps.Client(leaver.url)).sparse_table("rows", dim=1, **COUNTER)
        rows.push(IDS, ONES)
        theirs, asleep = IDS[Share(1, 2).owns(IDS)], pickle.dumps(rows)
        command = [node, "--input-type=module", "-e", script, leaver.url]
        typescript = stack.enter_context(subprocess.Popen(command, cwd=TYPESCRIPT, **PIPES))
        follower = stack.enter_context(Server(follow=leaver.url))
        assert typescript.stdout.readline() == "ready\n"
        with follower.frozen():
            resize(a, b)
            leaver.stop()
        assert pickle.loads(asleep).stats()["rows"] == len(IDS)
        assert (pickle.loads(asleep).pull(theirs) == 1).all()
        rows.push(IDS, ONES)
        assert typescript.communicate(timeout=90)[0] == "0\n"
        assert (rows.pull(IDS) == 3).all()
        with ps.Client(follower.url) as replica, ps.Client(a.url) as source:
            assert_follows(replica, source)


def test_every_mode_trains_on(servers):
    a, b, c = servers
    with ExitStack() as stack:

        def trainer(mode):
            client = stack.enter_context(ps.Client(a.url, worker=0))
            server = stack.enter_context(client.communicator(mode, exchange_every=2))
            rows = server.sparse_table(mode, dim=1, **COUNTER)
            dense = server.dense_table(f"{mode}.dense", size=5, **COUNTER)

            def step():
                rows.pull(IDS)
                rows.push(IDS, ONES)
                dense.push(np.ones(5))
                rows.prefetch(IDS)
                server.step()

            return step

        modes = ["async", "half-async", "geo"]
        with running(*map(trainer, modes)) as counts:
            for target in [(a, b, c), (a, c), (a,)]:
                resize(*target)
    with ps.Client(a.url) as client:
        for mode, count in zip(modes, counts, strict=True):
            assert (client.table(mode).pull(IDS) == count).all(), mode
            assert (client.table(f"{mode}.dense").pull() == count).all(), mode


def test_sync_training_with_torch_gives_the_same_bits(servers):
    torch, pt = needs_module("torch"), needs_module("paramserver.torch")
    a, b, c = servers
    last = None  # the number of steps, once it is known

    def train(name, worker):
        adam, barrier = {"type": "adam", "lr": 0.01}, {"name": f"{name}.round"}
        with (
            ps.Client(a.url, worker=worker) as client,
            client.communicator("sync", workers=2, barrier=barrier) as server,
        ):
            first = {"type": "normal", "seed": 1}
            table = server.sparse_table(f"{name}.rows", dim=4, optimizer=adam, initializer=first)
            model = torch.nn.Sequential(pt.Embedding(table), torch.nn.Linear(4, 1, bias=False))
            torch.nn.init.ones_(model[1].weight)
            optimizer = pt.Optimizer(model, server, dense=adam, name=name)
            ids = torch.arange(100) * (worker + 1)
            steps[worker] = 0
            while steps[worker] != last:
                (model(ids) - 1).square().mean().backward()
                model[0].prefetch(ids)
                optimizer.step()
                optimizer.zero_grad()
                with counting:
                    steps[worker] += 1
            return table.pull(np.arange(200), training=False).tobytes(), model[1].weight.tolist()

    steps, counting = [0, 0], threading.Lock()
    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(train, "resized", worker) for worker in (0, 1)]
        try:
            for target in [(a, b, c), (a, c), (a,)]:
                goal = min(steps) + 2
                until(lambda goal=goal: min(steps) >= goal or any(job.done() for job in jobs))
                resize(*target)
        finally:
            with counting:
                last = max(steps) + 2
        resized = [job.result() for job in jobs]
        assert resized == list(threads.map(train, ["plain"] * 2, (0, 1)))


def test_geo_reads_everything_again_only_when_the_resize_is_over(servers):
    a, b, c = servers
    with (
        ps.Client(a.url, transport=(network := Network())) as client,
        client.communicator("geo", exchange_every=1) as server,
    ):
        local = server.sparse_table("geo", dim=1, **COUNTER)
        local.pull(IDS)
        shared = client.table("geo")
        shared.push(IDS, ONES)
        page = shared.scan(limit=10)
        network.is_resizing = True
        for target in [(a, b), (a, b, c)]:
            resize(*target)
            local.push(IDS[:1], ONES[:1])
            network.sent = 0
            server.step()
            assert network.sent < IDS.nbytes
            with pytest.raises(ps.Conflict, match="start again"):
                shared.scan(page.cursor)
        assert local.pull(IDS[:2]).ravel().tolist() == [3, 0]
        network.is_resizing = False
        server.step()
        assert (local.pull(IDS) == shared.pull(IDS)).all()


def test_a_released_client_is_right_or_is_refused(release):  # noqa: F811
    script = """if True:
        import sys, numpy as np, paramserver as ps
        assert sys.argv[2] in ps.__file__
        early = ps.Client(sys.argv[1]).table("rows")
        forwarded = ps.Client(sys.argv[1], direct=False).table("rows")
        print(flush=True)
        sys.stdin.read()
        for table in early, ps.Client(sys.argv[1]).table("rows"), forwarded:
            try:
                table.push(np.arange(3000), np.ones((3000, 1)))
                print(set(table.pull(np.arange(3000)).ravel().tolist()))
            except ps.Conflict as error:
                print(error.code)
    """
    with Cluster(2) as cluster, Server(spare=True) as spare, ps.Client(cluster.urls[0]) as client:
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        command = [sys.executable, "-P", "-c", script, cluster.urls[1], release.folder]
        with subprocess.Popen(command, env=release.env, **PIPES) as old:
            old.stdout.readline()
            resize(cluster[0], cluster[1], spare)
            assert old.communicate(timeout=90)[0].split() == ["resized", "resized", "{1.0}"]
        assert rows.stats()["rows"] == len(IDS)
        assert (rows.pull(IDS) == 1).all()
