"""Named checkpoints: a folder of snapshots, some of which build on others."""

import functools
import re
from collections import Counter
from itertools import takewhile
from typing import Any, NamedTuple

from paramserver.protocol.layout import Share

from ..tables.refusals import Refusal, invalid, mixed_state
from . import Damaged, data_dir, manifest, snapshots
from .folder import Fence, Folder
from .manifest import BaseReference, Manifest, SavedShare, SavedTable
from .snapshots import Snapshot, SnapshotSet

_SHARE = "server-{}"


class Destination(NamedTuple):
    folder: Folder
    base: BaseReference | None
    previous: Manifest | None  # this server's part of the base, if a delta can build on it


class CheckpointStore:
    def __init__(
        self,
        location: str,
        keep: int | None = None,
        full_every: int | None = None,
        fence: Fence | None = None,
    ) -> None:
        self._root = Folder.at(location, fence=fence)
        self._keep = keep
        # A chain is pruned only as a whole, so an endless one would keep everything.
        self._longest_chain = keep and (full_every or keep + 1)
        # Checkpoints hardly change, and without this each save would read every manifest again.
        self._summaries: dict[str, dict[str, Any]] = {}
        # The tables of each checkpoint that was seen and not deleted. A store that is out of
        # reach, like a disk that is no longer mounted, can look just like an empty one.
        self._seen: dict[str, frozenset[str]] = {}

    def find(self, name: str) -> Snapshot | None:
        snapshot = None if self._is_reserved(name) else _find(self._root / name)
        if snapshot is not None:
            self._summaries[name] = summary(name, snapshot.manifest)
            self.note(name, snapshot.manifest)
        return snapshot

    def note(self, name: str, saved: Manifest) -> None:
        self._seen[name] = frozenset(saved.tables)

    def last_seen_with(self, table: str) -> list[str]:
        """Also those that have vanished. Only a server that does the deleting can tell."""
        return [name for name, tables in self._seen.copy().items() if table in tables]

    def probe(self) -> None:
        self._root.probe()

    def check_name(self, name: str) -> None:
        if self._is_reserved(name):
            raise invalid(f"name: checkpoints are in the data directory, which needs {name!r}")

    def chain(self, name: str) -> list[Snapshot]:
        """A checkpoint, then its base, that one's base, and so on."""
        snapshot = self.find(name)
        if snapshot is None:
            raise _not_found(name)
        chain = [snapshot]
        while (base := chain[-1].manifest.base) is not None:
            snapshot = self.find(base.name)
            if snapshot is None or snapshot.manifest.id != base.id:
                fault = (
                    "is missing" if snapshot is None else "is of another checkpoint by that name"
                )
                raise Damaged(f"{base.name}/{manifest.NAME} {fault}, and {name!r} builds on it")
            chain.append(snapshot)
        return chain

    def open(self, name: str) -> SnapshotSet:
        chain = self.chain(name)
        return SnapshotSet(chain[0], functools.cache(functools.partial(_chain_of, chain)))

    def may_build_on(self, base: str) -> bool:
        """False if one more delta would make its chain too long."""
        if self._longest_chain is None:
            return True
        self._base(base)
        return chain_length(base, self._listing()) < self._longest_chain

    def begin(self, name: str, base: str | None, share: Share) -> Destination:
        """For one server's tables. In a cluster, they count once `publish` has listed them all."""
        previous, reference, folder = None, None, self._root / name
        if base is not None:
            top = self._base(base)
            reference = BaseReference(name=base, id=top.manifest.id)
            if top.manifest.share(share.rank) == share:
                previous = _chain_of([top], share.rank)[0].manifest
        if share.servers > 1:
            folder /= _SHARE.format(share.rank)
        snapshots.remove(folder)  # what a save that was cut short may have left
        return Destination(folder, reference, previous)

    def publish(self, name: str, ids: list[str], **header: Any) -> Manifest:
        """Make one checkpoint of the snapshots with these ids, by rank."""
        shares = []
        for rank, id_ in enumerate(ids):
            snapshot = _find(self._root / name / _SHARE.format(rank))
            if snapshot is None or snapshot.manifest.id != id_:
                raise Refusal(
                    "no_checkpoint_dir",
                    f"what server {rank} saved cannot be seen from server 0; give all servers "
                    "one --checkpoint-dir, on a shared disk or in a bucket",
                )
            shares.append(snapshot.manifest)
            for table in shares[0].tables.keys() ^ snapshot.manifest.tables.keys():
                detail = f"table {table!r} is not on all servers; repeat its create, or drop it"
                raise Refusal("table_not_found", detail)
        for table in shares[0].tables:
            if len({share.tables[table].state["epoch"] for share in shares}) > 1:
                raise mixed_state(table)
        whole = Manifest.new(
            base=shares[0].base,
            placement=shares[0].placement,
            tables={table: _in_all(table, shares) for table in shares[0].tables},
            shares=[SavedShare(id=share.id, bytes=share.size) for share in shares],
            **header,
        )
        (self._root / name).publish(manifest.NAME, whole.to_bytes())
        return whole

    def discard(self, name: str, rank: int | None = None) -> None:
        """Remove what a save left, or one server's share of that, unless the save succeeded."""
        folder = self._root / name
        if manifest.NAME in folder.names():
            return
        if rank is None:
            _remove(folder)
        else:
            snapshots.remove(folder / _SHARE.format(rank))
            folder.remove([])

    def has_files(self, name: str) -> bool:
        return name in self._names() and bool((self._root / name).names())

    def delete(self, name: str) -> None:
        if not self.has_files(name):
            self._seen.pop(name, None)
            raise _not_found(name)
        deltas = [entry["name"] for entry in self.listing() if entry.get("base") == name]
        if deltas:
            detail = f"other checkpoints build on {name!r}; first delete {', '.join(deltas)}"
            raise Refusal("checkpoint_in_use", detail)
        self._remove(name)

    def pin(self, name: str, pinned: bool) -> dict[str, Any]:
        if (snapshot := self.find(name)) is None:
            raise _not_found(name)
        changed = snapshot.manifest.model_copy(update={"pinned": pinned})
        if pinned != snapshot.manifest.pinned:
            self._summaries.pop(name, None)
            snapshot.folder.publish(manifest.NAME, changed.to_bytes())
        return summary(name, changed)

    def holding(self, table: str) -> list[str]:
        """Those that may have its rows, among them the damaged and the unfinished."""
        # First, so that a save which ends meanwhile is seen as one or the other.
        names, entries = self._names(), {entry["name"]: entry for entry in self.listing()}
        unfinished = [n for n in names if n not in entries and _has_files(self._root / n)]
        return [n for n, e in entries.items() if "error" in e or table in e["tables"]] + unfinished

    def prune(self) -> None:
        """Delete all but the latest few of each selection of tables, the pinned, and their bases.

        Damaged ones stay.
        """
        if self._keep is not None and self._surplus(self._listing()):
            for name in self._surplus(self.listing()):
                self._remove(name)

    def listing(self) -> list[dict[str, Any]]:
        """Oldest first, as they are now."""
        self._summaries = {}
        return self._listing(afresh=True)  # Another thread may cache one from before a `pin`.

    def _listing(self, afresh: bool = False) -> list[dict[str, Any]]:
        """Unless `afresh`, it reads only the manifests that it has not seen."""
        entries = []
        for name in self._names():
            try:
                if entry := self._summary(name, afresh):
                    entries.append(entry)
            except Damaged as error:
                entries.append({"name": name, "error": str(error)})
        return sorted(entries, key=lambda entry: entry.get("created", ""))

    def _summary(self, name: str, afresh: bool = False) -> dict[str, Any] | None:
        if not afresh and (known := self._summaries.get(name)) is not None:
            return known
        snapshot = self.find(name)
        return snapshot and summary(name, snapshot.manifest)

    def _base(self, name: str) -> Snapshot:
        """A checkpoint to build on. Its own bases are read only if one seems to be missing."""
        snapshot, present = self.find(name), set(self._names())
        link: str | None = name
        while link in present and (entry := self._summary(link)):
            present.remove(link)
            link = entry["base"]
        return snapshot if snapshot is not None and link is None else self.chain(name)[0]

    def _surplus(self, listing: list[dict[str, Any]]) -> list[str]:
        assert self._keep is not None
        needed, surplus = set(), []
        counts: Counter[frozenset[str]] = Counter()
        for entry in reversed([entry for entry in listing if "error" not in entry]):
            selection = frozenset(entry["selection"] or ())
            counts[selection] += not entry["pinned"]
            if entry["pinned"] or counts[selection] <= self._keep or entry["name"] in needed:
                needed.add(entry["base"])
            else:
                surplus.append(entry["name"])
        return surplus

    def _names(self) -> list[str]:
        names = self._root.names()
        is_shared = data_dir.CURRENT in names
        return [name for name in names if not (is_shared and data_dir.is_reserved(name))]

    def _is_reserved(self, name: str) -> bool:
        """The data directory's own snapshot must never be listed, deleted or pruned."""
        return data_dir.is_reserved(name) and data_dir.CURRENT in self._root.names()

    def _remove(self, name: str) -> None:
        self._summaries.pop(name, None)
        _remove(self._root / name)
        self._seen.pop(name, None)


def summary(name: str, saved: Manifest) -> dict[str, Any]:
    return {
        "name": name,
        "created": saved.created,
        "base": saved.base and saved.base.name,
        "meta": saved.meta,
        "tables": sorted(saved.tables),
        "bytes": saved.size,
        "servers": saved.servers,
        "selection": saved.selection,
        "pinned": saved.pinned,
    }


def chain_length(name: str, listing: list[dict[str, Any]]) -> int:
    """How many checkpoints a load of this one reads."""
    bases, length = {entry["name"]: entry.get("base") for entry in listing}, 0
    link: str | None = name
    while link in bases:
        link, length = bases.pop(link), length + 1
    return length


def _find(folder: Folder) -> Snapshot | None:
    try:
        return Snapshot.open(folder)
    except FileNotFoundError:
        return None


def _in_all(table: str, shares: list[Manifest]) -> SavedTable:
    each = [share.tables[table] for share in shares]
    sums = {"rows": sum(own.rows for own in each), "bytes": sum(own.bytes for own in each)}
    return each[0].model_copy(update=sums | {"files": []})


def _chain_of(chain: list[Snapshot], rank: int) -> list[Snapshot]:
    """A rank's own snapshots. After a change in the number of servers, all was saved whole."""
    servers = chain[0].manifest.servers
    alike = takewhile(lambda top: top.manifest.servers == servers, chain)
    return [_share_of(top, rank) if servers > 1 else top for top in alike]


def _share_of(top: Snapshot, rank: int) -> Snapshot:
    folder = top.folder / _SHARE.format(rank)
    snapshot = _find(folder)
    if snapshot is None or snapshot.manifest.id != top.manifest.shares[rank].id:
        fault = "is missing" if snapshot is None else "is of another checkpoint"
        raise Damaged(f"{folder.label(manifest.NAME)} {fault}")
    return snapshot


def _shares(folder: Folder) -> list[Folder]:
    return [folder / name for name in folder.names() if re.fullmatch(_SHARE.format("[0-9]+"), name)]


def _has_files(folder: Folder) -> bool:
    return any(map(snapshots.has_files, [folder, *_shares(folder)]))


def _remove(folder: Folder) -> None:
    snapshots.remove(folder)
    for share in _shares(folder):
        snapshots.remove(share)
    folder.remove([])


def _not_found(name: str) -> Refusal:
    return Refusal(
        "checkpoint_not_found",
        f"there is no checkpoint {name!r} ({name}/{manifest.NAME} is missing); "
        "GET /v1/checkpoints lists them",
    )
