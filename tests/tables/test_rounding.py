"""The rounding of narrow rows, against torch's conversions and against arithmetic."""

import numpy as np
import pytest

from paramserver.app.tables.rows.codecs import CODECS

NARROW = ["bfloat16", "float16", "int8"]
LARGEST = {"bfloat16": (2 - 2**-7) * 2.0**127, "float16": 65504}


def nearest(dtype, weights):
    return CODECS[dtype](weights.shape[1]).rounded(weights)


def stepped(dtype, weights, seed=0):
    """As the first update of the ids from 0 would store these weights."""
    codec, count = CODECS[dtype](weights.shape[1]), len(weights)
    batch, ids = codec.encoded(weights), np.arange(count, dtype=np.uint64)
    codec.encode_step(weights, batch, ids, np.array([count]), [seed])
    return codec.decode(batch)


def rows_of_every_size(dim):
    random = np.random.default_rng(dim)
    return np.float32(random.uniform(-1, 1, (4000, dim)) * 10 ** random.uniform(-44, 38, (4000, 1)))


@pytest.mark.parametrize("dtype", LARGEST)
def test_halves_round_as_torch_does_but_saturate(torch, dtype):
    # Every value of either type, every tie between two of them, and the float32s beside those.
    starts = np.arange(0, 2**32, 2**12, dtype=np.int64)
    floats = (starts[:, None] + [-1, 0, 1]).astype(np.uint32).view(np.float32)
    floats = floats[np.isfinite(floats).all(axis=1)]
    clamped = torch.from_numpy(floats).clamp(-LARGEST[dtype], LARGEST[dtype])
    expected = clamped.to(getattr(torch, dtype)).float().numpy()
    assert nearest(dtype, floats).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dim", [1, 7, 64])
def test_int8_is_within_half_a_step_of_a_127th_of_the_largest_weight(dim):
    weights = rows_of_every_size(dim)
    largest = np.abs(weights).max(axis=1, keepdims=True).astype(np.float64)
    errors = np.abs(nearest("int8", weights) - weights)
    assert (errors <= np.maximum(largest * (0.5 / 127 + 2**-16), 127 * 2.0**-126)).all()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("dim", [1, 7, 64])
def test_what_is_stored_is_finite_and_rounds_to_itself(dtype, dim):
    weights = rows_of_every_size(dim)
    weights[0], weights[1] = 0, np.finfo(np.float32).max
    for stored in (nearest(dtype, weights), stepped(dtype, weights)):
        assert np.isfinite(stored).all()
        assert nearest(dtype, stored).tobytes() == stored.tobytes()
        assert stepped(dtype, stored).tobytes() == stored.tobytes()


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [
        ("bfloat16", 1, 2**-7),
        ("float16", 1, 2**-10),
        ("float16", 3 * 2**-24, 2**-24),
        ("int8", 5, 1),
    ],
)
def test_the_odds_of_rounding_up_make_the_mean_exact(dtype, low, step):
    shares, signs = np.array([0.01, 0.25, 0.5, 0.5, 0.9]), np.array([1, -1, 1, 1, -1])
    weights = np.tile(np.float32([*signs * (low + step * shares), 127]), (100_000, 1))
    ups, others = ((signs * stepped(dtype, weights, seed)[:, :-1] - low) / step for seed in (0, 1))
    assert set(np.unique(ups)) == {0, 1}
    errors = np.sqrt(shares * (1 - shares) / len(ups))
    assert (np.abs(ups.mean(axis=0) - shares) < 4 * errors).all()
    # Columns, ids and seeds each have their own luck.
    for pair in [(ups[:, 2], ups[:, 3]), (ups[1:, 2], ups[:-1, 2]), (ups[:, 2], others[:, 2])]:
        assert abs(np.corrcoef(*pair)[0, 1]) < 0.015
