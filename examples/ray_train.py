"""Ray Train workers fit a factorization model in sync, on two servers that Ray places.

pip install ".[ray]" "ray[train]" && python examples/ray_train.py
"""

from typing import Any

import numpy as np
import ray.train
from numpy.typing import NDArray
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

import paramserver.ray

WORKERS, STEPS, DIM, PEOPLE = 2, 100, 4, 50
TABLE: dict[str, Any] = {
    "dim": DIM,
    "optimizer": {"type": "adagrad", "lr": 0.3},
    "initializer": {"type": "normal", "std": 0.1},
}


def ratings(seed: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Made-up ratings: the product of a user's and an item's hidden tastes."""
    tastes = np.random.default_rng(0).normal(size=(2, PEOPLE, 2))
    users, items = np.random.default_rng(seed).integers(0, PEOPLE, (2, 256))
    return users, items, (tastes[0, users] * tastes[1, items]).sum(axis=1)


def train(config: dict[str, Any]) -> None:
    rank = ray.train.get_context().get_world_rank()
    with (
        config["cluster"].client(worker=rank) as client,
        client.communicator("sync", workers=WORKERS) as server,
    ):
        user_table = server.sparse_table("users", **TABLE)
        item_table = server.sparse_table("items", **TABLE)
        for step in range(STEPS):
            users, items, values = ratings(seed=1 + step * WORKERS + rank)
            user_rows, item_rows = user_table.pull(users), item_table.pull(items)
            errors = ((user_rows * item_rows).sum(axis=1) - values)[:, None]
            user_table.push(users, errors * item_rows)
            item_table.push(items, errors * user_rows)
            server.step()


def main() -> None:
    with paramserver.ray.start(servers=2) as cluster, cluster.client() as client:
        DataParallelTrainer(
            train,
            train_loop_config={"cluster": cluster},
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        ).fit()
        users, items, values = ratings(seed=0)
        products = client.table("users").pull(users) * client.table("items").pull(items)
        error = np.sqrt(np.mean((products.sum(axis=1) - values) ** 2))
        print(f"test RMSE {error:.3f} (baseline {values.std():.3f})")


if __name__ == "__main__":
    main()
