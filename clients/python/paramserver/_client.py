"""The blocking client and the async one."""

from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast, overload

import httpx

from . import _copies
from ._communicators import Background, Communicator, Geo, Stepwise
from ._modes import Closing, Mode, call
from ._session import Session
from ._tables.barrier import Barrier, open_barrier
from ._tables.base import Table, create, path_of
from ._tables.batch import Batch
from ._tables.dense import DenseTable
from ._tables.global_step import GlobalStep
from ._tables.sparse import SparseTable
from ._tables.tensor import TensorTable
from ._types import CheckpointInfo, DamagedCheckpoint, ServerInfo, TableDescription
from .protocol.errors import InvalidInput
from .protocol.precision import Precision
from .protocol.wire import Message
from .transport.io import Awaiting, Blocking
from .transport.sender import CHECKPOINT_SECONDS

AnyTable: TypeAlias = (
    DenseTable[Mode] | SparseTable[Mode] | TensorTable[Mode] | Barrier[Mode] | GlobalStep[Mode]
)

_HANDLES: dict[str, type[Table[Any]]] = {
    "dense": DenseTable,
    "sparse": SparseTable,
    "geo": SparseTable,
    "barrier": Barrier,
    "global_step": GlobalStep,
    "tensor": TensorTable,
}


class _BaseClient(Closing[Mode]):
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        worker: int | None = None,
        token: str | None = None,
        timeout: float = 60.0,
        connect_timeout: float = 3.0,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        direct: bool = True,
        precision: Precision = "float32",
        ca: str | Path | None = None,
    ) -> None:
        """Nothing is sent until the first call.

        worker: this trainer's number, from 0, for barriers.
        token: by default, PARAMSERVER_TOKEN, or what is in the file PARAMSERVER_TOKEN_FILE.
        timeout: seconds a call may take, retries included.
        connect_timeout: seconds to keep trying a server that has never answered.
        transport: any httpx transport, in place of the built-in one.
        direct: in a cluster, call every server. If False, the one at `url` forwards everything.
        precision: of gradients and pulled weights on the wire. The 16-bit ones halve the traffic.
        ca: a PEM file of the certificates to trust for https; by default, PARAMSERVER_CA.
        """
        self._session: Session[Mode] = Session(
            self._mode,
            url,
            worker=worker,
            token=token,
            timeout=timeout,
            connect_timeout=connect_timeout,
            transport=transport,
            direct=direct,
            precision=precision,
            ca=ca,
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @property
    def url(self) -> str:
        """The server's URL, without a trailing slash."""
        return self._session.url

    @property
    def worker(self) -> int | None:
        """This trainer's number, if it was given one."""
        return self._session.worker

    @call
    async def info(self) -> ServerInfo:
        """The server's version and limits."""
        return cast(ServerInfo, await self._session.request("GET", "/v1/info"))

    @call
    async def dense_table(self, /, name: str, **config: Any) -> DenseTable[Mode]:
        """Create a dense table, or open it if it was created with the same config."""
        return DenseTable(self._session, await create(self._session, name, "dense", config))

    @call
    async def sparse_table(self, /, name: str, **config: Any) -> SparseTable[Mode]:
        """Create a sparse table, or open it if it was created with the same config."""
        return SparseTable(self._session, await create(self._session, name, "sparse", config))

    @call
    async def geo_table(self, /, name: str, **config: Any) -> SparseTable[Mode]:
        """Create or open a sparse table whose pushes are deltas, which it adds as they are."""
        return SparseTable(self._session, await create(self._session, name, "geo", config))

    @call
    async def tensor_table(self, name: str) -> TensorTable[Mode]:
        """Create or open a table of named variables."""
        return TensorTable(self._session, await create(self._session, name, "tensor", {}))

    @call
    async def global_step(self, /, name: str, **config: Any) -> GlobalStep[Mode]:
        """Create or open a count of steps, whose `schedule` scales the tables that name it."""
        return GlobalStep(self._session, await create(self._session, name, "global_step", config))

    @call
    async def barrier(self, /, name: str, **config: Any) -> Barrier[Mode]:
        """Create or open a barrier. A client that has a `worker` joins it."""
        return await open_barrier(self._session, name, config)

    def communicator(
        self,
        mode: Literal["async", "half-async", "sync", "geo"] = "async",
        *,
        workers: int = 1,
        threads: int = 1,
        queue_size: int = 8,
        exchange_every: int = 10,
        barrier: Mapping[str, Any] | None = None,
        merge: bool = True,
    ) -> Communicator[Mode]:
        """A communicator for a training loop. Each mode ignores the others' options.

        workers: how many trainers there are, for sync and geo.
        threads: how many threads here call `step` together, for half-async and sync.
        queue_size: how many steps may wait to be sent, for async.
        exchange_every: the steps between exchanges, for geo.
        barrier: more of the barrier's config, such as its `name` and `timeout`, for sync.
        merge: for async. If False, each step is an optimizer step of its own, however busy the
            server is. Otherwise steps that have queued up are added into one.
        """
        if min(workers, threads, queue_size, exchange_every) < 1:
            raise InvalidInput("workers, threads, queue_size and exchange_every must be 1 or more")
        match mode:
            case "async":
                return Background(self._session, queue_size, merge)
            case "half-async":
                return Stepwise(self._session, threads, None)
            case "sync":
                config = {"name": "trainers", "workers": workers, **(barrier or {})}
                return Stepwise(self._session, threads, config)
            case "geo":
                return Geo(self._session, workers, exchange_every)
        raise InvalidInput(f"unknown mode {mode!r}; the modes are async, half-async, sync and geo")

    @overload
    def table(self: "_BaseClient[Blocking]", name: str) -> Any: ...
    @overload
    def table(
        self: "_BaseClient[Blocking]", name: str, kind: Literal["dense"]
    ) -> DenseTable[Blocking]: ...
    @overload
    def table(
        self: "_BaseClient[Blocking]", name: str, kind: Literal["sparse", "geo"]
    ) -> SparseTable[Blocking]: ...
    @overload
    def table(
        self: "_BaseClient[Blocking]", name: str, kind: Literal["tensor"]
    ) -> TensorTable[Blocking]: ...
    @overload
    def table(
        self: "_BaseClient[Blocking]", name: str, kind: Literal["barrier"]
    ) -> Barrier[Blocking]: ...
    @overload
    def table(
        self: "_BaseClient[Blocking]", name: str, kind: Literal["global_step"]
    ) -> GlobalStep[Blocking]: ...
    @overload
    def table(self: "_BaseClient[Awaiting]", name: str) -> Coroutine[Any, Any, Any]: ...
    @overload
    def table(
        self: "_BaseClient[Awaiting]", name: str, kind: Literal["dense"]
    ) -> Coroutine[Any, Any, DenseTable[Awaiting]]: ...
    @overload
    def table(
        self: "_BaseClient[Awaiting]", name: str, kind: Literal["sparse", "geo"]
    ) -> Coroutine[Any, Any, SparseTable[Awaiting]]: ...
    @overload
    def table(
        self: "_BaseClient[Awaiting]", name: str, kind: Literal["tensor"]
    ) -> Coroutine[Any, Any, TensorTable[Awaiting]]: ...
    @overload
    def table(
        self: "_BaseClient[Awaiting]", name: str, kind: Literal["barrier"]
    ) -> Coroutine[Any, Any, Barrier[Awaiting]]: ...
    @overload
    def table(
        self: "_BaseClient[Awaiting]", name: str, kind: Literal["global_step"]
    ) -> Coroutine[Any, Any, GlobalStep[Awaiting]]: ...
    def table(self, name: str, kind: str | None = None) -> Any:
        """An existing table, as the handle of its kind.

        With `kind`, a type checker knows which handle, and another kind raises `InvalidInput`.
        """
        return self._mode.drive(self._table(name, kind))

    @call
    async def tables(self) -> list[AnyTable[Mode]]:
        """Every table, as the handle of its kind."""
        return [self._handle(description) for description in await self._descriptions()]

    @call
    async def describe(self) -> list[TableDescription]:
        """Every table's `config` and `stats`, in one request."""
        return cast(list[TableDescription], await self._descriptions())

    @call
    async def save_checkpoint(
        self, name: str, *, base: str | None = None, meta: Any = None
    ) -> CheckpointInfo:
        """Save every table, or with `base` what changed since that one. `meta` is any JSON."""
        for copy in _copies.alive():
            copy.before_save(self.url)
        fields = {"name": name, "base": base, "meta": meta}
        return cast(
            CheckpointInfo, await self._checkpoint_request("POST", "/v1/checkpoints", fields)
        )

    @call
    async def load_checkpoint(self, name: str) -> Any:
        """Replace the saved tables with their saved state. Returns the checkpoint's `meta`."""
        loaded = await self._checkpoint_request("POST", f"{path_of('checkpoints', name)}/load")
        memberships = self._session.memberships
        for table in memberships.keys() & loaded["tables"]:
            if memberships[table].run is None or memberships[table].left:
                del memberships[table]  # Its round changed. A communicator joins again by itself.
        for copy in _copies.alive():
            copy.after_load(self.url)
        return loaded["meta"]

    @call
    async def verify_checkpoint(self, name: str) -> CheckpointInfo:
        """Have the server read all of a checkpoint. Raises if a file is damaged or missing."""
        path = f"{path_of('checkpoints', name)}/verify"
        return cast(CheckpointInfo, await self._checkpoint_request("POST", path))

    @call
    async def delete_checkpoint(self, name: str) -> None:
        """Remove a checkpoint that no other builds on."""
        await self._checkpoint_request("DELETE", path_of("checkpoints", name))

    @call
    async def checkpoints(self) -> list[CheckpointInfo | DamagedCheckpoint]:
        """Every checkpoint, oldest first."""
        return list((await self._session.request("GET", "/v1/checkpoints"))["checkpoints"])

    def batch(self) -> Batch[Mode]:
        """A context manager that sends the operations in its block as one request."""
        return Batch(self._session)

    @call
    async def finish_writes(self) -> None:
        """Complete the writes that Ctrl-C or a cancellation left on only some of the servers."""
        await self._session.finish_writes()

    @call
    async def close(self) -> None:
        """Close the connections. The tables stay on the server."""
        await self._exit(failed=False)

    async def _table(self, name: str, kind: str | None) -> AnyTable[Mode]:
        table = self._handle(await self._session.request("GET", path_of("tables", name)))
        if kind not in (None, actual := table.config["kind"]):
            raise InvalidInput(f"table {name!r} is of the kind {actual!r}, not {kind!r}")
        return table

    async def _descriptions(self) -> list[Message]:
        return list((await self._session.request("GET", "/v1/tables"))["tables"])

    async def _checkpoint_request(
        self, method: str, path: str, fields: Message | None = None
    ) -> Message:
        return await self._session.request(
            method, path, fields, writes=True, extra_seconds=CHECKPOINT_SECONDS
        )

    async def _exit(self, failed: bool) -> None:
        try:
            if not failed:
                _copies.before_flush(self._session)
        finally:
            await self._session.close()

    def _handle(self, description: Message) -> AnyTable[Mode]:
        handle = _HANDLES.get(description["config"]["kind"], Table)
        return cast("AnyTable[Mode]", handle(self._session, description))


class Client(_BaseClient[Blocking]):
    """A connection to a server or a cluster. Threads may share it, and it survives a fork."""

    _mode = Blocking


class AsyncClient(_BaseClient[Awaiting]):
    """`Client` for asyncio: the same calls, awaited."""

    _mode = Awaiting
