"""After a purge, a row's bytes are in no file but the checkpoints that the reply names."""

from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, Cluster, Server, forked_local, refused
from .test_saves_under_load import held, with_held_store

CONFIG = {"dim": 8, "optimizer": SUM, "initializer": ZEROS}
ROWS = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
IDS = np.arange(100)


def files_with(row, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder) for path in files if row.tobytes() in path.read_bytes()}


def filled(client, name):
    table = client.sparse_table(name, **CONFIG)
    table.push(IDS, ROWS)
    return table


@pytest.mark.parametrize(("servers", "direct"), [(1, True), (2, True), (2, False)])
def test_purged_rows_are_only_in_the_checkpoints_that_it_names(tmp_path, servers, direct):
    data, flags = tmp_path / "data", {"checkpoint_dir": tmp_path / "saved"}
    group = Cluster(2, data, **flags) if servers > 1 else Server(data_dir=data, **flags)
    members = getattr(group, "servers", [group])
    with group, ps.Client(members[-1].url, direct=direct) as client:
        client.sparse_table("other", **CONFIG)
        client.save_checkpoint("before")
        users, items = filled(client, "users"), filled(client, "items")
        client.save_checkpoint("with")
        with client.batch() as batch:
            plain = batch.delete(users, [5]), batch.delete(items, [5])
        assert (plain[0].result(), plain[0].result().checkpoints) == (1, None)
        assert files_with(ROWS[5], data)

        with client.batch() as batch:
            purges = [batch.delete(table, [5, 6, 7], purge=True) for table in (users, items)]
        assert [(p.result(), p.result().checkpoints) for p in purges] == [(2, ["with"])] * 2
        assert not any(files_with(row, data) for row in ROWS[5:8])
        assert {path.parts[:2] for path in files_with(ROWS[6], tmp_path)} == {("saved", "with")}
        for member in members:
            member.restart()
        expected = np.where(np.isin(IDS, [5, 6, 7])[:, None], 0, ROWS)
        np.testing.assert_array_equal(users.pull(IDS), expected)


def test_a_snapshot_that_began_before_the_delete_does_not_count(tmp_path):
    data = tmp_path / "data"
    with (
        with_held_store(Server(data_dir=data), tmp_path) as server,
        ps.Client(server.url) as one,
        ps.Client(server.url) as other,
        ThreadPoolExecutor() as pool,
    ):
        table = filled(one, "users")
        with held(tmp_path) as reached:
            first = pool.submit(table.delete, [1], purge=True)
            reached()
            second = pool.submit(other.table("users").delete, [2], purge=True)
            assert not wait([first, second], 0.3).done
        assert (first.result(), second.result()) == (1, 1)
        assert not files_with(ROWS[1], data) | files_with(ROWS[2], data)


def test_one_that_failed_says_so_and_its_retry_finishes_it(tmp_path):
    data = tmp_path / "data"
    with (
        with_held_store(Server(data_dir=data), tmp_path) as server,
        ps.Client(server.url) as client,
    ):

        def purge():
            body, key = {"ids": [1], "purge": True}, {"idempotency-key": "me:1"}
            return httpx.post(f"{server.url}/v1/tables/users/delete", json=body, headers=key)

        table = filled(client, "users")
        (tmp_path / "fail").touch()
        refused(purge(), 503, "storage_unavailable", "the rows are deleted")
        table.push([2], ROWS[1:2])  # into the log that the next snapshot will start inside
        table.delete([2])
        (tmp_path / "fail").unlink()
        assert purge().json()["deleted"] == 1
        assert not files_with(ROWS[1], data)


def test_without_a_data_directory_there_is_nothing_to_wait_for(client, name):
    assert filled(client, name).delete([1, 1000], purge=True) == 1


def test_a_frozen_table_can_be_purged(client, name):
    table = filled(client, name)
    table.update(frozen=True)
    with pytest.raises(ps.Conflict, match="frozen"):
        table.delete([1])
    assert table.delete([1], purge=True) == 1


@pytest.mark.parametrize("servers", [1, 2])
def test_it_names_checkpoints_whose_store_is_out_of_reach(tmp_path, servers):
    saved = tmp_path / "saved"
    with forked_local(servers=servers, checkpoint_dir=saved) as client:
        table = filled(client, "users")
        client.save_checkpoint("deleted")
        assert table.delete([1], purge=True).checkpoints == ["deleted"]
        client.delete_checkpoint("deleted")
        client.save_checkpoint("kept")
        saved.rename(tmp_path / "unmounted")
        assert files_with(ROWS[2], tmp_path)
        assert table.delete([2], purge=True).checkpoints == ["kept"]

        with pytest.raises(ps.NotFound):
            client.delete_checkpoint("kept")
        assert table.delete([2], purge=True).checkpoints == []
