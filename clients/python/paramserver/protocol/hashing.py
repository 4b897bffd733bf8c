"""The ids of text keys. Stored rows depend on this, so it must never change."""

from collections.abc import Iterable, Iterator
from itertools import repeat

import xxhash


def hash_keys(keys: Iterable[bytes], namespace: str) -> Iterator[int]:
    return map(xxhash.xxh64_intdigest, keys, repeat(seed_of(namespace)))


def seed_of(namespace: str) -> int:
    return xxhash.xxh64_intdigest(namespace.encode()) if namespace else 0
