"""Matrix factorization with biases. A row is one user's or item's bias, then its factors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import paramserver as ps

from .ratings import Ratings

Floats = NDArray[np.float32]

FACTORS = 8
BATCH_SIZE = 1024
# The L2 penalty on a row over one epoch, however often it occurs: rare ids stay near zero.
_BIAS_PENALTY, _FACTOR_PENALTY = 2.0, 10.0


class Examples(NamedTuple):
    """Standardized ratings, with how often each one's user and item occur in training."""

    users: NDArray[np.uint64]
    items: NDArray[np.uint64]
    targets: Floats
    user_counts: Floats
    item_counts: Floats

    def take(self, which: Any) -> "Examples":
        return Examples(*(column[which] for column in self))

    def batches(self, count: int, seed: int) -> Iterator["Examples"]:
        """This many batches, shuffled anew for each epoch."""
        random, size = np.random.default_rng(seed), len(self.targets)
        while count > 0:
            order = random.permutation(size)
            for start in range(0, size, BATCH_SIZE)[:count]:
                yield self.take(order[start : start + BATCH_SIZE])
                count -= 1


class Recommender:
    def __init__(self, train: Ratings) -> None:
        self.mean = float(train.values.mean())
        self._scale = float(train.values.std()) or 1.0
        targets = ((train.values - self.mean) / self._scale).astype(np.float32)
        self.examples = Examples(
            train.users, train.items, targets, _occurrences(train.users), _occurrences(train.items)
        )

    def predict(self, client: ps.Client, test: Ratings) -> NDArray[np.float64]:
        # Without `training`, users and items that were never seen count as zeros.
        users = client.table("users").pull(test.users, training=False)
        items = client.table("items").pull(test.items, training=False)
        return self.mean + self._scale * _score(users, items).astype(np.float64)


TABLE_CONFIG: dict[str, Any] = {
    "dim": 1 + FACTORS,
    "initializer": {"type": "normal", "std": 0.05},
    "optimizer": {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 1.0},
}


def gradients(batch: Examples, users: Floats, items: Floats) -> tuple[Floats, Floats]:
    """Of the squared error and the penalty, for the rows of each example."""
    errors = (_score(users, items) - batch.targets)[:, None]
    penalty = np.array([_BIAS_PENALTY] + [_FACTOR_PENALTY] * (users.shape[1] - 1), np.float32)

    def gradient(own: Floats, other: Floats, counts: Floats) -> Floats:
        slopes = np.concatenate([np.ones_like(errors), other[:, 1:]], axis=1)
        grads: Floats = errors * slopes + penalty * own / counts[:, None]
        return grads

    return gradient(users, items, batch.user_counts), gradient(items, users, batch.item_counts)


def _score(users: Floats, items: Floats) -> Floats:
    scores: Floats = users[:, 0] + items[:, 0] + (users[:, 1:] * items[:, 1:]).sum(axis=1)
    return scores


def _occurrences(ids: NDArray[np.uint64]) -> Floats:
    _, which, counts = np.unique(ids, return_inverse=True, return_counts=True)
    return counts[which].astype(np.float32)
