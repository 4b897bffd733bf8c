"""A collection's tables are looked up as one group, with plain PyTorch's result."""

from itertools import pairwise

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import needs_module

torch = needs_module("torch")
from paramserver.torch import Embedding, EmbeddingBag, EmbeddingCollection  # noqa: E402
from paramserver.torch._ids import _MIXER, Distinct  # noqa: E402

ROWS, BATCH = 30, 8
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
# Decay moves every row that is pushed, so a push for an unused table would show.
RULE = {"type": "sgd", "lr": 0.1, "weight_decay": 0.5}
# By feature: its table, its dim, its padding, and a bag's options.
FEATURES = {
    "plain": ("a", 4, None, None),
    "shared": ("a", 4, None, {"mode": "sum"}),
    "padded": ("b", 4, 0, None),
    "mean": ("c", 4, 2, {"mode": "mean"}),
    "ragged": ("d", 4, None, {"mode": "mean", "include_last_offset": True}),
    "max": ("e", 4, None, {"mode": "max"}),
    "wide": ("f", 6, None, None),
    "wide too": ("g", 6, None, None),
    "unused": ("h", 4, None, None),
}


class Counting(httpx.HTTPTransport):
    def handle_request(self, request):
        self.bodies = [*getattr(self, "bodies", []), request.read()]
        return super().handle_request(request)


def inputs_of(random, device):
    def ids(*shape):
        return torch.tensor(random.integers(ROWS, size=shape), device=device)

    offsets = np.r_[0, np.sort(random.integers(21, size=BATCH - 1)), 20]
    ragged = ids(20), torch.tensor(offsets, device=device)
    bags = {name: (ids(BATCH, 3),) for name in ("shared", "mean", "max")}
    single = {name: (ids(BATCH),) for name in ("plain", "wide", "wide too", "unused")}
    return bags | single | {"ragged": ragged, "padded": (ids(BATCH, 2).int(),)}


def loss_of(outputs):
    outputs["plain"].mul_(2)  # in place, as nn.Embedding allows
    return sum(each.sin().sum() for name, each in outputs.items() if name != "unused")


def plain_output(name, weights, arguments):
    table, _, padding, bag = FEATURES[name]
    function = torch.nn.functional.embedding if bag is None else torch.nn.functional.embedding_bag
    ids, *offsets = arguments
    return function(ids, weights[table], *offsets, padding_idx=padding, **bag or {})


@pytest.mark.parametrize("mode", ["half-async", "sync"])
@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize("device", DEVICES)
def test_a_collection_of_many_tables_trains_as_plain_modules_do(
    url, peers, name, mode, servers, device
):
    random, transport = np.random.default_rng(0), Counting()
    with (
        ps.Client(url if servers == 1 else peers[1], worker=0, transport=transport) as client,
        client.communicator(mode, barrier={"name": name}) as server,
    ):
        tables, modules = {}, {}
        for feature, (table, dim, padding, bag) in FEATURES.items():
            config = {"dim": dim, "optimizer": RULE, "padding_id": padding}
            own = tables.setdefault(table, server.sparse_table(f"{name}.{table}", **config))
            modules[feature] = Embedding(own) if bag is None else EmbeddingBag(own, **bag)
        collection = EmbeddingCollection(modules).to(device)

        def served():
            rows = {n: table.table.pull(np.arange(ROWS)) for n, table in tables.items()}
            return {n: torch.tensor(own, device=device) for n, own in rows.items()}

        weights, batches = served(), [inputs_of(random, device) for _ in range(5)]
        for inputs, upcoming in pairwise(batches):
            weights = {n: each.detach().requires_grad_() for n, each in weights.items()}
            expected = {n: plain_output(n, weights, arguments) for n, arguments in inputs.items()}
            transport.bodies = []
            outputs = collection(inputs)
            torch.testing.assert_close(outputs, expected)
            loss_of(outputs).backward()
            loss_of(expected).backward()
            collection.prefetch(upcoming)
            collection.step()
            for table in weights.keys() - {"h"}:
                used = [inputs[n][0].reshape(-1) for n in FEATURES if FEATURES[n][0] == table]
                rows, own = torch.cat(used).unique().long(), weights[table]
                own.data[rows] -= 0.1 * (own.grad[rows] + 0.5 * own.data[rows])
        # A pull and a push for each dim, and the pull of the table whose bags torch pools.
        assert sum(body.count(b"_sparse") for body in transport.bodies) == 5 * servers
        torch.testing.assert_close(served(), weights)


def test_distinct_ids_are_told_apart_by_table_and_when_their_hashes_agree():
    # Multiplying by the mixer turns these into 0, 1, 2, …, whose high bits are all the same.
    alike = np.arange(5, dtype=np.uint64) * np.uint64(pow(int(_MIXER), -1, 2**64))
    random = np.random.default_rng(0)
    few, many = (random.integers(2**64, size=size, dtype=np.uint64) for size in (5, 100_000))
    for pool, given in (
        (alike, [7, 0, 20, 1]),
        (few, [7, 0, 20, 1]),
        (many, [3, 150_000]),
        (few, [0]),
    ):
        ids = random.choice(pool, sum(given))
        distinct = Distinct.of(ids, given)
        own = np.split(ids, np.cumsum(given)[:-1])
        found = np.split(distinct.ids, np.cumsum(distinct.lengths)[:-1])
        assert [sorted(each) for each in found] == [sorted(set(each)) for each in own]
        assert distinct.ids[distinct.places].tolist() == ids.tolist()
        assert distinct.counts.tolist() == np.bincount(distinct.places).tolist()
        assert distinct.order().tolist() == np.argsort(distinct.places, kind="stable").tolist()


def test_a_step_over_the_servers_limits_changes_nothing_or_says_what_it_did():
    with ps.local(max_body_size="64KiB", max_batch_ops=2) as client:
        tables = [client.sparse_table(name, dim=2, optimizer=RULE) for name in "abc"]
        collection = EmbeddingCollection({table.name: table for table in tables})

        def backward(count):
            outputs = collection({"a": torch.tensor([0]), "b": torch.arange(count)})
            outputs |= collection({"c": torch.tensor([0])})
            sum(each.sum() for each in outputs.values()).backward()

        backward(5000)
        with pytest.raises(ps.TooLarge, match=r"table 'b'.*no table changed"):
            collection.step()
        assert [table.stats()["rows"] for table in tables] == [0, 0, 0]
        backward(1)
        tables[2].drop()
        with pytest.raises(ps.NotFound, match="the others were sent"):
            collection.step()
