"""A factorization model in JAX. Rows are pulled outside `jit`, and their gradients are pushed.

pip install jax && python examples/jax_step.py

JAX cuts integers to 32 bits without a word, so `jnp.asarray(ids)` would merge rows. Keep ids in
numpy, as here: the step needs only the rows. If ids must enter JAX, first call
`jax.config.update("jax_enable_x64", True)`.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import paramserver as ps

STEPS, BATCH_SIZE, DIM, LR = 150, 64, 4, 0.2
USERS = np.arange(1, 21, dtype=np.int64) << 32  # Cut to 32 bits, all of these would be 0.
ITEMS = USERS + 1

Batch = tuple[NDArray[np.int64], NDArray[np.float32]]


def batches() -> Iterator[Batch]:
    """Pairs of a user and an item, with made-up ratings: the product of their hidden tastes."""
    random = np.random.default_rng(0)
    tastes = random.normal(size=(2, len(USERS), 2)).astype(np.float32)
    for users, items in random.integers(0, len(USERS), (STEPS, 2, BATCH_SIZE)):
        ratings = (tastes[0, users] * tastes[1, items]).sum(axis=1)
        yield np.stack([USERS[users], ITEMS[items]], axis=1), ratings


def squared_error(rows: jax.Array, ratings: jax.Array) -> jax.Array:
    predicted = (rows[:, 0] * rows[:, 1]).sum(axis=1, dtype=jnp.float32)
    return jnp.mean((predicted - ratings) ** 2)


step = jax.jit(jax.value_and_grad(squared_error))


def open_table(client: ps.Client) -> ps.SparseTable[Any]:
    return client.sparse_table(
        "factors",
        dim=DIM,
        optimizer={"type": "adagrad", "lr": LR},
        initializer={"type": "normal", "std": 0.1},
    )


def train(table: ps.SparseTable[Any], dtype: jax.typing.DTypeLike = jnp.bfloat16) -> list[float]:
    """Each step's loss. The step computes in `dtype`, and the server keeps float32."""
    losses = []
    for ids, ratings in batches():
        rows = jnp.asarray(table.pull(ids), dtype)  # a fixed shape, so the step compiles once
        loss, grads = step(rows, ratings)
        table.push(ids, grads)  # The server adds up the gradients of a repeated id.
        losses.append(float(loss))
    return losses


def main() -> None:
    with ps.local() as client:
        losses = train(open_table(client))
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
