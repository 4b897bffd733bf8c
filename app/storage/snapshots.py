"""Tables as files, for checkpoints and the data directory. `cuts.py` writes them."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from paramserver.protocol import wire
from paramserver.protocol.layout import Share

from ..tables.base import KINDS, TABLE_CLASSES, SavedCounts, Table, TableConfig, TableContext, build
from ..tables.trainable import TrainableConfig
from ..threads import started_pool
from . import Damaged, manifest
from .folder import Folder
from .manifest import Manifest, PartFile

T = TypeVar("T")
Tables = Mapping[str, Table[Any]]

# Files being written or read at once. Each holds one part in memory.
_IN_FLIGHT = 3
_OUR_FILES = re.compile(rf"{manifest.PART_NAME}|{re.escape(manifest.NAME)}(\.partial)?")


class Snapshot(NamedTuple):
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, folder: Folder) -> "Snapshot":
        """Raises FileNotFoundError if there is no manifest."""
        content = folder.read(manifest.NAME)
        return cls(folder, Manifest.from_bytes(content, folder.label(manifest.NAME)))

    def read(self, file: PartFile) -> bytes:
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


class SnapshotSet(NamedTuple):
    """What some number of servers saved together."""

    top: Snapshot
    chain_of: Callable[[int], Sequence[Snapshot]]  # a rank's snapshot, then those that it builds on
    # For a load of some tables, or under other names. Elsewhere, tables go by their saved names.
    names: Mapping[str, str] | None = None
    weights_only: bool = False
    replaced: Mapping[str, TableConfig] = {}  # the configs of the running tables
    on_read: Callable[[int], None] = lambda size: None

    @property
    def chosen(self) -> Mapping[str, str]:
        """The name that each table to be loaded gets, by its saved name."""
        return {n: n for n in self.top.manifest.tables} if self.names is None else self.names

    def loaded_config(self, name: str) -> TableConfig:
        """A table that is renamed must give unknown ids the values that it gave them before."""
        config, names = self.config(name), self.names or {}
        is_renamed = names.get(name, name) != name
        return self.placed((config.with_own_seeds() if is_renamed else config).renamed(names))

    def placed(self, config: TableConfig) -> TableConfig:
        """A table that is there stays in memory, or on disk."""
        return config.stored_like(self.replaced.get(config.name, config))

    def config(self, name: str, field: str = "config") -> TableConfig:
        try:
            return KINDS.choose(getattr(self.top.manifest.tables[name], field))
        except ValueError as error:
            label = self.top.folder.label(manifest.NAME)
            raise Damaged(f"{label}: this server cannot make table {name!r}: {error}") from None

    def sources(self, name: str, share: Share) -> dict[Share, Sequence[Snapshot]]:
        """The chains that hold this share of a table, by who saved them."""
        saved_by = self.top.manifest.share(0)
        ranks = self.config(name).sources(share, saved_by)
        return {saved_by.of(rank): self.chain_of(rank) for rank in ranks}

    def layers(self, name: str, rank: int) -> Sequence[Snapshot]:
        """The snapshots that hold this rank's part of a table, oldest first."""
        return _layers(self.chain_of(rank), name)


def verify(saved: SnapshotSet, share: Share) -> None:
    """Read every file that loading this share would."""
    for name in saved.chosen:
        for chain in saved.sources(name, share).values():
            for content in _contents(chain, name):
                saved.on_read(len(content))


def bytes_to_read(saved: SnapshotSet, share: Share) -> int:
    """The size of those files."""
    return sum(
        file.size
        for name in saved.chosen
        for chain in saved.sources(name, share).values()
        for snapshot in _layers(chain, name)
        for file in snapshot.manifest.tables[name].files
    )


def bytes_needed(saved: SnapshotSet, share: Share) -> int:
    """The least memory that this share takes once loaded. It reads manifests only."""
    total = 0
    for name in saved.chosen:
        summaries = {}
        for origin, chain in saved.sources(name, share).items():
            entry = chain[0].manifest.tables[name]
            summaries[origin] = SavedCounts(entry.rows, entry.bytes, entry.state)
        config = saved.loaded_config(name)
        total += TABLE_CLASSES[config.kind].bytes_to_load(config, share, summaries)
    return total


def load(saved: SnapshotSet, context: TableContext) -> dict[str, Table[Any]]:
    """This server's share of the saved tables. They find each other through `context`."""
    tables = {}
    for name, new_name in saved.chosen.items():
        sources = saved.sources(name, context.share)
        table = tables[new_name] = _filled(saved, name, sources, context)
        states = [chain[0].manifest.tables[name].state for chain in sources.values()]
        if saved.top.manifest.share(0).is_divided_like(context.share):
            # Copies, such as a global step's, start again from the lead's, but keep their stamps.
            own = saved.chain_of(context.share.rank)[0].manifest.tables[name].state
            table.restore(
                states[0] | {field: own[field] for field in ("epoch", "version", "ancestry")}
            )
        else:
            table.restore_resharded(states)
    return tables


def load_snapshot(snapshot: Snapshot, context: TableContext) -> dict[str, Table[Any]]:
    tables, saved = {}, SnapshotSet(snapshot, lambda _: [snapshot])
    for name, entry in snapshot.manifest.tables.items():
        tables[name] = _filled(saved, name, {context.share: [snapshot]}, context)
        tables[name].restore(entry.state)
    return tables


def _filled(
    saved: SnapshotSet,
    name: str,
    sources: Mapping[Share, Sequence[Snapshot]],
    context: TableContext,
) -> Table[Any]:
    config = saved.loaded_config(name)
    table = build(config, saved.top.manifest.tables[name].state["epoch"], context)
    table.created_with = saved.config(name, "created_with").renamed(saved.names or {})
    if config != config.stored_like(saved.config(name)):
        table.created_with = saved.placed(table.created_with)
    table.prepare_load(next(iter(sources.values()))[0].manifest.tables[name].state)
    for origin, chain in sources.items():
        layers = _layers(chain, name)
        rows = [snapshot.manifest.tables[name].rows for snapshot in layers]
        # Only a table that shrank is worth reading its deltas twice.
        deltas = layers[1:] if max(rows) > rows[-1] else []
        table.preview(map(wire.decode, _files(deltas, name)))
        for content in _contents(chain, name):
            part = wire.decode(content)
            if part.pop("received", False):
                table.received.append(part)
                continue
            table.load(_with_fresh_state(part, config) if saved.weights_only else part, origin)
            saved.on_read(len(content))
    return table


def _with_fresh_state(part: wire.Message, config: TableConfig) -> wire.Message:
    slots = config.optimizer.slots() if isinstance(config, TrainableConfig) else {}
    first = {f"state_{name}": slot.initial for name, slot in slots.items()}
    return part | {name: np.full_like(part[name], first[name]) for name in first.keys() & part}


def has_files(folder: Folder) -> bool:
    return any(map(_OUR_FILES.fullmatch, folder.names()))


def remove(folder: Folder) -> None:
    """The manifest goes first. Files that are not a snapshot's are left alone."""
    folder.remove(sorted(filter(_OUR_FILES.fullmatch, folder.names()), reverse=True))


def _layers(chain: Sequence[Snapshot], name: str) -> Sequence[Snapshot]:
    """From the latest snapshot that has the table whole to the newest."""
    first = next(n for n, snapshot in enumerate(chain) if snapshot.manifest.tables[name].whole)
    return chain[first::-1]


def _contents(chain: Sequence[Snapshot], name: str) -> Iterator[bytes]:
    return _files(_layers(chain, name), name)


def _files(layers: Sequence[Snapshot], name: str) -> Iterator[bytes]:
    return overlapped(
        partial(snapshot.read, file)
        for snapshot in layers
        for file in snapshot.manifest.tables[name].files
    )


@cache
def threads() -> ThreadPoolExecutor:
    """Those that read and write files, which the first call starts."""
    return started_pool(_IN_FLIGHT, "file")


def overlapped(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The jobs' results in order, with a few running while the caller works."""
    running: deque[Future[T]] = deque()
    try:
        for job in jobs:
            running.append(threads().submit(job))
            if len(running) == _IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)  # No file may appear after a failed save has been removed.
