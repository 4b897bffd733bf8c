"""What a replica does as its source changes, stops and comes back."""

import shutil
import threading

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Cluster, Server, forked_local, refused, until
from .watching import assert_follows, catch_up, weights

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
ADAM = {"type": "adam", "lr": 0.1}


def train(table, ids):
    table.push(ids, np.random.default_rng(len(ids)).standard_normal((len(ids), table.dim), "f4"))


@pytest.mark.parametrize("servers", [1, 2])
def test_it_follows_every_change_of_rows_and_tables(servers, tmp_path):
    # The limit makes every table take several replies.
    with forked_local(servers=servers, checkpoint_dir=tmp_path, max_reply_size="64KiB") as source:
        items = source.sparse_table("items", dim=8, optimizer=ADAM)
        bounded = source.sparse_table("bounded", dim=2, optimizer=SGD, eviction={"max_rows": 50})
        tower = source.dense_table("tower", size=40_000, optimizer=ADAM)
        undivided = source.dense_table("undivided", size=3, optimizer={"type": "paddle_adagrad"})
        source.sparse_table("reborn", dim=2, optimizer=SGD).assign([1], [[1, 2]])
        train(items, np.arange(5000))
        train(bounded, np.arange(40))
        tower.push(np.arange(40_000, dtype="f4") - 100)
        with ps.local(follow=source.url) as replica:
            assert replica.table("items").stats()["rows"] == 5000  # from the moment it is ready
            source.save_checkpoint("early")

            train(items, np.arange(4000, 9000))
            items.delete(np.arange(100))
            train(items, np.arange(10))
            train(bounded, np.arange(40, 100))
            tower.push(np.ones(40_000, "f4"))
            undivided.push([1, 2, 3])
            items.copy("copied", dtype="float16")
            source.table("reborn").drop()
            source.sparse_table("reborn", dim=3, optimizer=SGD).assign([2], [[3, 4, 5]])
            assert_follows(replica, source)
            assert replica.table("items").stats()["rows"] == 8910

            # It ends with the config that it began with, but its rows have been rounded.
            items.update(dtype="bfloat16")
            items.update(dtype="float32")
            tower.update(size=40_010)
            bounded.clear()
            source.table("copied").drop()
            assert_follows(replica, source)

            source.load_checkpoint("early")
            assert_follows(replica, source)
            assert replica.table("items").stats()["rows"] == 5000
            assert replica.info()["follow_error"] is None


def test_rows_expire_with_the_sources():
    with ps.local() as source:
        table = source.sparse_table("t", dim=2, optimizer=SGD, eviction={"ttl_seconds": 3600})
        train(table, [1, 2])
        with ps.local(follow=source.url) as replica:
            assert len(weights(replica)["t"]) == 2
            table.update(eviction={"ttl_seconds": 0.1})
            until(lambda: not weights(replica)["t"])


def test_a_reader_sees_the_old_table_or_the_new_one_in_a_rollback(tmp_path):
    ids, probe, seen = np.arange(60_000), np.arange(0, 60_000, 100), set()
    with ps.local(checkpoint_dir=tmp_path, max_reply_size="16KiB") as source:
        table = source.sparse_table("t", dim=2, optimizer=SUM, initializer=ZEROS)
        table.push(ids, np.ones((len(ids), 2), "f4"))
        source.save_checkpoint("ones")
        table.push(ids, np.ones((len(ids), 2), "f4"))
        with ps.local(follow=source.url) as replica:
            served = replica.table("t")
            loading = threading.Thread(target=source.load_checkpoint, args=["ones"])

            def is_rolled_back():
                seen.add(values := tuple(np.unique(served.pull(probe)).tolist()))
                return values == (1,)

            assert not is_rolled_back()
            loading.start()
            until(is_rolled_back)
            loading.join()
    assert seen == {(2,), (1,)}


def test_it_serves_while_the_source_is_down_and_notices_lost_writes(tmp_path):
    data, backup = tmp_path / "data", tmp_path / "backup"
    with Server(data_dir=data) as server, ps.Client(server.url) as source:
        items = source.sparse_table("items", dim=2, optimizer=SGD)
        tower = source.dense_table("tower", size=2, optimizer=SGD)
        train(items, [1])
        shutil.copytree(data, backup)
        train(items, [2])
        tower.push([1, 1])
        with Server(follow=server.url) as process, ps.Client(process.url) as replica:
            before = weights(source)
            server.kill()
            until(lambda: replica.info()["follow_error"])
            assert replica.info()["lag_seconds"] < replica.info()["lag_seconds"]
            assert httpx.get(f"{process.url}/readyz").status_code == 200
            assert weights(replica) == before

            # Other writes bring the tables to the very versions that the replica last saw.
            with process.frozen():
                server.flags["data_dir"] = backup
                server.start()
                train(items, [3])
                tower.push([5, 5])
            assert_follows(replica, source)
            assert sorted(weights(replica)["items"]) == [1, 3]
            assert process.stop() == 0


def test_it_follows_a_change_in_the_number_of_servers(tmp_path):
    with Server(checkpoint_dir=tmp_path) as server, ps.Client(server.url) as source:
        train(source.sparse_table("items", dim=2, optimizer=ADAM), np.arange(100))
        source.dense_table("tower", size=5, optimizer=ADAM).push([1, 2, 3, 4, 5])
        source.save_checkpoint("last")
        with ps.local(follow=server.url) as replica:
            server.kill()
            cluster = Cluster(2, checkpoint_dir=tmp_path, restore="last")
            cluster[0].flags["port"], cluster[0].url = server.flags["port"], server.url
            for each in cluster.servers:
                each.flags["peers"] = f"{server.url},{cluster[1].url}"
            with cluster, ps.Client(server.url) as larger:
                train(larger.table("items"), np.arange(50, 150))
                larger.table("tower").push([5, 4, 3, 2, 1])
                assert_follows(replica, larger)
                assert len(weights(replica)["items"]) == 150


def test_it_is_not_ready_until_it_has_caught_up():
    server = Server(token="secret")
    process = Server(follow=server.url, follow_token="secret")
    process.launch()
    try:
        with ps.Client(process.url) as replica:
            assert replica.info()["lag_seconds"] is None
            refused(httpx.get(f"{process.url}/readyz"), 503, "not_ready")
            refused(httpx.get(f"{process.url}/v1/tables"), 503, "not_ready")
            with server:
                assert f"replica of {server.url}" in process.ready().announcement
                assert httpx.get(f"{process.url}/readyz").status_code == 200
    finally:
        process.kill()


def test_a_table_that_does_not_fit_is_not_served_and_holds_up_no_other():
    with ps.local() as source:
        small = source.sparse_table("small", dim=2, optimizer=SGD)
        with ps.local(follow=source.url, max_memory="1MiB") as replica:
            large = source.sparse_table("large", dim=64, optimizer=SGD)
            train(large, np.arange(20_000))
            large.copy("larger")
            large.drop()
            until(lambda: "'larger'" in (replica.info()["follow_error"] or ""))
            assert "--max-memory" in replica.info()["follow_error"]
            train(small, [1])
            until(lambda: weights(replica) == {"small": weights(source)["small"]})

            source.table("larger").drop()
            catch_up(replica)
            assert replica.info()["follow_error"] is None


@pytest.mark.parametrize("servers", [1, 2])
def test_keys_live_as_long_as_their_rows(servers):
    def keys(client, name="words"):
        page = client.table(name).scan()
        return dict(zip(page.ids.tolist(), page.keys, strict=True))

    with forked_local(servers=servers) as source:
        words = source.sparse_table("words", dim=1, optimizer=SGD, namespace="en", keep_keys=True)
        plain = source.sparse_table("plain", dim=1, optimizer=SGD, namespace="de")
        words.assign(keys=["apple", "pear", "fig"], values=[[1], [2], [3]])
        plain.assign(keys=["Apfel"], values=[[4]])
        with ps.local(follow=source.url, follow_dtype="bfloat16") as replica:
            assert replica.table("plain").pull(keys=["Apfel"]).tolist() == [[4]]
            with source.batch() as batch:
                batch.delete(words, keys=["pear", "fig"])
                batch.assign(words, ps.hash_ids(["fig"], "en"), [[5]])
                batch.assign(words, keys=["łódź"], values=[[6]])
            plain.update(keep_keys=True)
            plain.assign(keys=["Birne"], values=[[7]])
            catch_up(replica)
            assert keys(replica) == keys(source)
            assert set(keys(replica).values()) == {"apple", None, "łódź"}
            assert set(keys(replica, "plain").values()) == {None, "Birne"}
            assert replica.table("words").pull(keys=["fig", "łódź"]).tolist() == [[5], [6]]


def test_an_open_handle_outlasts_a_reordering_of_shapes():
    shapes = [{"name": "a", "shape": [1]}, {"name": "b", "shape": [2]}]
    with ps.local() as source:
        tower = source.dense_table("tower", shapes=shapes, optimizer=SGD)
        tower.assign([1, 2, 3])
        with ps.local(follow=source.url) as replica:
            served = replica.table("tower")
            assert served.pull("b").tolist() == [2, 3]
            tower.update(shapes=shapes[::-1])
            catch_up(replica)
            assert served.pull("b").tolist() == [2, 3]
            assert replica.table("tower").pull().tolist() == [2, 3, 1]
