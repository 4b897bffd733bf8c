"""The demo's data: who rated what, and its split into training and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ratings:
    users: NDArray[np.uint64]
    items: NDArray[np.uint64]
    values: NDArray[np.float64]
    times: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> "Ratings":
        return Ratings(self.users[which], self.items[which], self.values[which])

    def split(self) -> tuple["Ratings", "Ratings"]:
        """Four fifths to train on, and the latest fifth, or without times a seeded random one."""
        order = np.random.default_rng(0).permutation(len(self))
        if self.times is not None:
            # Ties stay shuffled, or a file with one time throughout would split by position.
            order = order[np.argsort(self.times[order], kind="stable")]
        cut = len(self) - len(self) // 5
        return self[order[:cut]], self[order[cut:]]


def generate(users: int = 1000, items: int = 800, count: int = 100_000, rank: int = 4) -> Ratings:
    """Distinct pairs, rated by the product of hidden factors plus noise. Biases explain nothing."""
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(users, rank)), random.normal(size=(items, rank))
    user, item = np.divmod(random.choice(users * items, count, replace=False), items)
    liking = (tastes[user] * traits[item]).sum(axis=1) / np.sqrt(rank)
    values = 3 + liking + random.normal(scale=0.2, size=count)
    return Ratings(user.astype(np.uint64), item.astype(np.uint64), values)
