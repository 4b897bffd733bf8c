"""Reading a checkpoint with no server."""

import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .protocol.errors import Error


class _Contents(NamedTuple):
    values: Any = None
    ids: NDArray[np.uint64] | None = None
    keys: list[str | None] | None = None


class SavedTable:
    """A table in a checkpoint. Its files are read when `values`, `ids` or `keys` is first used.

    Attributes:
        config: The table's config at the time of the save.
    """

    def __init__(self, weights: Any, name: str) -> None:
        self._weights, self._name = weights, name
        self.config: dict[str, Any] = weights.config(name)

    def __repr__(self) -> str:
        return f"<SavedTable {self._name!r} of checkpoint {self._weights.name!r}>"

    @property
    def values(self) -> Any:
        """The weights, as float32: a row for each of `ids`, or a flat array for a dense table.

        For a tensor table, it is a dict of the variables' arrays. Other kinds have None.
        """
        return self._contents.values

    @property
    def ids(self) -> NDArray[np.uint64] | None:
        """The ids of a sparse table's rows, as sorted uint64. Other kinds have None."""
        return self._contents.ids

    @property
    def keys(self) -> list[str | None] | None:
        """The key of each of `ids`, or None for a row that was only ever named by id.

        It is None itself for a table without `keep_keys`.
        """
        return self._contents.keys if self.config.get("keep_keys") else None

    @cached_property
    def _contents(self) -> _Contents:
        weights, name = self._weights, self._name
        match self.config["kind"]:
            case "sparse" | "geo":
                return _sorted(list(weights.rows(name)), self.config)
            case "dense":
                values = np.empty(weights.manifest.tables[name].rows, np.float32)
                for start, section in weights.sections(name):
                    values[start : start + len(section)] = section
                return _Contents(values)
            case "tensor":
                return _Contents(weights.variables(name))
        return _Contents()


class Checkpoint(Mapping[str, SavedTable]):
    """What `read_checkpoint` returns: a mapping from each table's name to its `SavedTable`.

    Attributes:
        meta: The JSON that it was saved with.
    """

    def __init__(self, weights: Any) -> None:
        self._name = weights.name
        self._tables = {name: SavedTable(weights, name) for name in sorted(weights.manifest.tables)}
        self.meta: Any = weights.manifest.meta

    def __repr__(self) -> str:
        return f"<Checkpoint {self._name!r} of {list(self)}>"

    def __getitem__(self, name: str) -> SavedTable:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint's weights with no server.

    It follows a delta to its bases, joins a cluster's shares, and checks each file that it reads.
    A table is read only when you use its `values` or `ids`, so damage may be raised only then.

    Args:
        path: The checkpoint's folder, or its URL, such as `s3://bucket/job/monday`.

    Raises:
        NotFound: There is no checkpoint at `path`.
        Error: A file is damaged or cannot be read, or only the client package is installed.

    Example:
        ```python
        with ps.local(checkpoint_dir="saved") as client:
            client.sparse_table("items", dim=2, optimizer={"type": "sgd"}).assign([7], [[1, 2]])
            client.save_checkpoint("monday")
        items = ps.read_checkpoint("saved/monday")["items"]
        assert (items.ids.tolist(), items.values.tolist()) == ([7], [[1, 2]])
        ```
    """
    if importlib.util.find_spec("paramserver.app") is None:
        raise Error("only the client is installed; to read checkpoints, install all of paramserver")
    # The server's package knows the files. It is slow to import, and most trainers never need it.
    module = importlib.import_module("paramserver.app.storage.weights")
    return Checkpoint(module.SavedWeights(os.fspath(path)))


def _sorted(parts: list[tuple[Any, Any, Any]], config: dict[str, Any]) -> _Contents:
    """It empties `parts`, each of which has ids, rows and perhaps keys."""
    ids = np.sort(np.concatenate([np.empty(0, np.uint64), *(part[0] for part in parts)]))
    values = np.empty((len(ids), config["dim"]), np.float32)
    keys = np.full(len(ids) if config.get("keep_keys") else 0, None, object)
    while parts:
        own, rows, own_keys = parts.pop()
        places = ids.searchsorted(own)
        values[places] = rows
        if own_keys and len(keys):
            keys[places] = own_keys
    return _Contents(values, ids, keys.tolist())
