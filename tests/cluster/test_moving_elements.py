"""Requests whose parts arrive on both sides of a change of a table's layout or padding."""

import threading

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol import wire
from paramserver.protocol.layout import Layout, Share

from ..helpers import BINARY, SUM, ZEROS, Cluster, refused

A, B = {"name": "a", "shape": [4]}, {"name": "b", "shape": [2]}
HOME = {"type": "rowwise_adagrad", "lr": 1}
MOVES = {
    "reordered": {"shapes": [B, A]},
    "grown": {"shapes": [{"name": "c", "shape": [4]}, A, B]},
    "gathered": {"optimizer": HOME},
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def admin(cluster):
    with ps.Client(cluster.urls[0]) as client:
        yield client


@pytest.fixture
def tower(admin, name):
    """Rank 0 has three elements of `a`, and rank 1 the rest."""
    return admin.dense_table(name, shapes=[A, B], optimizer=SUM)


class Interrupting(httpx.HTTPTransport):
    """Makes a change during the next call: `before` its parts, `between` them, or `after` them.

    After them, the last reply is lost, so that the client sends that request again.
    """

    change = None

    def arm(self, when, change):
        self.when, self.change, self.first_is_done = when, change, threading.Event()

    def handle_request(self, request):
        if request.method != "POST" or self.change is None:
            return super().handle_request(request)
        if request.url.path.endswith("/0/parts"):
            if self.when == "before":
                self._change()
            response = super().handle_request(request)
            self.first_is_done.set()
            return response
        if request.url.path.endswith("/1/parts"):
            assert self.first_is_done.wait(30)
        if self.when == "after":
            super().handle_request(request).read()
            self._change()
            raise httpx.ReadError("lost")
        self._change()
        return super().handle_request(request)

    def _change(self):
        if self.change:
            self.change()
        self.change = None


@pytest.fixture
def connect(cluster):
    clients = []

    def connect(**options):
        transport = Interrupting()
        clients.append(ps.Client(cluster.urls[1], transport=transport, **options))
        return clients[-1], transport

    yield connect
    for client in clients:
        client.close()


def post(url, key, **request):
    headers = {"idempotency-key": f"{key}:1"} | (BINARY if "content" in request else {})
    return httpx.post(url, headers=headers, trust_env=False, **request)


def send_part(cluster, rank, table, start, count):
    """A part of a push of ones to `a`, as a server or a released client sends it."""
    op = {"table": table, "op": "push_dense", "name": "a", "start": start}
    body = wire.encode({"ops": [op | {"grads": np.ones(count, np.float32)}]})
    url = cluster.urls[rank] + Layout(cluster.urls).path(rank, "parts")
    return post(url, table, content=b"".join(body))


def send_whole(cluster, rank, table):
    url = f"{cluster.urls[rank]}/v1/tables/{table}/push_dense"
    return post(url, table, json={"name": "a", "grads": [1] * 4})


@pytest.mark.parametrize("move", MOVES)
def test_a_push_that_straddles_a_move_says_so(connect, tower, move):
    client, transport = connect()
    own = client.table(tower.name)
    transport.arm("between", lambda: tower.update(**MOVES[move]))
    with pytest.raises(ps.Error, match="applied in part") as raised:
        own.push([1] * 4, name="a")
    assert (type(raised.value), raised.value.code) == (ps.Error, "partly_applied")
    assert (own.pull("a").tolist(), own.pull("b").tolist()) == ([1, 1, 1, 0], [0, 0])


@pytest.mark.parametrize("move", MOVES)
def test_the_retry_of_a_push_that_one_server_took_is_not_divided_afresh(cluster, tower, move):
    send_part(cluster, 0, tower.name, 0, 3).raise_for_status()
    tower.update(**MOVES[move])
    assert send_part(cluster, 1, tower.name, 3, 1).status_code == 409
    for rank in range(2):
        assert refused(send_whole(cluster, rank, tower.name), 409, "partly_applied")["servers"] == [
            1
        ]
    assert tower.pull("a").tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "forwarded"])
def test_a_push_whose_reply_was_lost_before_a_move_counts_once(connect, tower, move, direct):
    client, transport = connect(direct=direct)
    own = client.table(tower.name)
    transport.arm("after", lambda: tower.update(**MOVES[move]))
    own.push([1] * 4, name="a")
    assert (transport.change, tower.pull("a").tolist()) == (None, [1] * 4)


def test_a_push_to_one_server_is_not_repeated_once_the_table_is_spread(cluster, admin, name):
    tower = admin.dense_table(name, shapes=[A, B], optimizer=HOME)
    send_whole(cluster, 0, name).raise_for_status()
    stepped = tower.pull().tolist()
    tower.update(optimizer=SUM)
    send_whole(cluster, 1, name).raise_for_status()
    assert tower.pull().tolist() == stepped != [0] * 6


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "forwarded"])
def test_a_retried_batch_whose_read_is_stale_does_not_write_again(connect, tower, direct):
    client, transport = connect(direct=direct)
    own = client.table(tower.name)
    transport.arm("after", lambda: tower.update(shapes=[B, A]))
    with pytest.raises(ps.Conflict, match="writes were applied"), client.batch() as batch:  # noqa: PT012
        batch.push(own, [1] * 4, name="a")
        batch.pull(own, "a")
    assert tower.pull("a").tolist() == [1] * 4


def test_a_push_that_was_divided_before_a_move_is_applied_whole_or_refused(connect, tower):
    client, transport = connect()
    named, flat = client.table(tower.name), client.table(tower.name)
    transport.arm("before", lambda: tower.update(shapes=[B, A]))
    named.push([1, 2, 3, 4], name="a")
    with pytest.raises(ps.Conflict, match="shapes"):
        flat.push([9] * 6)
    assert tower.pull().tolist() == [0, 0, 1, 2, 3, 4]


def test_a_held_push_that_straddles_a_move_says_so(connect, admin, name):
    tower = admin.dense_table(name, shapes=[A, B], optimizer=SUM, mode="sync")
    client, transport = connect()
    own = client.table(name)
    transport.arm("between", lambda: tower.update(shapes=[B, A]))
    with pytest.raises(ps.Error, match="applied in part"):
        own.push([1] * 4, name="a")
    tower.pour()
    assert (tower.pull("b").tolist(), tower.pull("a")[3]) == ([0, 0], 0)
    assert set(tower.pull("a")) <= {0, 1}


def test_a_pull_that_straddles_a_move_is_of_one_layout(connect, tower):
    tower.assign(np.arange(6))
    client, transport = connect()
    own = client.table(tower.name)
    transport.arm("between", lambda: tower.update(shapes=[B, A]))
    assert own.pull().tolist() == [4, 5, 0, 1, 2, 3]


@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "cluster"])
def test_a_flat_write_needs_a_layout_after_a_reorder(client, url, admin, cluster, name, is_alone):
    tower = (client if is_alone else admin).dense_table(name, shapes=[A, B], optimizer=SUM)
    url = f"{url if is_alone else cluster.urls[1]}/v1/tables/{name}"
    tower.update(shapes=[A])
    post(f"{url}/push_dense", f"{name}.short", json={"grads": [1] * 4}).raise_for_status()
    tower.update(shapes=[B, A])
    for op, field in [("push_dense", "grads"), ("push_dense_param", "values")]:
        refused(post(f"{url}/{op}", name, json={field: [9] * 6}), 409, "stale_layout")
    layout = httpx.get(url, trust_env=False).json()["layout"]
    post(f"{url}/push_dense", name, json={"grads": [1] * 6, "layout": layout}).raise_for_status()
    assert tower.pull().tolist() == [1, 1, 2, 2, 2, 2]


def ids_of(rank):
    ids = np.arange(1, 99, dtype=np.uint64)
    return ids[Share(rank, 2).owns(ids)].tolist()


def test_a_bag_that_straddles_a_change_of_padding_is_applied_as_before_it(connect, admin, name):
    (first, *_), (second, old, *_) = ids_of(0), ids_of(1)
    rows = admin.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS, padding_id=old)
    client, transport = connect()
    own = client.table(name)
    transport.arm("between", lambda: rows.update(padding_id=None))
    own.push([first, second, old], [[6]], offsets=[0, 3], combiner="mean")
    assert rows.pull([first, second, old]).tolist() == [[3], [3], [0]]


def test_a_bag_that_was_averaged_with_an_old_padding_is_reported(connect, admin, name):
    rows = admin.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
    client, _ = connect()
    own, unaffected = client.table(name), client.table(name)
    rows.update(padding_id=3)
    unaffected.push([4, 5], [[6]], offsets=[0, 2], combiner="mean")
    with pytest.raises(ps.Error, match="padding_id changed from None to 3"):
        own.push([1, 2, 3], [[6]], offsets=[0, 3], combiner="mean")
    own.push([1, 2, 3], [[6]], offsets=[0, 3], combiner="mean")
    assert rows.pull([1, 2, 3, 4]).tolist() == [[2 + 3], [2 + 3], [0], [3]]
