import numpy as np
import pytest

from paramserver.app.tables.rows import records
from paramserver.app.tables.rows.lookup import find_rows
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


# Of 64 and 8 bytes, which have code of their own, and of odd sizes that leave padding.
COLUMNS = {
    "weights": Column(np.float32, 16),
    "steps": Column(np.uint32),
    "seen": Column(np.float64),
    "state": Column(np.float32, 4),
}


class CheckedStore:
    """A store, and a dict that gets the same writes. Values are random bits."""

    def __init__(self, seed, columns):
        self.random, self.columns = np.random.default_rng(seed), columns
        self.store, self.stamp, self.most = RowStore(columns), 0, 0
        self.model, self.rows, self.removed = {}, {}, []

    def some(self, count, replace=False):
        ids = np.fromiter(self.model, np.uint64)
        return self.random.choice(ids, min(count, len(ids)), replace=replace).tolist()

    def rows_of(self, ids):
        return np.array([self.rows[id_] for id_ in ids], np.int64)

    def write(self, ids, names):
        self.stamp += 1
        values = {"stamp": np.full((len(ids), 1), self.stamp)}
        for name in names:
            column = self.columns[name]
            bits = np.frombuffer(self.random.bytes(len(ids) * column.size), column.dtype)
            values[name] = bits.reshape(len(ids), column.width)
        self.store.set(self.rows_of(ids), **values)
        for n, id_ in enumerate(ids):
            self.model[id_] |= {name: array[n].tobytes() for name, array in values.items()}

    def add(self, count):
        returning = [self.removed.pop() for _ in range(min(count // 3, len(self.removed)))]
        ids = returning + self.random.integers(0, 2**64, count - len(returning), np.uint64).tolist()
        rows = self.store.add(np.array(ids, np.uint64), self.stamp + 1)
        assert self.store.stamps(rows).tolist() == [self.stamp + 1] * count
        self.rows |= zip(ids, rows.tolist(), strict=True)
        self.model |= {id_: {"id": np.uint64(id_).tobytes()} for id_ in ids}
        self.write(ids, self.columns)
        self.most = max(self.most, len(self.model))

    def overwrite(self, count):
        """Some columns in any order, of ids that may repeat."""
        names = self.random.permutation(list(self.columns)).tolist()
        self.write(self.some(count, replace=True), names[: self.random.integers(1, len(names) + 1)])

    def remove(self, count):
        ids = self.some(count)
        self.store.remove(self.rows_of(ids))
        for id_ in ids:
            del self.model[id_], self.rows[id_]
        self.removed += ids

    def check(self):
        store, names = self.store, ["id", "stamp", *self.columns]
        assert (len(store), store.extent) == (len(self.model), self.most)
        ids = self.random.permutation(np.array([*self.model, *self.removed], np.uint64))
        rows, found, missing = store.find(ids, *names)
        assert rows.tolist() == [self.rows.get(id_, -1) for id_ in ids.tolist()]
        assert missing.tolist() == np.flatnonzero(rows < 0).tolist()
        live, read = rows >= 0, store.read(rows[rows >= 0], *names)
        for name in names:
            expected = b"".join(self.model[id_][name] for id_ in ids[live].tolist())
            assert found[name][live].tobytes() == expected, name
            assert read[name].tobytes() == expected, name
            out = np.zeros_like(found[name])
            words, places = out.reshape(-1).view(np.uint32), np.arange(len(ids))[::-1].copy()
            find_rows([store.header], np.array([len(ids)]), ids, store.spans(name), words, places)
            assert out[::-1][live].tobytes() == expected, name
        for after in (0, self.stamp // 2):
            swept = [row for rows in store.sweep(after=after, chunk=50) for row in rows.tolist()]
            assert swept == sorted(rows[live][read["stamp"][:, 0] > after].tolist())


@pytest.mark.parametrize("seed", range(3))
def test_every_column_matches_a_dict_through_reuse_and_growth(seed, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 1 << 14)  # 128 rows
    checked = CheckedStore(seed, COLUMNS)
    for step in range(150):
        most = 300 if step % 50 == 49 else 2 + step // 4
        for change, share in [(checked.add, 1), (checked.overwrite, 1), (checked.remove, 0.7)]:
            change(int(checked.random.integers(most) * share))
        checked.check()
    assert checked.store.extent > 3 * 128
    checked.remove(len(checked.model))
    checked.check()
    checked.add(checked.most + 200)
    checked.check()


def test_wide_rows_cross_a_block_of_the_real_size():
    checked = CheckedStore(0, {"steps": Column(np.uint32), "weights": Column(np.float32, 1 << 14)})
    for count in (1, 2, 200, 100):
        checked.add(count)
        checked.overwrite(10)
        checked.remove(count // 10)
        checked.check()
    assert len(checked.store._blocks) == 2
