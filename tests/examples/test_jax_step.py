import numpy as np

import paramserver as ps

from ..helpers import in_processes
from .running import needs_installed


def numpy_twin(example, ids, first_rows):
    """The same training in float64, with the gradient and Adagrad written out."""
    weights, squares = first_rows.astype(float), np.zeros(first_rows.shape)
    for pairs, ratings in example.batches():
        users, items = np.searchsorted(ids, pairs).T
        errors = (weights[users] * weights[items]).sum(axis=1) - ratings
        slopes, grads = 2 * errors[:, None] / len(errors), np.zeros(weights.shape)
        np.add.at(grads, users, slopes * weights[items])
        np.add.at(grads, items, slopes * weights[users])
        squares += grads**2
        weights -= example.LR * grads / (np.sqrt(squares) + 1e-10)
    return weights


def compare(url):
    import jax.numpy as jnp

    from examples import jax_step

    ids = np.sort(np.concatenate([jax_step.USERS, jax_step.ITEMS]))
    np.testing.assert_array_equal(np.unique(jnp.asarray(ids)), [0, 1])  # JAX would merge them.
    with ps.Client(url) as client:
        for dtype, tolerance in [(jnp.float32, 1e-4), (jnp.bfloat16, 0.05)]:
            table = jax_step.open_table(client)
            expected = numpy_twin(jax_step, ids, table.pull(ids))
            losses = jax_step.train(table, dtype)
            np.testing.assert_array_equal(np.sort(table.scan().ids), ids)
            np.testing.assert_allclose(table.pull(ids), expected, atol=tolerance)
            np.testing.assert_array_less(losses[-1], losses[0] / 100)
            table.drop()


def test_it_trains_as_numpy_does(url):
    needs_installed("jax")
    in_processes(compare, [(url,)])
