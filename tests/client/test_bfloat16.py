"""The client takes bfloat16 from torch, and from ml_dtypes, whose type JAX uses."""

import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, ZEROS, needs_module

# A bfloat16 is the upper half of a float32. These are all with a magnitude up to 2**32.
EVERY = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
EVERY = EVERY[np.abs(EVERY) <= 2**32].reshape(-1, 2)


@pytest.fixture(params=["ml_dtypes", "torch"])
def narrow(request):
    """Makes a bfloat16 array from its bits, so that no library's rounding is involved."""
    library = needs_module(request.param)

    def narrow(values):
        bits = (np.float32(values).view(np.uint32) >> 16).astype(np.uint16).view(np.int16)
        if request.param == "torch":
            return library.from_numpy(bits).view(library.bfloat16)
        return bits.view(library.bfloat16)

    return narrow


def test_values_arrive_exactly(client, name, narrow):
    table, ids = client.sparse_table(name, dim=2, optimizer=SGD), np.arange(len(EVERY))
    table.assign(ids, narrow(EVERY))
    assert table.pull(ids).tobytes() == EVERY.tobytes()
    variables = client.tensor_table(f"{name}.variables")
    variables.send("every", narrow(EVERY).T)
    np.testing.assert_array_equal(variables.recv("every").values, EVERY.T, strict=True)


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_gradients_add_up_in_float32(client, name, narrow, mode):
    grads = [[256, 3], [1, 2**-9]]  # Neither sum fits in a bfloat16.
    with client.communicator(mode) as server:
        sparse = server.sparse_table(name, dim=2, optimizer=SGD, initializer=ZEROS)
        dense = server.dense_table(f"{name}.dense", size=2, optimizer=SGD)
        sparse.push([7, 7], narrow(grads))
        for each in grads:
            dense.push(narrow(each))
        server.step()
    assert client.table(name).pull([7]).tolist() == [[-257, -3 - 2**-9]]
    assert client.table(f"{name}.dense").pull().tolist() == [-257, -3 - 2**-9]


def test_ids_and_offsets_are_refused(client, name, narrow):
    table = client.sparse_table(name, dim=2, optimizer=SGD)
    with pytest.raises(ps.InvalidInput, match=r"ids must be integers.*floats lose digits"):
        table.pull(narrow([1, 2]))
    with pytest.raises(ps.InvalidInput, match="offsets must be a flat list of integers"):
        table.pull([1, 2], offsets=narrow([0, 2]))
    assert len(table.scan().ids) == 0
