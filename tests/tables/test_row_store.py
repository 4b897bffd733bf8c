import numpy as np
import pytest

from paramserver.app.tables.rows.records import Column
from paramserver.app.tables.rows.store import RowStore


@pytest.mark.parametrize("seed", range(3))
def test_rows_come_and_go_while_the_next_index_is_being_built(seed):
    random, store, known = np.random.default_rng(seed), RowStore({"x": Column(np.int64)}), {}
    during_growth = 0
    for _ in range(1500):
        most = 400 if random.random() < 0.01 else 4 + len(known) // 300
        new = random.integers(0, 2**64, random.integers(most), np.uint64)
        known |= zip(new.tolist(), store.add(new, stamp=1).tolist(), strict=True)
        ids = np.fromiter(known, np.uint64)
        gone = random.choice(ids, min(len(ids), random.integers(3)), replace=False)
        store.remove(np.array([known.pop(id_) for id_ in gone.tolist()], np.int64))
        assert store.find(ids)[0].tolist() == [known.get(id_, -1) for id_ in ids.tolist()]
        during_growth += store._next is not None
    assert during_growth > 30
