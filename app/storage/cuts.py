"""Tables at one instant, and writing them as a snapshot while they go on changing."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import xxhash

from paramserver.protocol import wire

from ..tables.base import Table
from ..tables.views import PART_BYTES, Abandoned, View
from . import manifest, snapshots
from .folder import Folder
from .manifest import Manifest, PartFile, SavedTable

_LONGEST_REST = 0.1


class Cut:
    """Make it while no write runs. Then `write` it from another thread, or else `close` it."""

    def __init__(
        self,
        tables: Mapping[str, Table[Any]],
        previous: Manifest | None,
        with_open_round: bool,
        is_linked: bool = False,
    ) -> None:
        """With `previous`, it holds only what has changed since that.

        One that `is_linked` is for the data directory, and leaves rows on disk in their files.
        """
        self.entries: dict[str, SavedTable] = {}
        self._views: dict[str, View] = {}
        self.is_closed = False
        self._received = [
            (name, part | {"received": True})
            for name, table in tables.items()
            for part in (table.received if with_open_round else ())
        ]
        self.bytes_written = 0
        self.rest = 0.0  # seconds to sleep before the next part, so as to leave the CPU to others
        try:
            for name, table in tables.items():
                since = _since(table, previous.tables.get(name) if previous else None)
                self.entries[name] = _entry(table, since is None, with_open_round)
                if is_linked:
                    self._views[name], links = table.linked_view()
                    self.entries[name].state |= links
                elif since != table.version:
                    self._views[name] = table.view(since, with_open_round)
        except BaseException:
            self.close()
            raise

    @property
    def nbytes(self) -> int:
        """The memory of its tables."""
        return sum(entry.bytes for entry in self.entries.values())

    @property
    def row_files(self) -> list[str]:
        """Those that a linked cut refers to."""
        return [name for entry in self.entries.values() for name in entry.state.get("files", ())]

    @property
    def backlog(self) -> int:
        return sum([view.backlog for view in self._views.values()])

    @property
    def copied_at_once(self) -> int:
        return sum(view.copied_at_once for view in self._views.values())

    def write(self, folder: Folder, term: int = 0, **header: Any) -> Manifest:
        """The manifest goes last. If anything fails, nothing is left.

        `term` goes in the files' names, so that a deposed primary overwrites none of another's.
        """
        try:
            jobs = (
                partial(_write_part, folder, f"{term or ''}{number:06}.safetensors", *each)
                for number, each in enumerate(self.parts())
            )
            for name, file in snapshots.overlapped(jobs):
                self.entries[name].files.append(file)
                self.bytes_written += file.size
            if self.is_closed:
                raise Abandoned
            written = Manifest.new(tables=self.entries, **header)
            folder.publish(manifest.NAME, written.to_bytes())
        except BaseException:
            self.close()
            with suppress(Exception):
                snapshots.remove(folder)
            raise
        return written

    def close(self) -> None:
        """Have writes stop copying for it. A `write` that is under way raises `Abandoned`."""
        self.is_closed = True
        for view in self._views.values():
            view.close()

    def parts(self) -> Iterator[tuple[str, wire.Message]]:
        """Small tables go first, so that most writes soon have nothing to copy."""
        yield from self._received
        left = sorted(self._views, key=lambda name: self.entries[name].bytes)
        while left and not self.is_closed:
            name = left[0]
            if self.backlog > PART_BYTES:
                name = max(left, key=lambda each: self._views[each].backlog)
            else:
                time.sleep(min(self.rest, _LONGEST_REST))
            self.rest = 0
            if (part := self._views[name].next_part()) is None:
                left.remove(name)
            else:
                yield name, part


def _entry(table: Table[Any], is_whole: bool, with_open_round: bool) -> SavedTable:
    stats = table.stats()
    return SavedTable(
        created_with=table.created_with.model_dump(mode="json"),
        config=table.config.model_dump(mode="json"),
        state=deepcopy(table.state(with_open_round)),
        rows=stats["rows"],
        bytes=stats["bytes"],
        whole=is_whole,
        files=[],
    )


def _since(table: Table[Any], base: SavedTable | None) -> int | None:
    """The version after which changes must be saved, or None if everything must."""
    if base is None:
        return None
    version: int = base.state["version"]
    related = table.descends_from(base.state["epoch"], version)
    return version if related and table.knows_changes_since(version) else None


def _write_part(folder: Folder, name: str, table: str, part: wire.Message) -> tuple[str, PartFile]:
    pieces, checksum = wire.encode(part), xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    folder.write(name, *pieces)
    return table, PartFile(name=name, size=sum(map(len, pieces)), xxh3=checksum.hexdigest())
