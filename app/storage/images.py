"""Tables as files. Checkpoints and recovery snapshots are both such images."""

import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import xxhash

from paramserver import _wire

from ..tables.base import KINDS, Table
from . import Damaged, manifest
from .folder import Folder
from .manifest import File, Manifest, SavedTable

T = TypeVar("T")
Tables = Mapping[str, Table[Any]]

# Files being written or read at once. Each holds one part in memory.
_IN_FLIGHT = 3
_OUR_FILES = re.compile(rf"{manifest.PART_NAME}|{re.escape(manifest.NAME)}(\.partial)?")


class Image(NamedTuple):
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, folder: Folder) -> "Image":
        """Raises FileNotFoundError if there is no manifest."""
        content = folder.read(manifest.NAME)
        return cls(folder, Manifest.from_bytes(content, folder.label(manifest.NAME)))

    def read(self, file: File) -> bytes:
        label = self.folder.label(file.name)
        try:
            content = self.folder.read(file.name)
        except FileNotFoundError:
            raise Damaged(f"{label} is missing") from None
        if len(content) != file.size:
            raise Damaged(f"{label} has {len(content)} bytes, and should have {file.size}")
        if xxhash.xxh3_64_hexdigest(content) != file.xxh3:
            raise Damaged(f"{label} does not match its checksum: it was changed or damaged")
        return content


def write(
    folder: Folder, tables: Tables, previous: Manifest | None, with_open_round: bool, **header: Any
) -> Manifest:
    """Save `tables`, or what changed in them since `previous`. The manifest goes last."""
    names = (f"{number:06}.safetensors" for number in count())
    saved = {}
    try:
        for name, table in tables.items():
            since = _since(table, previous.tables.get(name) if previous else None)
            parts = () if since == table.version else table.parts(since, with_open_round)
            jobs = (partial(_write_part, folder, next(names), part) for part in parts)
            stats = table.stats()
            saved[name] = SavedTable(
                created_with=table.created_with.model_dump(mode="json"),
                config=table.config.model_dump(mode="json"),
                state=table.state(with_open_round),
                rows=stats["rows"],
                bytes=stats["bytes"],
                whole=since is None,
                files=list(_overlapped(jobs)),
            )
        created = datetime.now(UTC).isoformat(timespec="microseconds")
        written = Manifest(id=secrets.token_hex(8), created=created, tables=saved, **header)
        folder.publish(manifest.NAME, written.to_bytes())
    except BaseException:
        with suppress(Exception):
            remove(folder)
        raise
    return written


def verify(chain: Sequence[Image]) -> None:
    """Read every file that loading `chain` would."""
    for name in chain[0].manifest.tables:
        deque(_contents(chain, name), maxlen=0)


def load(chain: Sequence[Image], catalog: Tables) -> dict[str, Table[Any]]:
    """The tables of `chain[0]`, which the rest of `chain` are the bases of. `catalog` is where
    they will look for each other, and is not changed."""
    tables = {}
    for name, saved in chain[0].manifest.tables.items():
        try:
            table = KINDS.choose(saved.created_with).build(saved.state["epoch"], catalog)
            table.config = KINDS.choose(saved.config)
        except ValueError as error:
            label = chain[0].folder.label(manifest.NAME)
            raise Damaged(f"{label}: this server cannot make table {name!r}: {error}") from None
        for content in _contents(chain, name):
            table.load(_wire.decode(content))
        table.restore(saved.state)
        tables[name] = table
    return tables


def remove(folder: Folder) -> None:
    """The manifest goes first. Files that are not an image's are left alone."""
    folder.remove(sorted(filter(_OUR_FILES.fullmatch, folder.names()), reverse=True))


def _since(table: Table[Any], base: SavedTable | None) -> int | None:
    """The version after which changes must be saved, or None if everything must."""
    if base is None:
        return None
    version: int = base.state["version"]
    related = table.descends_from(base.state["epoch"], version)
    return version if related and table.knows_changes_since(version) else None


def _write_part(folder: Folder, name: str, part: _wire.Message) -> File:
    pieces, checksum = _wire.encode(part), xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    folder.write(name, *pieces)
    return File(name=name, size=sum(map(len, pieces)), xxh3=checksum.hexdigest())


def _contents(chain: Sequence[Image], name: str) -> Iterator[bytes]:
    """A table's files, from the latest image that has it whole to the newest."""
    first = next(n for n, image in enumerate(chain) if image.manifest.tables[name].whole)
    return _overlapped(
        partial(image.read, file)
        for image in reversed(chain[: first + 1])
        for file in image.manifest.tables[name].files
    )


def _overlapped(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The jobs' results in order, with a few running while the caller works."""
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) == _IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
