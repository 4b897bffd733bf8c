"""Tables with a `dtype`, on real servers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Server, contents, forked_local, run

NARROW = ["bfloat16", "float16", "int8"]
DTYPES = ["float32", *NARROW]
ADAM = {"type": "adam", "lr": 0.1}
NORMAL = {"type": "normal", "seed": 3}
DIM = 5  # so that every narrow row needs padding
IDS = np.arange(200)
VALUES = np.random.default_rng(0).standard_normal((len(IDS), DIM), np.float32)

each_dtype = pytest.mark.parametrize("dtype", NARROW)
pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")


@pytest.fixture(params=["client", "cluster_client"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def assert_nearest(found, exact, dtype):
    if dtype == "int8":
        steps = np.abs(exact).max(axis=1, keepdims=True) / 127
        np.testing.assert_allclose(found / steps, np.rint(found / steps), atol=2e-3)
        np.testing.assert_allclose(found / steps, exact / steps, atol=0.502)
    else:
        digits = {"float32": 24, "bfloat16": 8, "float16": 11}[dtype]
        exponents = np.maximum(np.frexp(exact)[1], -13 if dtype == "float16" else -125)
        steps = 2.0 ** (exponents - digits)
        np.testing.assert_array_equal(found, np.rint(exact / steps) * steps)


@each_dtype
def test_a_set_rounds_to_nearest_and_every_read_agrees(anywhere, name, dtype):
    table = anywhere.sparse_table(name, dim=DIM, dtype=dtype, optimizer=SGD, padding_id=999)
    table.assign(IDS, VALUES)
    stored = table.pull(IDS)
    assert (stored.dtype, table.config["dtype"]) == (np.float32, dtype)
    assert_nearest(stored, VALUES, dtype)
    table.assign(IDS, stored)
    table.push(IDS, np.zeros_like(stored))
    np.testing.assert_array_equal(table.pull([7, 3, 7]), stored[[7, 3, 7]])
    np.testing.assert_array_equal(table.inspect(IDS)["values"], stored)
    for ids, values, *_ in (table.scan(), table.changes()):
        np.testing.assert_array_equal(values[np.argsort(ids)], stored)
    bags = table.pull([0, 999, 1, 2], offsets=[0, 3, 3, 4], combiner="mean")
    np.testing.assert_allclose(bags, [stored[:2].mean(axis=0), [0] * DIM, stored[2]], atol=1e-6)
    assert not table.pull([999, 1000], training=False).any()


@each_dtype
def test_a_row_starts_from_the_rounded_values_that_were_pulled(client, name, dtype):
    config = {"dim": DIM, "optimizer": SGD, "initializer": NORMAL}
    table = client.sparse_table(name, dtype=dtype, **config)
    first = table.pull(IDS)
    assert_nearest(first, client.sparse_table(f"{name}.wide", **config).pull(IDS), dtype)
    table.push(IDS, np.zeros_like(first))
    np.testing.assert_array_equal(table.pull(IDS, training=False), first)


@each_dtype
def test_updates_far_smaller_than_a_step_add_up(client, name, dtype):
    step = {"bfloat16": 2**-7, "float16": 2**-10, "int8": 2 / 127}[dtype]
    table = client.sparse_table(name, dim=2, dtype=dtype, optimizer=SUM)
    table.assign(IDS, [[1, 2]] * len(IDS))
    before = table.pull(IDS)
    for _ in range(200):
        table.push(IDS, [[step / 20, 0]] * len(IDS))
    moves, others = ((table.pull(IDS) - before) / step).T
    # Each row's moves are binomial: 200 tries, at odds of 1 in 20.
    assert moves.mean() == pytest.approx(10, abs=0.8)
    assert moves.var() == pytest.approx(9.5, rel=0.35)
    assert not others.any()


def test_float16_saturates(client, name):
    table = client.sparse_table(name, dim=2, dtype="float16", optimizer=SUM)
    table.assign([1, 2], [[1e15, -70_000], [60_000, -60_000]])
    table.push([2], [[60_000, -1e15]])
    assert table.pull([1, 2]).tolist() == [[65504, -65504]] * 2


@each_dtype
def test_the_optimizers_state_stays_float32(client, name, dtype):
    table = client.sparse_table(name, dim=DIM, dtype=dtype, optimizer={"type": "adagrad"})
    table.push(IDS, VALUES)
    np.testing.assert_array_equal(table.inspect(IDS)["state_sum"], VALUES**2)


def test_tables_in_one_batch_round_as_they_do_alone(client, name):
    def tables(prefix):
        configs = [
            {"dtype": dtype, "initializer": NORMAL | {"seed": seed}}
            for dtype in DTYPES
            for seed in (1, 2)
        ]
        return [
            client.sparse_table(f"{name}.{prefix}{n}", dim=DIM, optimizer=ADAM, **config)
            for n, config in enumerate(configs)
        ]

    alone, together = tables("alone"), tables("together")
    for step in range(3):
        with client.batch() as batch:
            for n, table in enumerate(together):
                batch.push(table, IDS[n::2] + step, VALUES[n::2])
        for n, table in enumerate(alone):
            for half in (slice(n, 100, 2), slice(100 + n % 2, None, 2)):
                table.push(IDS[half] + step, VALUES[half])
    with client.batch() as batch:
        pulls = [batch.pull(table, IDS) for table in together]
    for pull, table in zip(pulls, alone, strict=True):
        np.testing.assert_array_equal(pull.result(), table.pull(IDS))


@each_dtype
def test_a_row_keeps_nothing_of_the_one_evicted_before_it(client, name, dtype):
    config = {"dim": DIM, "dtype": dtype, "optimizer": ADAM, "initializer": NORMAL}
    config |= {"admission": {"type": "count", "threshold": 2}, "eviction": {"max_rows": 200}}
    used, fresh = (client.sparse_table(name + suffix, **config) for suffix in ("", ".fresh"))
    for table, start in [(used, 1000), (used, 2000), (used, 0), (fresh, 0)]:
        for _ in range(3):
            table.push(IDS + start, VALUES)
    assert (used.stats()["rows"], used.stats()["evicted"]) == (200, 400)
    np.testing.assert_array_equal(used.pull(IDS), fresh.pull(IDS))


@each_dtype
def test_geo_mode(client, name, dtype):
    with client.communicator("geo", workers=1) as server:
        table = server.sparse_table(name, dim=DIM, dtype=dtype, optimizer=SGD, initializer=ZEROS)
        table.push(IDS, VALUES)
        server.step()
    stored = client.table(name).pull(IDS)
    assert (stored != -VALUES).any()
    np.testing.assert_allclose(stored, -VALUES, atol=np.abs(VALUES).max() / 127)


@pytest.mark.parametrize("old", DTYPES)
def test_patch_and_copy_convert(anywhere, name, old):
    table = anywhere.sparse_table(name, dim=DIM, dtype=old, optimizer=ADAM)
    table.push(IDS, VALUES)
    table.assign(IDS, VALUES)
    before = table.inspect(IDS)
    for new in DTYPES:
        copied, patched = table.copy(f"{name}.{new}", dtype=new), table.copy(f"{name}.to.{new}")
        np.testing.assert_array_equal(patched.pull(IDS), before["values"])
        patched.update(dtype=new)
        for after in (copied.inspect(IDS), patched.inspect(IDS)):
            assert_nearest(after["values"], before["values"], new)
            np.testing.assert_array_equal(after["state_exp_avg"], before["state_exp_avg"])
    cut = table.copy(f"{name}.cut", dim=2)
    assert_nearest(cut.pull(IDS), before["values"][:, :2], old)


def test_what_has_no_dtype_is_refused_by_name(client, name):
    with pytest.raises(ps.InvalidInput, match="dtype"):
        client.dense_table(name, size=2, dtype="int8", optimizer=SGD)
    with pytest.raises(ps.InvalidInput, match=r"dtype.*bfloat16"):
        client.sparse_table(name, dim=2, dtype="int4", optimizer=SGD)


def create(client, prefix, shards=2):
    client.barrier(f"{prefix}.round", workers=1)
    sync = {"mode": "sync", "barrier": f"{prefix}.round", "optimizer": ADAM, "initializer": NORMAL}
    for dtype in NARROW:
        client.sparse_table(f"{prefix}.{dtype}", dim=DIM, dtype=dtype, shards=shards, **sync)


def push(client, prefix, step):
    """The gradients depend on the weights, so one wrong bit spreads."""
    ids = np.random.default_rng(step).choice(IDS, 150)
    for table in (client.table(f"{prefix}.{dtype}") for dtype in NARROW):
        table.push(ids, table.pull(ids) - VALUES[ids])
        table.delete(ids[:2] + 1)


def train(client, prefix, steps):
    for step in steps:
        push(client, prefix, step)
        client.table(f"{prefix}.round").wait()


def weights(client, prefix):
    return [client.table(f"{prefix}.{dtype}").pull(IDS).tobytes() for dtype in NARROW]


@pytest.fixture(scope="module")
def undisturbed(url):
    with ps.Client(url, worker=0) as client:
        create(client, "undisturbed")
        train(client, "undisturbed", range(8))
        return weights(client, "undisturbed")


def test_sync_training_gives_the_same_bits_on_any_layout(undisturbed, url, peers, name):
    for address, shards in [(url, 1), (peers[0], 3)]:
        with ps.Client(address, worker=0) as client:
            create(client, name, shards)
            train(client, name, range(8))
            assert weights(client, name) == undisturbed


def test_a_job_that_is_killed_rewritten_and_resumed_ends_with_the_same_bits(undisturbed, tmp_path):
    saved = tmp_path / "saved"
    with (
        Server(data_dir=tmp_path / "data", checkpoint_dir=saved) as server,
        ps.Client(server.url, worker=0) as client,
    ):
        create(client, "job")
        train(client, "job", range(2))
        for dtype in NARROW:
            client.table(f"job.{dtype}").update(shards=3)
        client.save_checkpoint("full")
        client.table("job.int8").copy("converted", dtype="bfloat16", mode="async", barrier=None)
        push(client, "job", 2)
        before = contents(client)
        server.restart()
        assert contents(client) == before
        client.table("job.round").wait()
        train(client, "job", [3])
        client.save_checkpoint("delta", base="full")
        for dtype in NARROW:
            live = client.table(f"job.{dtype}")
            read = ps.read_checkpoint(saved / "delta")[live.name]
            assert sorted(read.ids) == sorted(live.scan().ids)
            np.testing.assert_array_equal(read.values, live.pull(read.ids))
        client.table("job.int8").update(dtype="float16")
        client.load_checkpoint("delta")
        train(client, "job", [4])
        server.restart()  # from the snapshot of that load, and a log
        train(client, "job", range(5, 8))
        assert weights(client, "job") == undisturbed

    with forked_local(servers=2, checkpoint_dir=saved, worker=0) as client:
        client.load_checkpoint("delta")
        train(client, "job", range(4, 8))
        assert weights(client, "job") == undisturbed


def test_an_export_is_float32_and_imports_to_the_same_bits(client, name, tmp_path):
    table = client.sparse_table(name, dim=DIM, dtype="int8", optimizer=SGD)
    table.push(IDS, VALUES)
    file = tmp_path / "rows.safetensors"
    assert run("export", file, "--table", name, "--url", client.url).returncode == 0
    arrays = load_file(file)
    assert arrays["values"].tobytes() == table.pull(arrays["ids"]).tobytes()
    assert run("import", file, "--table", f"{name}.back", "--url", client.url).returncode == 0
    back = client.table(f"{name}.back")
    assert (back.config["dtype"], back.pull(IDS).tobytes()) == ("int8", table.pull(IDS).tobytes())


def test_max_memory_and_stats_count_the_narrow_size():
    limit, dim, grads = 32 << 20, 256, np.ones((1000, 256), np.float32)
    with ps.local(max_memory=limit) as client:
        for dtype, size in [("float32", 4), ("bfloat16", 2), ("int8", 1)]:
            table = client.sparse_table(dtype, dim=dim, dtype=dtype, optimizer=SGD)
            with pytest.raises(ps.OutOfSpace):  # noqa: PT012
                for start in range(0, limit // dim, len(grads)):
                    table.push(start + np.arange(len(grads)), grads)
            stats = table.stats()
            assert 0.7 * limit < stats["rows"] * dim * size < stats["bytes"] <= limit
            table.drop()
