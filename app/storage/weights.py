"""Reading a checkpoint's weights a part at a time, without making any table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol import wire
from paramserver.protocol.arrays import Floats, Ids
from paramserver.protocol.errors import Error, InvalidInput, NotFound

from ..tables.refusals import Refusal
from ..tables.rows.codecs import saved_weights
from . import Damaged, manifest, snapshots
from .checkpoints import CheckpointStore
from .folder import Folder
from .snapshots import Snapshot


class SavedWeights:
    """It needs only the files, so it also reads tables whose optimizer is not installed here."""

    def __init__(self, location: str | Path) -> None:
        parent, self.name = _split(str(location))
        with self._errors():
            store = CheckpointStore(parent)
            if store.find(self.name) is None:
                raise _not_found(self.name, parent)
            if self.name.startswith("server-") and manifest.NAME in Folder.at(parent).names():
                raise InvalidInput(
                    f"{self.name!r} is one server's share of a checkpoint; give the folder above it"
                )
            self._saved = store.open(self.name)
        self.manifest = self._saved.top.manifest

    def config(self, table: str) -> dict[str, Any]:
        if table not in self.manifest.tables:
            known = ", ".join(sorted(self.manifest.tables)) or "none"
            raise NotFound(f"checkpoint {self.name!r} has no table {table!r}; it has {known}")
        return self.manifest.tables[table].config

    def rows(self, table: str) -> Iterator[tuple[Ids, Floats, list[str | None] | None]]:
        """Each row of a sparse table once, in no order, with any keys.

        It keeps only the deltas' ids in memory.
        """
        count, dim = 0, self.config(table)["dim"]
        with self._errors():
            for layers in self._layers(table):
                newer = np.empty(0, np.uint64)  # written or deleted since; sorted
                for layer in reversed(layers):
                    changed = [newer]
                    for part in _parts(layer, table):
                        if part["part"] in ("rows", "deleted") and layer is not layers[0]:
                            changed.append(part["ids"].copy())  # A view would keep the whole part.
                        if part["part"] == "rows":
                            kept = _absent(part["ids"], newer)
                            count += int(kept.sum())
                            keys = part["keys"][kept].tolist() if "keys" in part else None
                            yield part["ids"][kept], saved_weights(part, dim)[kept], keys
                    newer = np.sort(np.concatenate(changed))
            self._check_count(table, count)

    def sections(self, table: str) -> Iterator[tuple[int, Floats]]:
        """A dense table's weights, in no order, each with the place of its first."""
        count = 0
        with self._errors():
            for part in self._latest_parts(table):
                if part["part"] == "weights":
                    count += len(part["values"])
                    yield part["start"], part["values"]
            self._check_count(table, count)

    def variables(self, table: str) -> dict[str, NDArray[Any]]:
        with self._errors():
            return {part["name"]: part["values"].copy() for part in self._latest_parts(table)}

    def _layers(self, table: str) -> Iterator[Sequence[Snapshot]]:
        for rank in range(self.manifest.servers):
            yield self._saved.layers(table, rank)

    def _latest_parts(self, table: str) -> Iterator[wire.Message]:
        """For the kinds that a delta holds whole, or not at all."""
        for layers in self._layers(table):
            for layer in [each for each in layers if each.manifest.tables[table].files][-1:]:
                yield from _parts(layer, table)

    def _check_count(self, table: str, count: int) -> None:
        if count != (listed := self.manifest.tables[table].rows):
            raise Damaged(
                f"{self.name}/{manifest.NAME} gives table {table!r} {listed:,} rows, and its files "
                f"hold {count:,}"
            )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (Damaged, Refusal) as error:
            raise Error(str(error), {"code": "damaged_checkpoint"}) from None
        except Exception as error:  # Each kind of bucket has errors of its own.
            detail = f"checkpoint {self.name!r} cannot be read: {type(error).__name__}: {error}"
            raise Error(detail, {"code": "storage_unavailable"}) from error


def _parts(layer: Snapshot, table: str) -> Iterator[wire.Message]:
    files = layer.manifest.tables[table].files
    return map(wire.decode, snapshots.overlapped(partial(layer.read, file) for file in files))


def _absent(ids: Ids, among: Ids) -> NDArray[np.bool_]:
    if len(among) == 0:
        return np.ones(len(ids), bool)
    absent: NDArray[np.bool_] = among[np.minimum(among.searchsorted(ids), len(among) - 1)] != ids
    return absent


def _split(location: str) -> tuple[str, str]:
    """The place that holds the checkpoint and its bases, and the checkpoint's name."""
    if "://" not in location:
        path = Path(location).expanduser().resolve()
        return str(path.parent), path.name
    scheme, _, rest = location.partition("://")
    parent, slash, name = rest.rstrip("/").rpartition("/")
    if not slash:
        raise InvalidInput(f"end the URL with a checkpoint's name, as in {scheme}://bucket/monday")
    return f"{scheme}://{parent}", name


def _not_found(name: str, parent: str) -> NotFound:
    """It does not show the location, since a URL may hold a password."""
    detail = f"{name!r} is not a checkpoint: {name}/{manifest.NAME} is missing"
    for place, where in [(f"{parent}/{name}", "in"), (parent, "beside")]:
        with suppress(Exception):  # It is only a hint, and the place may hold anything.
            listing = CheckpointStore(place).listing()
            if names := [entry["name"] for entry in listing if "error" not in entry]:
                detail += f". The latest checkpoints {where} it are {', '.join(names[-5:])}"
                break
    return NotFound(detail, {"code": "checkpoint_not_found"})
