"""How a cluster divides tables and requests."""

import asyncio
import threading

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.protocol import layout, wire
from paramserver.transport.processes import free_port

from ..helpers import BINARY, SGD, SUM, ZEROS, Server, forked_local, refused, run


class Meeting(httpx.HTTPTransport):
    """Once armed, lets requests go only when three are in flight together."""

    def __init__(self):
        super().__init__()
        self.together, self.seen = None, []

    def handle_request(self, request):
        if self.together:
            self.seen.append(request.url.port)
            self.together.wait()
        return super().handle_request(request)


def test_a_step_is_one_request_to_each_server_all_at_once(peers, name):
    with ps.Client(peers[0], transport=(meeting := Meeting())) as client:
        rows = client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
        tower = client.dense_table(f"{name}.tower", size=10, optimizer=SUM)
        meeting.together = threading.Barrier(3, timeout=20)
        with client.batch() as batch:
            batch.push(rows, range(100), np.ones((100, 1)))
            batch.push(tower, np.arange(10))
            pooled = batch.pull(rows, range(100), offsets=[0, 40, 100])
            weights = batch.pull(tower)
    assert sorted(meeting.seen) == sorted(httpx.URL(url).port for url in peers)
    assert (pooled.result().tolist(), weights.result().tolist()) == ([[40], [60]], list(range(10)))


def test_the_async_client(peers, name):
    async def train():
        async with ps.AsyncClient(peers[0], worker=0) as client:
            barrier = await client.barrier(name, workers=1)
            config = {"optimizer": SUM, "initializer": ZEROS, "mode": "sync", "barrier": name}
            rows = await client.sparse_table(f"{name}.rows", dim=1, **config)
            await rows.push(range(20), np.arange(20)[:, None])
            await barrier.wait()
            return await rows.pull(range(20))

    assert asyncio.run(train())[:, 0].tolist() == list(range(20))


def test_either_encoding_is_forwarded(peer_http, cluster_client, name):
    table = cluster_client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
    ids = np.arange(50, dtype=np.uint64)
    body = b"".join(wire.encode({"ids": ids, "grads": np.float32(ids)[:, None]}))
    peer_http[2].post(f"/v1/tables/{name}/push_sparse", content=body, headers=BINARY)
    body = b"".join(wire.encode({"ids": ids}))
    reply = peer_http[0].post(f"/v1/tables/{name}/pull_sparse", content=body, headers=BINARY)
    assert_array_equal(wire.decode(reply.content)["values"][:, 0], ids)
    assert_array_equal(table.pull(ids)[:, 0], ids)


def test_ids_with_a_pattern_spread_evenly_over_four_servers():
    with forked_local(servers=4) as client:
        for name, stride in [("multiples", 1000), ("consecutive", 1)]:
            table = client.sparse_table(name, dim=1, optimizer=SUM)
            table.push(np.arange(100_000) * stride, np.ones((100_000, 1)))
            stats = table.stats()
            assert stats["rows"] == 100_000
            assert stats["bytes"] == sum(share["bytes"] for share in stats["servers"])
            assert [share["url"] for share in stats["servers"]] == client.info()["peers"]
            assert [share["rows"] for share in stats["servers"]] == [
                pytest.approx(25_000, 0.05)
            ] * 4


def test_an_ids_server_is_as_the_protocol_says():
    def splitmix(bits):
        bits = (bits + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    assert splitmix(0) == 0xE220A8397B1DCDAF  # the generator's published first output
    ids = [*range(300), 2**63, 2**64 - 1]
    for servers in (2, 7, 1024):
        slots = [splitmix(id_) >> 48 for id_ in ids]
        ranks = layout.owners(np.array(ids, np.uint64), servers).tolist()
        assert ranks == [slot * servers >> 16 for slot in slots]
        shares = [layout.Share(rank, servers).slots()[0] for rank in range(servers)]
        assert [slot for share in shares for slot in share] == list(range(65_536))
        assert all(slot * servers >> 16 == n for n, share in enumerate(shares) for slot in share)


def test_dense_tables_are_cut_into_sections(cluster_client, name):
    stats = cluster_client.dense_table(name, size=100, optimizer=SGD).stats()
    assert [share["rows"] for share in stats["servers"]] == [33, 33, 34]


def test_max_rows_bounds_the_whole_table(cluster_client, name):
    table = cluster_client.sparse_table(name, dim=1, optimizer=SUM, eviction={"max_rows": 100})
    table.push(range(1000), np.ones((1000, 1)))
    assert (table.stats()["rows"], table.stats()["evicted"]) == (100, 900)


@pytest.mark.parametrize(
    "options",
    [
        {"grads": [[1]] * 29 + [[np.nan]]},
        {"grads": [[1]] * 30, "shows": [1] * 29 + [-1]},
        {"grads": [[1]] * 30, "clicks": [1]},
        {"grads": [[1]] * 2, "offsets": [0, 31, 30]},
        {"grads": [[1]], "offsets": [0, 30], "weights": [1] * 29 + [np.inf]},
    ],
)
def test_what_one_server_would_refuse_reaches_none(cluster_client, name, options):
    table = cluster_client.sparse_table(name, dim=1, optimizer=SUM, accessor="ctr")
    with pytest.raises(ps.InvalidInput):
        table.push(range(30), **options)
    assert (table.stats()["rows"], table.stats()["version"]) == (0, 0)


def test_a_key_counts_once_whichever_server_takes_the_retry(peer_http, cluster_client, name):
    table = cluster_client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
    path, push = f"/v1/tables/{name}/push_sparse", {"ids": [*range(30)], "grads": [[1]] * 30}
    replies = [
        http.post(path, json=push, headers={"idempotency-key": f"{name}:2"}) for http in peer_http
    ]
    assert [reply.json().get("replayed") for reply in replies] == [None, True, True]
    late = peer_http[1].post(path, json=push, headers={"idempotency-key": f"{name}:1"})
    refused(late, 409, "stale_key")
    assert table.pull(range(30))[:, 0].tolist() == [1] * 30


def test_creating_patching_and_dropping_through_any_server(peer_http, name):
    config = {"name": name, "kind": "dense", "size": 3, "optimizer": SGD}
    path, key = f"/v1/tables/{name}", {"idempotency-key": f"{name}:1"}
    assert peer_http[1].post("/v1/tables", json=config, headers=key).status_code == 201
    assert peer_http[2].post("/v1/tables", json=config, headers=key).json()["replayed"]
    assert peer_http[2].post("/v1/tables", json=config).status_code == 200
    refused(peer_http[0].post("/v1/tables", json=config | {"size": 4}), 409, "config_conflict")
    peer_http[2].patch(path, json={"optimizer": {"lr": 2}}).raise_for_status()
    refused(peer_http[1].patch(path, json={"name": "x"}), 422, "invalid_input", "name")
    peer_http[0].post(f"{path}/push_dense", json={"grads": [1, 1, 1]})
    assert peer_http[1].post(f"{path}/pull_dense").json()["values"] == [-2] * 3
    peer_http[1].delete(path).raise_for_status()
    for http in peer_http:
        refused(http.get(path), 404, "table_not_found")
        refused(http.delete(path), 404, "table_not_found")
        refused(http.post(f"{path}/pull_dense"), 404, "table_not_found")
    huge = config | {"size": None, "shapes": [{"name": "w", "shape": [2**50] * 9}]}
    refused(peer_http[1].post("/v1/tables", json=huge), 422, "table_too_large")


def test_rival_offers_are_taken_whole(peers, cluster_client, name):
    def offer(table, worker):
        together.wait()
        if ps.Client(peers[worker % 3]).table(table).assign([worker] * 9, if_unset=True):
            winners.append(worker)

    for attempt in range(5):
        table = cluster_client.dense_table(f"{name}.{attempt}", size=9, optimizer=SGD)
        together, winners = threading.Barrier(6), []
        threads = [threading.Thread(target=offer, args=[table.name, n]) for n in range(6)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert table.pull().tolist() == winners * 9


@pytest.mark.parametrize("limit", [1, 2, 7, None])
def test_pages_cover_every_server(cluster_client, name, limit):
    table = cluster_client.geo_table(name, dim=1, workers=1, initializer=ZEROS)
    table.push(range(20), np.ones((20, 1)))
    pages = [table.scan(limit=limit)]
    while pages[-1].cursor:
        pages.append(table.scan(pages[-1].cursor, limit))
    assert sorted(np.concatenate([page.ids for page in pages])) == list(range(20))

    start = table.changes("latest", limit).cursor
    table.push(range(15, 25), np.ones((10, 1)))
    table.delete(range(6))
    pages += [table.changes(start, limit)]
    first = len(pages) - 1
    while pages[-1].more:
        pages.append(table.changes(pages[-1].cursor, limit))
    assert sorted(np.concatenate([page.ids for page in pages[first:]])) == list(range(15, 25))
    assert sorted(np.concatenate([page.deleted for page in pages[first:]])) == list(range(6))
    assert max(len(page.ids) for page in pages) <= (limit or 20)
    assert len(table.changes(pages[-1].cursor).ids) == 0


def test_foreign_and_stale_cursors(client, cluster_client, name):
    alone, divided = (
        each.sparse_table(name, dim=1, optimizer=SUM) for each in (client, cluster_client)
    )
    divided.push(range(3), np.ones((3, 1)))
    for table, other in [(alone, divided), (divided, alone)]:
        with pytest.raises(ps.Conflict, match="number of servers"):
            table.changes(other.changes().cursor)
    for nonsense in ("nonsense", ".~.~."):
        with pytest.raises(ps.InvalidInput, match="cursor"):
            divided.scan(nonsense)
    cursor = divided.scan(limit=1).cursor
    divided.clear()
    with pytest.raises(ps.Conflict, match="cleared"):
        divided.scan(cursor)


def test_geo_trainers_meet(peers, name):
    with ps.Client(peers[0]) as one, ps.Client(peers[1]) as other:
        servers = [each.communicator("geo", workers=2, exchange_every=1) for each in (one, other)]
        tables = [s.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS) for s in servers]
        for table, amount in zip(tables, (2, 6), strict=True):
            table.push(range(30), np.full((30, 1), amount))
        for server in (*servers, servers[0]):
            server.step()
        assert [table.pull(range(30))[:, 0].tolist() for table in tables] == [[4] * 30] * 2


def test_rounds_over_plain_http_drop_a_worker_that_pushed_to_only_one_server(
    peer_http, peers, cluster_client, name
):
    cluster_client.barrier(name, workers=2, timeout=0.3, on_timeout="continue")
    config = {"optimizer": SUM, "mode": "sync", "barrier": name}
    table = cluster_client.dense_table(f"{name}.w", size=3, **config)
    push = {"table": table.name, "op": "push_dense", "round": 0}
    half = push | {"worker": 1, "start": 2, "grads": np.float32([100])}
    send_part(peer_http[2], peers, 2, half).raise_for_status()
    ops = {"ops": [push | {"worker": 0, "grads": [1, 2, 3]}]}
    peer_http[1].post("/v1/batch", json=ops).raise_for_status()
    arrival = peer_http[2].post(f"/v1/tables/{name}/barrier", json={"worker": 0, "round": 0})
    assert arrival.json()["workers"] == [0]
    assert table.pull().tolist() == [1, 2, 3]
    refused(peer_http[1].post("/v1/batch", json=ops), 409, "stale_round")
    refused(send_part(peer_http[2], peers, 2, half | {"round": 1}), 409, "not_member")


def send_part(http, peers, rank, op):
    path = layout.Layout(peers).path(rank, "parts")
    return http.post(path, content=b"".join(wire.encode({"ops": [op]})), headers=BINARY)


def test_a_barrier_counts_its_writes_as_on_one_server(http, peer_http, name):
    for each in (http, peer_http[1]):
        config = {"name": name, "kind": "barrier", "workers": 2, "staleness": 3}
        each.post("/v1/tables", json=config).raise_for_status()
        for round in (0, 1, 1, 2, 2):  # Two are repeats.
            arrival = {"worker": 0, "round": round}
            each.post(f"/v1/tables/{name}/barrier", json=arrival).raise_for_status()
        each.post(f"/v1/tables/{name}/leave", json={"worker": 1})  # which closes three rounds
        stats = each.get(f"/v1/tables/{name}").json()["stats"]
        assert (stats["round"], stats["version"]) == (3, 4)


def test_a_part_for_another_server_is_refused_and_not_stored(
    peer_http, peers, cluster_client, name
):
    rows = cluster_client.sparse_table(name, dim=1, optimizer=SUM)
    tower = cluster_client.dense_table(f"{name}.w", size=3, optimizer=SUM)
    cluster_client.barrier(f"{name}.b", workers=1)
    ids, ones = np.arange(30, dtype=np.uint64), np.ones((30, 1), np.float32)
    push = {"table": name, "op": "push_sparse", "ids": ids, "grads": ones}
    problem = refused(send_part(peer_http[1], peers, 2, push), 409, "wrong_server", "rank 1")
    assert (problem["rank"], problem["peers"]) == (1, peers)
    refused(send_part(peer_http[1], peers, 1, push), 409, "wrong_server", "id ", "rank 1 of 3")
    dense = {"table": tower.name, "op": "push_dense", "start": 0, "grads": ones[0]}
    refused(send_part(peer_http[1], peers, 1, dense), 409, "wrong_server", "element 0")
    join = {"table": f"{name}.b", "op": "join", "worker": 0}
    refused(send_part(peer_http[1], peers, 1, join), 409, "wrong_server")
    assert (rows.stats()["version"], tower.stats()["version"]) == (0, 0)


def test_servers_that_disagree_on_the_peers_say_so(peers, name):
    odd = Server(rank=2)
    odd.flags["peers"] = ",".join([*peers[:2], odd.url])
    with odd, ps.Client(odd.url) as client, pytest.raises(ps.Conflict) as raised:
        client.sparse_table(name, dim=1, optimizer=SUM)
    assert raised.value.code == "wrong_server"
    assert ", ".join(peers) in raised.value.detail
    assert ", ".join([*peers[:2], odd.url]) in raised.value.detail


def test_a_port_that_waits_for_its_server_is_given_to_no_one_else():
    assert len({free_port() for _ in range(400)}) == 400  # Left to chance, about ten would repeat.


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["--rank=0"], "together"),
        (["--peers=http://127.0.0.1:1,http://127.0.0.1:2", "--rank=2"], "0 to 1"),
        (["--peers=http://127.0.0.1:1,http://127.0.0.1:1/", "--rank=0"], "twice"),
        (["--peers=127.0.0.1:1", "--rank=0"], "http://"),
    ],
)
def test_bad_flags(flags, mention):
    done = run("serve", *flags)
    assert done.returncode == 1
    assert mention in done.stderr
