"""A hash of each table's logged state, by which two copies of a rank are compared.

Copies that hold the same state keep their rows in different orders, and a cut gives them in parts
that depend on the writes beside it. So each row is hashed alone, and the hashes are added up.
"""

import json
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from paramserver.protocol import wire
from paramserver.protocol.text_keys import Keys

from ..tables.arrays import U64
from ..tables.rows.xxh64 import hash_into
from ..tables.views import Abandoned
from .cuts import Cut
from .manifest import SavedTable

# Which decisions the other ranks have heard is not logged, and the other is a count of memory.
_LOCAL_STATE = ("unannounced", "key_bytes")


def digests(cut: Cut) -> dict[str, str]:
    """Of a cut of whole tables, which this closes. Writes may go on meanwhile."""
    try:
        sums = {name: _hash_of_entry(entry) for name, entry in cut.entries.items()}
        for name, part in cut.parts():
            sums[name] += _hash_of_part(part)
            cut.bytes_written += sum(getattr(value, "nbytes", 0) for value in part.values())
        if cut.is_closed:
            raise Abandoned
    finally:
        cut.close()
    return {name: f"{total % 2**64:016x}" for name, total in sorted(sums.items())}


def _hash_of_entry(entry: SavedTable) -> int:
    state = {name: value for name, value in entry.state.items() if name not in _LOCAL_STATE}
    if "shards" in state:  # The `floor` says how far back the journal of deletions reaches.
        state["shards"] = [shard | {"floor": None} for shard in state["shards"]]
    return xxhash.xxh3_64_intdigest(_as_json([entry.created_with, entry.config, state]).encode())


def _hash_of_part(part: wire.Message) -> int:
    if part.get("part") == "deleted":  # that journal, which a loaded table packs differently
        return 0
    arrays = {name: part[name] for name in sorted(part) if isinstance(part[name], np.ndarray)}
    fields = {name: part[name] for name in part.keys() - arrays.keys() - {"keys"}}
    if "ids" in arrays:
        return _sum_of_rows(fields, arrays, part.get("keys"))
    # A variable, or a stretch of a dense table, which every copy cuts at the same places.
    forms = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    whole = xxhash.xxh3_64(_as_json([fields, forms]).encode())
    for array in arrays.values():
        whole.update(_as_bytes(array).data)
    return whole.intdigest()


def _sum_of_rows(fields: wire.Message, arrays: dict[str, NDArray[Any]], keys: Keys | None) -> int:
    count = len(arrays["ids"])
    columns = list(arrays.values())
    keys = Keys.nulls(count) if keys is None else keys
    columns += [_hashes(keys, ""), keys.lengths]
    rows = np.concatenate([_as_bytes(column).reshape(count, -1) for column in columns], axis=1)
    as_keys = Keys(rows.reshape(-1), np.full(count, rows.shape[1], np.int32))
    # With this seed, a row counts differently as another worker's push, or as a pending id.
    return int(_hashes(as_keys, _as_json([fields, list(arrays)])).sum())


def _hashes(keys: Keys, seed: str) -> U64:
    hashes = np.empty(len(keys), np.uint64)
    hash_into(hashes, keys, slice(None), seed)
    return hashes


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
