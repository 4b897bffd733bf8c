import math

import numpy as np
import pytest
import xxhash
from numpy.testing import assert_array_equal

from ..helpers import SGD

IDS = np.arange(20_000)


def first_values(client, name, initializer):
    return client.sparse_table(name, dim=8, optimizer=SGD, initializer=initializer).pull(IDS)


def phi(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("initializer", "cdf"),
    [
        ({"type": "uniform", "low": -1, "high": 3}, lambda x: (x + 1) / 4),
        ({"type": "normal", "mean": 1, "std": 2}, lambda x: phi((x - 1) / 2)),
        (
            {"type": "truncated_normal", "mean": 1, "std": 2},
            lambda x: (phi((x - 1) / 2) - phi(-2)) / (phi(2) - phi(-2)),
        ),
    ],
)
def test_distribution(client, name, initializer, cdf):
    values = first_values(client, name, initializer | {"seed": 1})
    ordered = np.sort(values.ravel())[::100]
    gaps = [abs(cdf(float(x)) - n / len(ordered)) for n, x in enumerate(ordered)]
    assert max(gaps) < 0.005
    neighbours = np.hstack([values[1:], values[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(16)).max() < 0.04


def test_defaults(client, name):
    assert not client.dense_table(f"{name}.dense", size=9, optimizer=SGD).pull().any()
    values = client.sparse_table(name, dim=8, optimizer=SGD).pull(IDS)
    assert 0.0099 < np.abs(values).max() <= 0.01


def test_values_follow_the_documented_recipe(client, name):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    unit = {"type": "uniform", "low": 0, "high": 1}
    table = client.sparse_table(name, dim=3, optimizer=SGD, initializer=unit)
    stream = mix(mix(xxhash.xxh64_intdigest(name.encode())))
    for id_ in (0, 7, 2**64 - 1):
        expected = [((mix(mix(stream ^ id_) + k) >> 12) + 0.5) / 2**52 for k in range(3)]
        assert_array_equal(table.pull([id_])[0], np.float32(expected))


@pytest.mark.parametrize("kind", ["uniform", "normal", "truncated_normal"])
def test_a_row_starts_from_what_its_id_pulled_as(client, name, kind):
    seeded = {"type": kind, "seed": 5}
    pulled = first_values(client, name, seeded)
    other = client.sparse_table(f"{name}.b", dim=8, optimizer=SGD, initializer=seeded, shards=5)
    other.push(IDS[::-7], np.zeros((len(IDS[::-7]), 8)))
    assert_array_equal(other.pull(IDS), pulled)
    assert not np.array_equal(first_values(client, f"{name}.c", seeded | {"seed": 6}), pulled)
