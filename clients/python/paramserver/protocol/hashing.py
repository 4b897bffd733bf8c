"""The ids of text keys. Stored rows depend on this, so it must never change."""

from collections.abc import Iterable, Iterator

import xxhash


def hash_keys(keys: Iterable[bytes], namespace: str) -> Iterator[int]:
    seed = xxhash.xxh64_intdigest(namespace.encode()) if namespace else 0
    return (xxhash.xxh64_intdigest(key, seed) for key in keys)
