"""Clients, peers and replicas ride through failovers of real pairs.

A fault lasts until the clients have gone on without the lost copy, so waiting it out cannot pass.
"""

import asyncio
import json
import pickle  # noqa: TID251
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..client.test_other_clients import TYPESCRIPT, node  # noqa: F401
from ..compatibility.conftest import release  # noqa: F401
from ..helpers import SUM, ZEROS, lossy, needs_program, run, until
from ..replica.watching import catch_up
from ..replica.watching import rows as rows_of
from .pairs import Pairs

COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}
IDS, ONES = np.arange(16), np.ones((16, 1), np.float32)  # Some are on each of two ranks.
PACE = 0.02  # leaves the cores to the servers


@pytest.fixture(scope="module")
def running_pair(tmp_path_factory):
    with Pairs(tmp_path_factory.mktemp("pair")) as pairs:
        yield pairs


@pytest.fixture
def pair(running_pair):
    running_pair.in_step()
    return running_pair


@contextmanager
def killed(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def switch_over(pairs):
    standby = pairs.roles()[1]
    to = {"to": standby.flags["copy"]}
    httpx.post(f"{standby.url}/v1/switchover", json=to, timeout=30).raise_for_status()


class Counting(httpx.HTTPTransport):
    """Counts the requests to each URL, probes aside. Those to `hidden` vanish."""

    def __init__(self):
        super().__init__()
        self.sent, self.hidden, self.over = Counter(), None, threading.Event()

    def handle_request(self, request):
        url = f"http://{request.url.netloc.decode()}"
        if url == self.hidden:
            self.over.wait(request.extensions["timeout"]["read"])
            raise httpx.ReadTimeout("timed out")
        self.sent[url] += request.url.path != "/v1/info"
        return super().handle_request(request)

    def close(self):
        self.over.set()
        super().close()


# Each of these adds 1 to the rows of its own table until `stop` is set, and says how often it did.


def blocking(url, stop):
    with ps.Client(url) as client:
        table, count = client.table("blocking"), 0
        while not stop.wait(PACE):
            table.push(IDS, ONES)
            count += 1
            assert (table.pull(IDS) == count).all()
    return count


def awaiting(url, stop):
    async def main():
        async with ps.AsyncClient(url) as client:
            table, count = await client.table("awaiting"), 0
            while not stop.is_set():
                await asyncio.gather(asyncio.sleep(PACE), *(table.push(IDS, ONES) for _ in "ab"))
                count += 2
        return count

    return asyncio.run(main())


def background(url, stop):
    with ps.Client(url) as client, client.communicator("async") as server:
        table, count = server.sparse_table("background", **COUNTER), 0
        while not stop.wait(PACE):
            table.push(IDS, ONES)
            server.step()
            count += 1
    return count


def sync(url, stop, worker):
    with ps.Client(url, worker=worker) as client, client.communicator("sync", workers=2) as server:
        table, count = server.sparse_table("sync", reduce="sum", **COUNTER), 0
        while not stop.wait(PACE):
            table.push(IDS, ONES)
            server.step()
            count += 1
    return count


def curl(url, stop):
    """With no retries and no retry key."""
    body, count = json.dumps({"ids": IDS.tolist(), "grads": ONES.tolist()}), 0
    command = [needs_program("curl"), "-s", "--fail-with-body", "--noproxy", "*", "--json", body]
    while not stop.wait(PACE):
        done = subprocess.run([*command, f"{url}/v1/tables/curl/push_sparse"], capture_output=True)
        assert done.returncode == 0, done.stdout
        count += 1
    return count


def typescript(url, stop, program):
    script = """
        import { Client } from "./dist/src/index.js";
        const table = await new Client([process.argv[1]]).openSparse("typescript");
        let [count, isOver] = [0, false];
        process.stdin.on("end", () => (isOver = true)).resume();
        for (; !isOver; count++) {
            await table.push([...Array(16).keys()], Array(16).fill(1));
            await new Promise((resolve) => setTimeout(resolve, 20));
        }
        console.log(count);
    """
    command = [program, "--input-type=module", "-e", script, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=TYPESCRIPT, **pipes) as process:
        while process.poll() is None and not stop.wait(PACE):
            pass
        return int(process.communicate(timeout=90)[0])


def test_every_kind_of_client_rides_through_in_a_cluster(tmp_path, node):  # noqa: F811
    stop = threading.Event()
    with (
        Pairs(tmp_path, ranks=2) as pairs,
        ps.Client(pairs.peers) as client,
        ps.local(follow=pairs.urls[0], follow_tables="blocking") as replica,
        ThreadPoolExecutor(8) as pool,
        ExitStack() as ending,
    ):
        ending.callback(stop.set)
        (lead, next_lead), (other, survivor) = pairs.copies
        for name in ("blocking", "awaiting", "background", "curl", "typescript"):
            client.sparse_table(name, **COUNTER)
        jobs = {
            "blocking": [pool.submit(blocking, lead.url, stop)],
            "awaiting": [pool.submit(awaiting, next_lead.url, stop)],
            "background": [pool.submit(background, [other.url, lead.url], stop)],
            "sync": [pool.submit(sync, lead.url, stop, worker) for worker in (0, 1)],
            "curl": [pool.submit(curl, survivor.url, stop)],
            "typescript": [pool.submit(typescript, lead.url, stop, node)],
        }
        until(lambda: jobs.keys() <= {table.name for table in client.tables()})
        tables = {name: client.table(name) for name in jobs}

        def sums():
            assert not [job.result() for own in jobs.values() for job in own if job.done()]
            return np.array([table.pull(IDS, training=False).min() for table in tables.values()])

        def all_go_on():
            before = sums()
            until(lambda: (sums() >= before + 5).all(), 20)

        all_go_on()
        with killed(lead):
            all_go_on()
        pairs.in_step()
        for primary in (other, next_lead):
            with primary.frozen():
                all_go_on()
            pairs.in_step()
        stop.set()
        for name, own in jobs.items():
            count = sum(job.result() for job in own)
            assert (tables[name].pull(IDS) == count).all(), name
        assert_same_rows(replica, tables["blocking"])
        assert pairs.are_equal()


def test_calls_of_every_length_leave_a_frozen_primary(pair, name):
    """A wait at a barrier, a body that fills the socket's buffers, a first call, and a replica."""
    primary, standby = pair.roles()
    size = 4_000_000
    with (
        ps.local(follow=primary.url, follow_tables=f"{name}*") as replica,
        ps.Client(primary.url, worker=0, timeout=20) as first,
        ps.Client(standby.url, worker=1, timeout=20, transport=httpx.HTTPTransport()) as second,
        ThreadPoolExecutor(3) as pool,
    ):
        barriers = [client.barrier(name, workers=2, timeout=20) for client in (first, second)]
        large = first.dense_table(f"large.{name}", size=size, optimizer=SUM, initializer=ZEROS)
        rows = second.sparse_table(f"{name}.rows", **COUNTER)
        rows.push(IDS, ONES)
        assert_same_rows(replica, rows)
        pickled = pickle.dumps(first.table(rows.name))
        waiting = pool.submit(barriers[0].wait)
        until(lambda: barriers[1].stats()["awaited"] == [1])
        rows.delete([0])
        with primary.frozen():
            pushes = [
                pool.submit(large.push, np.ones(size, np.float32)),
                pool.submit(pickle.loads(pickled).push, [1, 99], [[1], [1]]),
            ]
            with ps.Client([primary.url, standby.url]) as late:
                assert late.info()["copy"] == standby.flags["copy"]
            assert barriers[1].wait().workers == waiting.result(20).workers == [0, 1]
            for push in pushes:
                push.result()
            assert (large.pull() == 1).all()
            assert rows.pull([0, 1, 2, 99], training=False).ravel().tolist() == [0, 2, 1, 1]
            assert_same_rows(replica, rows)
            large.drop()


def assert_same_rows(replica, table):
    catch_up(replica)
    assert rows_of(replica.table(table.name)) == rows_of(table)


def test_a_client_turns_to_the_primary_and_stays_there_while_it_waits(pair, name):
    primary, standby = pair.roles()
    with ps.Client(standby.url, worker=0, transport=(counting := Counting())) as client:
        table, barrier = client.sparse_table(name, **COUNTER), f"{name}.barrier"
        assert client.info()["role"] == "standby"
        assert +counting.sent == {primary.url: 1}
        waiting = client.barrier(barrier, workers=2, timeout=1)
        counting.sent.clear()
        with pytest.raises(ps.BarrierTimeout):
            waiting.wait()
        assert +counting.sent == {primary.url: 1}

        switch_over(pair)
        counting.sent.clear()
        for _ in range(5):
            table.push([1], [[1]])
        assert counting.sent[primary.url] == 1
        assert table.pull(1) == [5]


def test_a_client_that_reaches_only_the_standby_stays_with_it(pair, name):
    primary, standby = pair.roles()
    (counting := Counting()).hidden = primary.url
    with ps.Client(standby.url, timeout=20, transport=counting) as client:
        table = client.sparse_table(name, **COUNTER)
        table.push([1], [[1]])
        assert table.pull(1) == [1]


def test_a_url_that_takes_no_connection_is_passed_over(pair):
    """A listener whose queue is full drops new connections, as a host that is cut off does."""

    async def info(urls):
        async with ps.AsyncClient(urls, **patient) as client:
            return await client.info()

    patient = {"timeout": 20, "connect_timeout": 20}  # Waiting for the connection would take all.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        urls = [f"http://127.0.0.1:{full.getsockname()[1]}", pair.urls[1]]
        with ps.Client(urls, **patient) as client:
            assert client.info()["copy"] == asyncio.run(info(urls))["copy"] == 1


def test_a_proxy_or_direct_false_keeps_the_client_to_its_url(pair, name):
    standby = pair.roles()[1]
    with lossy(standby.url, lambda: False) as proxy:
        for url, direct in ((proxy.url, True), (standby.url, False)):
            with ps.Client(url, direct=direct, transport=(counting := Counting())) as client:
                client.sparse_table(name, **COUNTER).push([1], [[1]])
                assert counting.sent == {url: 2}


def test_lists_and_the_released_client_while_a_copy_is_down(pair, name, release):  # noqa: F811
    """The released client knows one URL, so it waits, and checks every sum that it reads."""
    primary, standby = pair.roles()
    workers = [release.launch("job.py", "sums", primary.url, worker) for worker in (0, 1)]
    with ps.Client(f"{primary.url}/ + {standby.url}") as client, ExitStack() as ending:
        for worker in workers:
            ending.callback(worker.kill)
        assert client.url == f"{primary.url},{standby.url}"
        until(lambda: {"rows", "tower"} <= {table.name for table in client.tables()})
        tower = client.table("tower")

        def rounds_go_on():
            before = tower.pull()[0]
            until(lambda: tower.pull()[0] >= before + 9)

        rounds_go_on()
        with killed(primary):
            listing = run("tables", "--url", client.url)
            assert "tower" in listing.stdout, listing.stderr
        rounds_go_on()
        pair.in_step()
        switch_over(pair)
        rounds_go_on()
        rounds = [release.answer(worker)["rounds"] for worker in workers]
        assert (tower.pull() == rounds[0] + 2 * rounds[1]).all()


@pytest.mark.parametrize(
    "urls", [[], ["http://a:1", "b:2"], "http://a:1+b:2", "http://a:1,", [None], None, {"http://a"}]
)
def test_a_bad_list_is_refused(urls):
    with pytest.raises(ps.InvalidInput, match="URL"):
        ps.Client(urls)
