"""A kept key lives as long as its row: through kills, checkpoints and other numbers of servers."""

from concurrent.futures import ThreadPoolExecutor

import httpx

import paramserver as ps

from ..helpers import Server, forked_local
from ..tables.test_text_keys import KEPT, ODD, PLAIN, id_of, listed, ones
from .test_saves_under_load import held, save, with_held_store

KEYS = [*ODD, *(f"product {n}" for n in range(500))]


def files_with(key, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if key.encode() in path.read_bytes()]


def test_keys_survive_kills_deltas_and_resharding(tmp_path):
    saved = tmp_path / "saved"
    with (
        Server(data_dir=tmp_path / "data", checkpoint_dir=saved) as server,
        ps.Client(server.url) as client,
    ):
        table = client.sparse_table("items", **KEPT)
        table.push(keys=KEYS, grads=ones(KEYS))
        table.push([5, id_of("late")], [[1], [1]])
        server.restart()
        assert listed(table) == dict.fromkeys([*KEYS, 5, id_of("late")], 1)

        client.save_checkpoint("whole")
        table.delete(keys=KEYS[-2:])
        table.push([id_of(KEYS[-1])], [[1]])
        table.push(keys=["late", "new"], grads=[[0], [1]])
        client.save_checkpoint("delta", base="whole")
        expected = dict.fromkeys([*KEYS[:-2], id_of(KEYS[-1]), 5, "late", "new"], 1)
        client.load_checkpoint("delta")
        server.restart()
        assert listed(client.table("items")) == expected
    with forked_local(servers=2, checkpoint_dir=saved) as client:
        client.load_checkpoint("delta")
        client.load_checkpoint("delta", rename={"items": "warm"}, weights_only=True)
        assert listed(client.table("items")) == listed(client.table("warm")) == expected


def test_a_save_has_the_keys_of_its_instant(tmp_path):
    server = with_held_store(Server(checkpoint_dir=tmp_path / "saved"), tmp_path)
    with server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        table = client.sparse_table("items", **KEPT)
        table.push(keys=KEYS, grads=ones(KEYS))
        with held(tmp_path) as until_held:
            saving = pool.submit(save, server.url, "cut")
            until_held()
            table.delete(keys=KEYS)
            table.push(keys=[key.upper() for key in KEYS], grads=ones(KEYS))
        assert saving.result().is_success
        client.load_checkpoint("cut")
        assert listed(client.table("items")) == dict.fromkeys(KEYS, 1)


def test_an_open_round_keeps_its_keys_and_a_purge_leaves_none(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:

        def post(path, **fields):
            httpx.post(f"{server.url}/v1/tables/{path}", json=fields).raise_for_status()

        client.barrier("round", workers=1)
        table = client.sparse_table("users", **KEPT, mode="sync", barrier="round")
        client.sparse_table("plain", **PLAIN).push(keys=["never stored"], grads=[[1]])
        table.assign(keys=["ada@example.org", "bob@example.org"], values=[[1], [1]])
        step = {"grads": [[1]], "worker": 0, "round": 0}
        for key in "ada@example.org", *KEYS[:20]:  # more than are held apart
            post("users/push_sparse", keys=[key], **step)
        post("users/push_sparse", ids=[5], **step)
        assert files_with("ada@example.org", tmp_path)
        assert not files_with("never stored", tmp_path)

        assert table.delete(keys=["ada@example.org"], purge=True) == 1
        assert not files_with("ada@example.org", tmp_path)
        server.restart()  # from the purge's snapshot
        table.update(shards=3)
        post("round/barrier", worker=0, round=0)
        rows = ["bob@example.org", id_of("ada@example.org"), 5, *KEYS[:20]]
        assert listed(table) == dict.fromkeys(rows, 1)
