import asyncio
import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.transport.processes import free_port

from ..helpers import SGD, SUM, ZEROS


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)


@pytest.fixture(scope="module")
def cramped():
    with ps.local(max_body_size="4KiB", max_reply_size=2048) as client:
        yield client


def push_ones(table, count=100):
    for _ in range(count):
        table.push([1], [[1]])


def test_threads_share_a_client(table):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(push_ones, [table] * 8))
    assert table.pull(1) == [800]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_use_their_parents_handle(table, method):
    push_ones(table, 1)
    context = multiprocessing.get_context(method)
    children = [context.Process(target=push_ones, args=[table]) for _ in range(3)]
    for child in children:
        child.start()
    push_ones(table)
    for child in children:
        child.join()
    assert table.pull(1) == [401]


def test_the_async_client_has_the_same_calls(url, name):
    async def train():
        async with ps.AsyncClient(url) as client:
            table = await client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
            await asyncio.gather(*(table.push([1], [[1]]) for _ in range(20)))
            async with client.batch() as batch:
                batch.push(table, np.arange(50_000), np.ones((50_000, 1)))
                rows = batch.pull(table, [1, 2])
            with pytest.raises(ps.NotFound):
                await client.table("nope")
            return rows.result(), await table.pull(1)

    rows, row = asyncio.run(train())
    assert (rows.tolist(), row.tolist()) == ([[21], [1]], [21])
    assert rows.flags.writeable


def test_the_blocking_client_works_inside_an_event_loop(table):
    async def as_in_a_notebook():
        return table.pull(1)

    assert asyncio.run(as_in_a_notebook()) == [0]


def test_large_pulls_and_sets_are_split(cramped, name):
    sparse = cramped.sparse_table(name, dim=4, optimizer=SGD)
    ids, values = np.arange(3000).reshape(30, 100), np.arange(12_000).reshape(30, 100, 4)
    assert [sparse.assign(ids, values + n, if_unset=True) for n in (0, 1)] == [True, False]
    assert_array_equal(sparse.pull(ids), values)
    bags = sparse.pull(ids, offsets=np.arange(0, 3001, 100), weights=np.full(3000, 2))
    assert_array_equal(bags, 2 * values.sum(axis=1))
    assert 0 < len(sparse.scan().ids) < 128

    dense = cramped.dense_table(f"{name}.dense", size=5000, optimizer=SGD)
    assert [dense.assign(np.arange(5000) + n, if_unset=True) for n in (0, 1)] == [True, False]
    assert_array_equal(dense.pull(), np.arange(5000))


def test_a_split_set_with_a_late_nan_changes_nothing(cramped, name):
    table = cramped.sparse_table(name, dim=1, optimizer=SGD)
    with pytest.raises(ps.InvalidInput, match="2999"):
        table.assign(np.arange(3000), np.r_[np.ones(2999), np.nan][:, None])
    assert table.stats()["rows"] == 0


def test_a_push_is_never_split(cramped, name):
    table = cramped.dense_table(name, size=5000, optimizer=SGD)
    with pytest.raises(ps.TooLarge, match="--max-body-size"):
        table.push(np.ones(5000))


def test_the_server_enforces_its_limits(cramped, name):
    cramped.dense_table(name, size=5000, optimizer=SGD)
    path, headers = f"{cramped.url}/v1/tables/{name}", {"content-type": "application/json"}
    for body in (bytes(5_000_000), iter([bytes(3000)] * 2)):
        reply = httpx.post(f"{path}/push_dense", content=body, headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (413, "body_too_large")
    assert httpx.post(f"{path}/pull_dense").json()["code"] == "reply_too_large"


@pytest.mark.parametrize(
    ("ids", "grads", "message"),
    [
        ([1.5], [[1]], "integers"),
        (np.array([1.0]), [[1]], "integers"),
        (["apple"], [[1]], "hash_ids"),
        ([2**64], [[1]], "64 bits"),
        ([[1], [2, 3]], [[1]], "ragged"),
        ([1, 2], [[1, 2]], r"\(2, 1\)"),
        ([1], [["x"]], "numbers"),
        ([1], [[1e300]], "for id 1"),
    ],
)
def test_bad_arguments(table, ids, grads, message):
    with pytest.raises(ps.InvalidInput, match=message):
        table.push(ids, grads)


def test_errors_are_typed(client, table):
    with pytest.raises(ps.Conflict, match="dim") as raised:
        client.sparse_table(table.name, dim=2, optimizer=SUM, initializer=ZEROS)
    assert (raised.value.status, raised.value.code) == (409, "config_conflict")
    with pytest.raises(ps.InvalidInput, match="http://"):
        ps.Client("localhost:8000")


@pytest.mark.timeout(20)
def test_a_client_pointed_at_nothing_names_the_url():
    url = f"http://127.0.0.1:{free_port()}"
    with ps.Client(url) as client, pytest.raises(ps.Unavailable, match=url):
        client.table("items")


@pytest.mark.timeout(20)
def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with (
            ps.Client(url, timeout=0.3) as client,
            pytest.raises(ps.Unavailable, match="timed out"),
        ):
            client.info()


def test_429_and_503_are_retried_with_the_same_key(url, table):
    keys, statuses = [], [503, 429]

    class Overloaded(httpx.HTTPTransport):
        def handle_request(self, request):
            if request.method == "POST":
                keys.append(request.headers["idempotency-key"])
                if statuses:
                    return httpx.Response(statuses.pop())
            return super().handle_request(request)

    with ps.Client(url, transport=Overloaded()) as client:
        push_ones(client.table(table.name), 1)
    assert (len(keys), len(set(keys)), table.pull(1)) == (3, 1, [1])


def test_hash_ids_is_xxh64():
    # The published XXH64 values of these inputs, with seed 0.
    assert ps.hash_ids(["", "a"]).tolist() == [0xEF46DB3751D8E999, 0xD24EC4F1A98C6E5B]
    assert ps.hash_ids(np.array([["a"], ["é"]])).shape == (2, 1)
    assert ps.hash_ids("a") == 0xD24EC4F1A98C6E5B
    assert len({int(ps.hash_ids("a", space)) for space in ["", "user", "item"]}) == 3


def test_the_client_imports_nothing_of_the_server():
    heavy = {"paramserver.app", "fastapi", "uvicorn", "numba", "pydantic"}
    code = f"import sys, paramserver; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
