"""A group of tables gives the very bits of separate calls, and is refused as a whole."""

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Server, contents, forked_local, refused

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
ADAGRAD = {"type": "adagrad", "lr": 0.1}
SYNC = {"mode": "sync", "barrier": "round"}
CONFIGS = [
    *[{"optimizer": ADAGRAD}] * 3,
    {"optimizer": ADAGRAD, "padding_id": 0},
    {"optimizer": ADAGRAD, "padding_id": 3, "initializer": {"type": "truncated_normal"}},
    {"optimizer": ADAGRAD, "shards": 5},
    {"optimizer": ADAGRAD, "dim": 3},
    *[{"optimizer": ADAGRAD, "dtype": "int8"}] * 2,
    *[{"optimizer": ADAGRAD, **SYNC, "dtype": "bfloat16"}] * 2,
    {"optimizer": ADAGRAD, "dim": 3, "initializer": {"type": "normal", "seed": 7}},
    {"optimizer": ADAGRAD, "admission": {"type": "probability", "p": 0.5}},
    {"optimizer": ADAGRAD, "eviction": {"max_rows": 50}},
    {"optimizer": ADAGRAD, "accessor": "ctr"},
    *[{"optimizer": {"type": "adam", "weight_bounds": [-0.01, 0.01]}}] * 2,
    *[{"optimizer": SGD, "global_step": "step"}] * 2,
    *[{"optimizer": ADAGRAD, **SYNC}] * 2,
    *[{"optimizer": ADAGRAD, **SYNC, "reduce": "mean_per_id", "padding_id": 1}] * 2,
]


class Counting(httpx.HTTPTransport):
    groups = 0

    def handle_request(self, request):
        self.groups += request.read().count(b"lengths")
        return super().handle_request(request)


def open_tables(client):
    schedule = {"type": "exponential", "gamma": 0.9, "decay_steps": 1}
    step, barrier = (
        client.global_step("step", schedule=schedule),
        client.barrier("round", workers=1),
    )
    tables = [client.sparse_table(f"t{n}", **{"dim": 16} | own) for n, own in enumerate(CONFIGS)]
    return tables, step, barrier


def random_call(random, tables, size):
    number = random.integers(len(tables))
    ids = random.zipf(1.1, random.integers(size)).astype(np.uint64) - np.uint64(1)
    options, count = {}, len(ids)
    if random.random() < 0.3:
        cuts = np.sort(random.integers(len(ids) + 1, size=random.integers(1, 9)))
        options, count = {"offsets": np.r_[0, cuts, len(ids)]}, len(cuts) + 1
        weights = random.random(len(ids))
        options |= [{}, {"combiner": "mean"}, {"weights": weights}][random.integers(3)]
    if random.random() < 0.4:
        return "pull", number, [ids], options | {"training": random.random() < 0.8}
    if random.random() < 0.2:
        options |= [{"lr": 0.5}, {"counts": random.integers(1, 4, count)}][random.integers(2)]
    return "push", number, [ids, random.normal(size=(count, tables[number].dim))], options


def train(client, seed, is_batched):
    """Returns all that was pulled."""
    random, pulled = np.random.default_rng(seed), []
    tables, step, barrier = open_tables(client)
    for size in [3, 40, 3000, 40, 300, 40]:  # The largest outgrows every index, and uses threads.
        calls = [random_call(random, tables, size) for _ in range(70)]
        calls.insert(random.integers(70), ("advance", -1, [], {}))
        handles = [*tables, step]
        if is_batched:
            with client.batch() as batch:
                queued = [getattr(batch, op)(handles[n], *a, **o) for op, n, a, o in calls]
            results = [each.result() for each in queued]
        else:
            results = [getattr(handles[n], op)(*a, **o) for op, n, a, o in calls]
        pulled += [(r.shape, r.tobytes()) for r in results if isinstance(r, np.ndarray)]
        barrier.wait()
        tables[random.integers(3)].clear()
        tables[random.integers(3)].update(optimizer={"lr": random.random()})
    return pulled


@pytest.mark.parametrize("seed", range(3))
def test_groups_give_the_bits_of_separate_calls_also_after_replay(tmp_path, seed):
    transport = Counting()
    with (
        ps.local(worker=0) as apart,
        Server(data_dir=tmp_path) as server,
        ps.Client(server.url, worker=0, transport=transport) as together,
    ):
        assert train(together, seed, True) == train(apart, seed, False)
        assert transport.groups > 30
        assert contents(together) == contents(apart)
        server.restart()
        assert contents(together) == contents(apart)


def test_groups_give_the_bits_of_separate_calls_in_a_cluster():
    with forked_local(servers=2, worker=0) as apart, forked_local(servers=2, worker=0) as cluster:
        expected = train(apart, 5, False)
        for url, direct in zip(cluster.info()["peers"], [False, True], strict=True):
            transport = Counting()
            with ps.Client(url, worker=0, direct=direct, transport=transport) as together:
                assert train(together, 5, True) == expected
                assert transport.groups > 30
                assert contents(together, only="t") == contents(apart, only="t")
                for table in sorted(together.tables(), key=lambda table: table.name, reverse=True):
                    table.drop()


def test_tables_that_are_poured_together_step_as_each_would_alone(client, url, name):
    def open_(client, number, barrier):
        config = {"mode": "sync", "barrier": barrier, "initializer": ZEROS}
        return client.sparse_table(f"{barrier}.{number}", dim=1, optimizer=SUM, **config)

    barrier = client.barrier(name, workers=2, timeout=0.2, on_timeout="continue")
    with ps.Client(url, worker=0) as first, ps.Client(url, worker=1) as second:
        for worker, amount in [(first, 2), (second, 6)]:
            tables = [open_(worker, n, name) for n in range(3)]
            with worker.batch() as batch:
                for n in (0, 1, 1):
                    batch.push(tables[n], [7, 7, 8 + amount], [[amount * (n + 1)]] * 3)
        httpx.post(f"{url}/v1/tables/{name}/join", json={"worker": 1}, trust_env=False)
        first.table(name).wait()  # The second worker's pushes went with its first join.
    assert barrier.stats()["round"] == 1
    rows = [open_(client, n, name).pull([7, 10, 14])[:, 0].tolist() for n in range(3)]
    assert rows == [[4, 2, 0], [16, 8, 0], [0, 0, 0]]


@pytest.fixture
def three(client, name):
    return [
        client.sparse_table(f"{name}.{n}", dim=1, optimizer=SUM, initializer=ZEROS) for n in "abc"
    ]


def test_a_group_over_plain_http(http, three):
    a, b, c = (table.name for table in three)
    group = {"tables": [a, b, c], "lengths": [2, 0, 1], "ids": [5, 5, 5]}
    reply = http.post(f"/v1/tables/{a}/push_sparse", json=group | {"grads": [[1], [2], [4]]}).json()
    assert reply["epochs"] == [table.stats()["epoch"] for table in three]
    group["lengths"] = [1, 1, 1]
    assert http.post(f"/v1/tables/{a}/pull_sparse", json=group).json()["values"] == [[3], [0], [4]]
    assert [table.activity()["ids_pushed"] for table in three] == [2, 0, 1]


def test_a_refused_group_changes_nothing_and_names_the_table_at_fault(client, http, three, name):
    a, b, c = (table.name for table in three)
    client.sparse_table(f"{name}.wide", dim=2, optimizer=SUM)
    client.dense_table(f"{name}.dense", size=1, optimizer=SUM)
    client.barrier(f"{name}.round", workers=1)
    client.sparse_table(f"{name}.held", dim=1, optimizer=SUM, mode="sync", barrier=f"{name}.round")
    before = contents(client, only=name)
    group = {"tables": [a, b, c], "lengths": [1, 1, 1], "ids": [1, 2, 3], "grads": [[1]] * 3}
    for change, at_fault, mention in [
        ({"tables": [a, "absent", c]}, "absent", "no table"),
        ({"tables": [a, b, f"{name}.wide"]}, f"{name}.wide", "dim is 2"),
        ({"tables": [a, f"{name}.dense", c]}, f"{name}.dense", "no such operation"),
        ({"tables": [a, b, f"{name}.held"]}, f"{name}.held", "`worker` and `round`"),
        ({"grads": [[1], [1e30], [1]]}, b, "grads[0, 0], for id 2,"),
        ({"grads": [[1], [1], [1e30]], "offsets": [0, 1, 2, 3]}, c, "grads[0, 0]"),
        ({"grads": [[1], [1]], "offsets": [0, 2, 3]}, a, "ids of two tables"),
        ({"tables": [a, b, b]}, a, "twice"),
        ({"tables": [b, a, c]}, a, "first of its"),
        ({"lengths": [1, 1, 2]}, a, "add up to 4"),
        ({"lengths": [3]}, a, "one of `lengths` for each"),
        ({"lengths": [4, -1, 0]}, a, "lengths.1"),
        ({"tables": [], "lengths": []}, a, "one or more"),
    ]:
        problem = http.post(f"/v1/tables/{a}/push_sparse", json=group | change).json()
        assert (problem["table"], mention in problem["detail"]) == (at_fault, True), problem
    assert contents(client, only=name) == before


def test_a_table_that_outgrows_float16_leaves_the_others_rounded(client, url, three):
    rounded = float(np.float16(0.1234567))
    with ps.Client(url, precision="float16") as narrow:
        large, pushed, pulled = (narrow.table(table.name) for table in three)
        pulled.assign([1], [[0.1234567]])
        with narrow.batch() as batch:
            batch.push(large, [1], [[1e6]])
            batch.push(pushed, [1], [[0.1234567]])
            results = [batch.pull(table, [1]) for table in (large, pulled)]
    assert [each.result().item() for each in results] == [1e6, rounded]
    assert three[1].pull([1]).item() == rounded


def test_a_refusal_gives_the_place_in_the_callers_batch(client, three):
    def send():
        with client.batch() as batch:
            for table, grad in zip([*three, *three], [1, 1, 1, 1, np.nan, 1], strict=True):
                batch.push(table, [1, 2], [[1], [grad]])

    with pytest.raises(ps.InvalidInput, match=rf"^ops\[4\], table '{three[1].name}'.*grads\[1, 0"):
        send()
    assert [table.stats()["rows"] for table in three] == [0, 0, 0]


def test_a_group_meets_the_limits_and_a_full_disk_as_its_calls_would(tmp_path):
    with (
        Server(data_dir=tmp_path, max_batch_ops=3, max_memory="2MiB") as server,
        ps.Client(server.url) as client,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        for name in "abcd":
            client.sparse_table(name, dim=1, optimizer=SUM)

        def push(tables, lengths):
            arrays = {"ids": [*range(sum(lengths))], "grads": [[1]] * sum(lengths)}
            group = {"tables": [*tables], "lengths": lengths, **arrays}
            return http.post("/v1/tables/a/push_sparse", json=group)

        before = contents(client)
        assert "--max-batch-ops" in push("abcd", [1] * 4).text
        assert "--max-memory" in push("abc", [1, 1, 60_000]).text
        with server.full_disk():
            refused(push("abc", [1] * 3), 507, "disk_full")
        assert contents(client) == before
        assert push("abc", [1] * 3).status_code == 200
