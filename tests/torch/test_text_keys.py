"""Modules take text, and its keys reach the server with the gradients."""

import math
import tracemalloc

import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, ZEROS, needs_module

torch = needs_module("torch")
from paramserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer  # noqa: E402

MODES = ["async", "half-async", "sync", "geo"]
KEPT = {"dim": 1, "optimizer": SGD, "initializer": ZEROS, "keep_keys": True, "namespace": "shop"}
WEIGHTS = {"a": 1, "é": 2, "": 4, "a\0": 8}


def id_of(*keys):
    return torch.from_numpy(ps.hash_ids(keys, "shop").view(np.int64))


def rows_of(table):
    """How often each row was trained, by its key or else by its id."""
    rows, cursor = {}, None
    while True:
        page = table.scan(cursor)
        for id_, key, (value,) in zip(page.ids.tolist(), page.keys, page.values, strict=True):
            rows[id_ if key is None else key] = -value
        if (cursor := page.cursor) is None:
            return rows


@pytest.fixture
def table(client, name):
    table = client.sparse_table(name, **KEPT)
    table.assign(id_of(*WEIGHTS), [[value] for value in WEIGHTS.values()])
    return table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("é", 2),
        (["a", "", "a\0", "a"], [1, 4, 8, 1]),
        (("a", "é"), [1, 2]),
        ([["a", "é"], ["", "new"]], [[1, 2], [4, 0]]),
        ((["a", "é"],), [[1, 2]]),
        (np.array([["a"], ["é"]]), [[1], [2]]),
        (np.array(["a", "é"], object), [1, 2]),
        (np.array(["a", "é"], "T"), [1, 2]),
        (np.array("a"), 1),
        ([], []),
    ],
    ids=ascii,
)
def test_text_in_any_shape(table, text, expected):
    assert Embedding(table)(text)[..., 0].tolist() == expected
    assert EmbeddingCollection({"x": table})({"x": text})["x"][..., 0].tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ([["a", "é", ""], torch.tensor([0, 2])], {}, [3, 4]),
        ([np.array(["a", "é", ""]), [0, 2, 3]], {"include_last_offset": True}, [3, 4]),
        ([["a", "é"], torch.tensor([0]), torch.tensor([3.0, 5])], {}, [13]),
        ([[["a", "é"]], None, torch.tensor([[3.0, 5]])], {}, [13]),
        ([[["a", "é"], ["", ""]]], {"mode": "max"}, [2, 4]),
        ([[[], ["a", "é"], [""]]], {"mode": "mean"}, [0, 1.5, 4]),
        ([[["a", "é"], []]], {"include_last_offset": True}, [3, 0]),
        ([[[], []]], {}, [0, 0]),
    ],
)
def test_bags_of_text(table, arguments, options, expected):
    bag = EmbeddingBag(table, **{"mode": "sum"} | options)
    assert bag(*arguments)[:, 0].tolist() == expected
    given = tuple(arguments) if arguments[1:] else arguments[0]
    (output := EmbeddingCollection({"x": bag})({"x": given})["x"]).sum().backward()
    assert output[:, 0].tolist() == expected
    bag.step()
    named = {key for key in table.scan().keys if key is not None}
    assert named == {
        str(key) for row in arguments[0] for key in ([row] if isinstance(row, str) else row)
    }


@pytest.mark.parametrize("servers", ["client", "cluster_client"])
@pytest.mark.parametrize("mode", MODES)
def test_keys_arrive_from_groups_shared_tables_and_several_passes(request, name, mode, servers):
    with (
        ps.Client(request.getfixturevalue(servers).url, worker=0) as client,
        client.communicator(mode, barrier={"name": f"{name}.round"}) as server,
    ):
        a, b, c = (server.sparse_table(f"{name}.{each}", **KEPT) for each in "abc")
        bag = EmbeddingBag(b, mode="sum")
        model = EmbeddingCollection({"by id": a, "text": a, "bag": bag, "numbers": c})
        optimizer = Optimizer(model, server)
        first = {"by id": id_of("both", "later"), "bag": [["x", "y"], ["x"]], "text": ["both"]}
        first["numbers"] = torch.tensor([5])
        for step in range(13):
            for inputs in (
                first,
                {"text": ["later", f"step {step}"]},
                {"by id": torch.tensor([9])},
            ):
                sum(output.sum() for output in model(inputs).values()).backward()
            model.prefetch(first)
            optimizer.step()
    steps = {f"step {step}": 1 for step in range(13)}
    tables = [request.getfixturevalue(servers).table(f"{name}.{each}") for each in "abc"]
    assert [*map(rows_of, tables)] == [
        {"both": 26, "later": 26, 9: 13, **steps},
        {"x": 26, "y": 13},
        {5: 13},
    ]


def test_a_dropped_gradient_takes_its_keys_along(client, name):
    table = client.sparse_table(name, **KEPT)
    model = torch.nn.Sequential(embedding := Embedding(table))
    model(["zeroed"]).sum().backward()
    model.zero_grad()
    (math.inf * model(["skipped"]).sum()).backward()
    assert not embedding.step(scale=1)
    (math.nan * model(["refused"]).sum()).backward()
    with pytest.raises(ps.InvalidInput, match="the gradient of key 'refused'"):
        embedding.step()
    assert not Embedding(table, freeze=True)(["frozen"]).requires_grad
    model(["unused"])
    model(["trained"]).sum().backward()
    EmbeddingCollection({"first": table, "second": embedding}).step()
    assert rows_of(table) == {"trained": 1}


def test_prefetched_text_is_not_pulled_again(table):
    embedding, bag = Embedding(table), EmbeddingBag(table, mode="sum")
    for module, text in [(embedding, ["a", "é"]), (bag, [["a"], ["é", "new"]])]:
        module.prefetch(text)
        module.step()
    table.clear()
    assert embedding(["a", "é"]).tolist() == bag([["a"], ["é", "new"]]).tolist() == [[1], [2]]


def test_keys_go_with_counts_and_clicks(client, name):
    table = client.sparse_table(name, **KEPT, accessor={"type": "ctr"})
    bag = EmbeddingBag(table)
    bag([["a", "b"], ["a"]], clicks=torch.tensor([0, 1])).sum().backward()
    bag.step()
    found = table.inspect(keys=["a", "b"])
    assert dict(zip(found["keys"], found["clicks"].tolist(), strict=True)) == {"a": 1, "b": 0}


def test_the_trainer_keeps_no_key_after_its_step(client, name):
    def train(steps):
        for step in steps:
            embedding([f"{step} {n}".ljust(1000) for n in range(100)]).sum().backward()
            embedding.step()
        server.flush()
        return tracemalloc.get_traced_memory()[0]

    with client.communicator("geo") as server:
        embedding = Embedding(server.sparse_table(name, **KEPT))
        train(range(10))
        tracemalloc.start()
        try:
            held = train(range(10, 60))
        finally:
            tracemalloc.stop()
    assert embedding.table.stats()["rows"] == 6000
    assert held < 1_500_000  # The keys had 5 MB.


def test_to_torch_takes_keys(table):
    assert Embedding(table).to_torch(["é", "new", "a"]).weight.tolist() == [[2], [0], [1]]


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        (["a", None], "key 1 is None"),
        ([math.nan, "a"], "key 0 is nan"),
        (["a" * 1025], "limit is 1,024"),
        ([b"a"], "send a string"),
        ([["a"], ["a", "b"]], "EmbeddingBag"),
    ],
)
def test_bad_text_is_refused_before_it_has_a_gradient(table, text, mention):
    with pytest.raises(ps.InvalidInput, match=mention):
        Embedding(table)(text)
    with pytest.raises(ps.InvalidInput, match=mention):
        EmbeddingCollection({"x": table})({"x": text})


def test_text_through_hooks_compilation_and_padding(client, name):
    table = client.sparse_table(name, **KEPT, padding_id=int(ps.hash_ids("", "shop")))
    (bag := EmbeddingBag(table)).register_forward_hook(lambda module, inputs, output: 2 * output)
    model = EmbeddingCollection({"bag": bag})
    torch.compile(model, backend="eager")({"bag": [["a", ""], ["b", "c"]]})["bag"].sum().backward()
    model.step()
    assert rows_of(table) == {"a": 2, "b": 1, "c": 1}
