"""Saving and loading some tables, under other names, or weights only."""

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps
from paramserver.protocol.layout import home_of

from .. import scenario
from ..helpers import SUM, ZEROS, Cluster, Server, contents, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}
HALVING = {"type": "exponential", "gamma": 0.5}


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "cluster"])
def servers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chosen")
    if request.param == 1:
        with Server(data_dir=folder) as server:
            yield [server]
    else:
        with Cluster(2, folder, checkpoint_dir=folder / "saved") as cluster:
            yield cluster.servers


@pytest.fixture
def client(servers):
    """With no tables and no checkpoints. In a cluster, its server is not the lead."""
    with ps.Client(servers[-1].url, worker=0) as client:
        for kinds in [("sparse", "geo", "dense", "tensor"), ("global_step",), ("barrier",)]:
            for table in client.tables():
                if table.config["kind"] in kinds:
                    table.drop()
        for entry in reversed(client.checkpoints()):
            client.delete_checkpoint(entry["name"])
        yield client


def team(client, name, barrier, steps):
    client.barrier(barrier, workers=1)
    client.global_step(steps, schedule=HALVING, barrier=barrier)
    return client.sparse_table(name, mode="sync", barrier=barrier, global_step=steps, **COUNTER)


def step(client, *tables):
    for table in tables:
        table.push([1], [[1]])
    client.table(tables[0].config["barrier"]).wait()


def test_one_teams_rollback_leaves_another_teams_work(client, servers):
    ads, feed = team(client, "ads.rows", "b1", "s1"), team(client, "feed.rows", "b2", "s2")
    step(client, ads)
    at_save = contents(client)
    saved = client.save_checkpoint("ads", tables=["ads.*"])
    assert (saved["tables"], saved["selection"]) == (["ads.rows", "b1", "s1"], ["ads.*"])
    client.save_checkpoint("all")
    for checkpoint, options in [("ads", {}), ("all", {"tables": ["ads.rows"]})]:
        client.table("b1").join()
        step(client, ads)
        step(client, feed)
        epoch = feed.stats()["epoch"]
        expected = contents(client) | {name: at_save[name] for name in saved["tables"]}
        client.load_checkpoint(checkpoint, **options)
        assert (contents(client), feed.stats()["epoch"]) == (expected, epoch)
    for server in servers:
        server.restart()
    assert contents(client) == expected


def test_a_shared_barrier_and_step_go_back_only_when_asked_for(client):
    ads, feed = team(client, "ads.rows", "b", "s"), team(client, "feed.rows", "b", "s")
    step(client, ads, feed)
    client.save_checkpoint("ads", tables=["ads.*"])
    step(client, ads, feed)
    feed.push([2], [[7]])  # held, in a round that the load must not disturb
    client.load_checkpoint("ads")
    assert (ads.pull(1), client.table("s").stats()["step"]) == ([1], 2)
    client.table("b").wait()
    assert feed.pull(2) != 0
    client.load_checkpoint("ads", tables=["ads.*", "s", "b"])
    assert (client.table("s").stats()["step"], client.table("b").stats()["round"]) == (1, 1)


def test_renamed_tables_train_on_to_the_same_bits_as_the_originals(client, servers):
    scenario.create(client, bounded=False)
    client.dense_table("whole", size=3, optimizer={"type": "paddle_adagrad"}).push([1, 2, 3])
    scenario.train(client, range(3))
    names = client.save_checkpoint("first")["tables"]
    # Each goes to a name whose home is another server.
    rename = {
        old: next(n for k in range(99) if home_of(n := f"v{k}.{old}", 2) != home_of(old, 2))
        for old in names
    }
    before = contents(client)
    client.load_checkpoint("first", rename=rename)
    assert {name: contents(client)[name] for name in names} == before
    config = client.table(rename["rows"]).config
    assert (config["barrier"], config["global_step"]) == (rename["round"], rename["step"])
    for server in servers:
        server.restart()

    class Renamed:
        def table(self, name):
            return client.table(rename[name])

    client.table(rename["round"]).join()
    scenario.train(client, range(3, 6))
    scenario.train(Renamed(), range(3, 6))
    after = contents(client, ignoring=["version"])
    for old, new in rename.items():
        assert after[new] | {"config": None} == after[old] | {"config": None}, old
    unknown = [10**9, 10**9 + 1]
    assert_array_equal(
        client.table(rename["rows"]).pull(unknown), client.table("rows").pull(unknown)
    )


def test_a_renamed_table_opens_with_the_config_that_its_original_was_declared_with(client):
    config = {"dim": 2, "optimizer": {"type": "sgd"}}
    items = client.sparse_table("items", **config)
    client.save_checkpoint("first")
    client.load_checkpoint("first", rename={"items": "items_v2"})
    assert_array_equal(client.sparse_table("items_v2", **config).pull([5]), items.pull([5]))


def test_weights_only_starts_the_optimizer_afresh_and_deltas_know_it(client):
    config = {"optimizer": {"type": "adam", "lr": 0.1}, "initializer": ZEROS}
    rows, tower = (
        client.sparse_table("rows", dim=2, **config),
        client.dense_table("tower", size=2, **config),
    )
    rows.push([1], [[1, 1]])
    tower.push([1, 1])
    client.save_checkpoint("first")
    client.load_checkpoint("first", weights_only=True)
    assert client.save_checkpoint("second", base="first")["base"] == "first"
    for _ in range(2):
        # Adam's first step is lr against the gradient's sign. A second would be far shorter here.
        rows.push([1], [[-1, 4]])
        tower.push([-1, 4])
        assert_allclose(np.stack([rows.pull(1), tower.pull()]), [[0, -0.2]] * 2, atol=1e-5)
        client.load_checkpoint("second")


def test_a_delta_may_have_other_tables_than_its_base(client):
    a, b = client.sparse_table("a", **COUNTER), client.sparse_table("b", **COUNTER)
    for name, base, tables in [("1", None, ["a"]), ("2", "1", ["b"]), ("3", "2", None)]:
        for table in (a, b):
            table.push([int(name)], [[1]])
        client.save_checkpoint(name, base=base, tables=tables)
    expected = contents(client)
    a.clear()
    b.clear()
    client.load_checkpoint("3")
    assert contents(client) == expected


def test_bad_choices_are_refused_and_change_nothing(client):
    team(client, "a", "b", "s")
    client.sparse_table("c", **COUNTER).push([1], [[1]])
    client.save_checkpoint("first")
    epochs = [each["stats"]["epoch"] for each in client.describe()]
    saves, loads = f"{client.url}/v1/checkpoints", f"{client.url}/v1/checkpoints/first/load"
    for url, body, status, code, mention in [
        (saves, {"name": "x", "tables": ["a", "z*"]}, 404, "table_not_found", "z*"),
        (saves, {"name": "x", "tables": []}, 422, "invalid_input", "tables"),
        (loads, {"tables": ["z"]}, 404, "table_not_found", "z"),
        (loads, {"table": ["a"]}, 422, "invalid_input", "unknown field"),
        (loads, {"rename": {"z": "y"}}, 404, "table_not_found", "z"),
        (loads, {"rename": {"a": "c"}}, 422, "invalid_input", "two tables"),
        (loads, {"rename": {"a": "../y"}}, 422, "invalid_input", "safe name"),
        (loads, {"tables": ["a"], "rename": {"c": "y"}}, 422, "invalid_input", "not being loaded"),
        (loads, {"tables": ["c"], "rename": {"c": "b"}}, 409, "table_in_use", "needs 'b'"),
    ]:
        refused(httpx.post(url, json=body), status, code, mention)
    with pytest.raises(ps.InvalidInput, match="must be a list"):
        client.load_checkpoint("first", tables="a")
    assert [each["stats"]["epoch"] for each in client.describe()] == epochs
    assert [each["name"] for each in client.checkpoints()] == ["first"]


def test_a_load_whose_reply_is_lost_counts_once(client):
    client.sparse_table("a", **COUNTER)
    client.sparse_table("b", **COUNTER)
    client.save_checkpoint("first")

    def load():
        url, body = (
            f"{client.url}/v1/checkpoints/first/load",
            {"tables": ["a"], "rename": {"a": "z"}},
        )
        return httpx.post(url, json=body, headers={"Idempotency-Key": "loader:1"}).json()

    assert load()["tables"] == ["z"]
    client.table("z").push([1], [[1]])
    assert (load()["tables"], client.table("z").pull(1)) == (["z"], [1])


def test_the_command_line(client):
    def command(*arguments):
        return run("checkpoint", *arguments, "--url", client.url)

    for name in "abc":
        client.sparse_table(name, **COUNTER).push([1], [[1]])
    assert "2 tables" in command("save", "first", "--tables", "a,b*", "--pin").stdout
    assert "of a,b*, pinned" in command("list").stdout
    assert "pinned" not in command("unpin", "first").stdout + command("list").stdout
    assert "pinned" in command("pin", "first").stdout
    assert command("load", "first", "--tables=a", "--rename=a=z", "--weights-only").returncode == 0
    assert client.table("z").pull(1) == [1]
    assert "OLD=NEW" in command("load", "first", "--rename=a").stderr


def test_options_are_not_sent_to_a_server_that_would_ignore_them(client):
    class Older(httpx.HTTPTransport):
        def handle_request(self, request):
            assert request.url.path == "/v1/info"
            info = httpx.get(request.url).json()
            return httpx.Response(200, json=info | {"features": []})

    with (
        ps.Client(client.url, transport=Older()) as older,
        pytest.raises(ps.InvalidInput, match="too old for tables"),
    ):
        older.load_checkpoint("first", tables=["a"])
