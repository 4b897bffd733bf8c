"""The blocking client and the async one."""

from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast, overload

import httpx

from . import _copies
from ._checkpoint_calls import CheckpointCalls
from ._communicators import Background, Communicator, Geo, Stepwise, Team
from ._modes import Mode, call
from ._session import Session
from ._tables.barrier import Barrier, open_barrier
from ._tables.base import Table
from ._tables.batch import Batch
from ._tables.catalog import OnChange, create, path_of
from ._tables.dense import DenseTable
from ._tables.global_step import GlobalStep
from ._tables.sparse import SparseTable
from ._tables.tensor import TensorTable
from ._types import ServerInfo, TableDescription
from .protocol.errors import InvalidInput
from .protocol.precision import Precision
from .protocol.wire import Message
from .transport.io import Awaiting, Blocking

AnyTable: TypeAlias = (
    DenseTable[Mode] | SparseTable[Mode] | TensorTable[Mode] | Barrier[Mode] | GlobalStep[Mode]
)
"""A handle of any kind, as `Client.tables` gives them. Narrow it with `isinstance`."""

_HANDLES: dict[str, type[Table[Any]]] = {
    "dense": DenseTable,
    "sparse": SparseTable,
    "geo": SparseTable,
    "barrier": Barrier,
    "global_step": GlobalStep,
    "tensor": TensorTable,
}


class _BaseClient(CheckpointCalls[Mode]):
    def __init__(
        self,
        url: str | Sequence[str] = "http://127.0.0.1:8000",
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

        Args:
            url: The server, or any one server of a cluster. With standbys, give several URLs, as
                a list or joined by `,` or `+`, so that the client can start while one is down.
            worker: This trainer's number, from 0. Barriers and sync training need it.
            token: The server's token. The default is `PARAMSERVER_TOKEN`, or else the content of
                the file that `PARAMSERVER_TOKEN_FILE` names.
            timeout: Seconds that a call may take, retries included. Waiting at a barrier or for a
                checkpoint comes on top.
            connect_timeout: Seconds to keep trying a server that has never answered.
            transport: An httpx transport to use in place of the built-in one.
            direct: Whether to call every server of a cluster, and both copies of a pair. If False,
                only `url` is called, and that server forwards each request.
            precision: How gradients and pulled weights travel. `"float16"` and `"bfloat16"` round
                them, and halve the traffic.
            ca: A PEM file of the certificates to trust for https. The default is `PARAMSERVER_CA`.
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
        """The server's URL, without a trailing slash. Several are joined by commas."""
        return self._session.url

    @property
    def worker(self) -> int | None:
        """This trainer's number, if it was given one."""
        return self._session.worker

    @call
    async def info(self) -> ServerInfo:
        """Ask for the server's version, its limits and the other servers of its cluster."""
        return cast(ServerInfo, await self._session.request("GET", "/v1/info"))

    @call
    async def dense_table(
        self, /, name: str, *, on_change: OnChange = "error", **config: Any
    ) -> DenseTable[Mode]:
        """Create a dense table, or open it if it exists with the same config.

        Args:
            name: The table's name.
            on_change: What to do if the table was declared with another config. `"update"` patches
                the fields that differ from that one, and keeps the weights.
            **config: An `optimizer`, and either a `size` or a list of named `shapes`. The guide to
                tables lists the optional fields.

        Raises:
            InvalidInput: A field is missing, unknown or out of range, or cannot be updated.
            Conflict: The table exists with another config, and `on_change` is `"error"`.

        Example:
            ```python
            shapes = [{"name": "weight", "shape": [4, 8]}, {"name": "bias", "shape": [4]}]
            tower = client.dense_table("tower", shapes=shapes, optimizer={"type": "adam"})
            assert tower.pull("weight").shape == (4, 8)
            ```
        """
        config["on_change"] = on_change
        return DenseTable(self._session, await create(self._session, name, "dense", config))

    @call
    async def sparse_table(
        self, /, name: str, *, on_change: OnChange = "error", **config: Any
    ) -> SparseTable[Mode]:
        """Create a sparse table, or open it if it exists with the same config.

        Every trainer can make the same call, so none has to go first.

        Args:
            name: The table's name.
            on_change: What to do if the table was declared with another config. `"update"` patches
                the fields that differ from that one, and keeps the weights.
            **config: `dim`, the number of weights in a row, and an `optimizer`. The guide to tables
                lists the optional fields, such as `initializer`, `eviction` and `storage`.

        Raises:
            InvalidInput: A field is missing, unknown or out of range, or cannot be updated.
            Conflict: The table exists with another config, and `on_change` is `"error"`.

        Example:
            ```python
            items = client.sparse_table("items", dim=16, optimizer={"type": "adagrad", "lr": 0.05})
            assert items.pull([3, 2**40]).shape == (2, 16)
            ```
        """
        config["on_change"] = on_change
        return SparseTable(self._session, await create(self._session, name, "sparse", config))

    @call
    async def geo_table(self, /, name: str, **config: Any) -> SparseTable[Mode]:
        """Create or open a sparse table that adds what it is pushed, with no optimizer.

        It serves trainers that run the optimizer themselves. A communicator in geo mode creates
        these tables for you.

        Args:
            name: The table's name.
            **config: `dim`, and the number of `workers`.

        Raises:
            Conflict: The table exists with another config.
        """
        return SparseTable(self._session, await create(self._session, name, "geo", config))

    @call
    async def tensor_table(self, name: str) -> TensorTable[Mode]:
        """Create or open a table of named arrays, which no optimizer touches.

        Raises:
            Conflict: A table of another kind has this name.
        """
        return TensorTable(self._session, await create(self._session, name, "tensor", {}))

    @call
    async def global_step(self, /, name: str, **config: Any) -> GlobalStep[Mode]:
        """Create or open a shared count of steps, which drives a learning-rate schedule.

        A table follows the schedule if its config has `global_step=name`.

        Args:
            name: The table's name.
            **config: The `schedule`. With `barrier`, each round of that barrier counts as a step.

        Raises:
            Conflict: The table exists with another config.

        Example:
            ```python
            halving = {"type": "exponential", "gamma": 0.5, "decay_steps": 100}
            steps = client.global_step("steps", schedule=halving)
            assert steps.advance(200).factor == 0.25
            ```
        """
        return GlobalStep(self._session, await create(self._session, name, "global_step", config))

    @call
    async def barrier(self, /, name: str, **config: Any) -> Barrier[Mode]:
        """Create or open a barrier. A client that has a `worker` number also joins it.

        Args:
            name: The barrier's name.
            **config: The number of `workers`. `BarrierConfig` describes the optional fields.

        Raises:
            Conflict: The barrier exists with another config.
        """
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
        """Make a communicator, which sends a training loop's pulls and pushes in one mode.

        Each mode ignores the options of the others.

        Args:
            mode: `"async"` sends in the background. `"half-async"` waits for the server at each
                step. `"sync"` also waits for the other trainers. `"geo"` trains a local copy, and
                exchanges changes now and then.
            workers: The number of trainers, for sync and geo, and for `checkpoint` in any mode.
            threads: The number of threads in this process that call `step` together, for half-async
                and sync.
            queue_size: The number of steps that may wait to be sent, for async.
            exchange_every: The number of steps between exchanges, for geo.
            barrier: More of the barrier's config, such as its `name` and `timeout`, for sync.
                In any mode, `checkpoint` takes its `timeout`.
            merge: Whether steps that have queued up are added into one, for async. If False, each
                is an optimizer step of its own, however busy the server is.

        Raises:
            InvalidInput: The mode is unknown, or a count is less than 1.
        """
        if min(workers, threads, queue_size, exchange_every) < 1:
            raise InvalidInput("workers, threads, queue_size and exchange_every must be 1 or more")
        team = Team.of(workers, barrier)
        match mode:
            case "async":
                return Background(self._session, team, queue_size, merge)
            case "half-async":
                return Stepwise(self._session, team, threads, None)
            case "sync":
                config = {"name": "trainers", "workers": workers, **(barrier or {})}
                return Stepwise(self._session, team, threads, config)
            case "geo":
                return Geo(self._session, team, exchange_every)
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
        """Open an existing table without knowing its config.

        Args:
            name: The table's name.
            kind: The kind that you expect, such as `"sparse"`. It also tells a type checker which
                handle comes back.

        Returns:
            The handle of the table's kind, such as a `SparseTable`.

        Raises:
            NotFound: There is no such table.
            InvalidInput: The table is not of this `kind`.
        """
        return self._mode.drive(self._table(name, kind))

    @call
    async def tables(self) -> list[AnyTable[Mode]]:
        """Open every table on the server, each as the handle of its kind."""
        return [self._handle(description) for description in await self._descriptions()]

    @call
    async def describe(self) -> list[TableDescription]:
        """Fetch every table's `config` and `stats` in one request."""
        return cast(list[TableDescription], await self._descriptions())

    def batch(self) -> Batch[Mode]:
        """Start a `Batch`, which sends the operations in its `with` block as one request."""
        return Batch(self._session)

    @call
    async def finish_writes(self) -> None:
        """Complete the writes that Ctrl-C or a cancellation left on only some servers.

        Raises:
            Unavailable: A server still does not answer. Call this again later.
        """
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
    """A connection to a server or a cluster.

    Threads may share a client, and it survives a fork. It retries lost requests, and a retried
    write counts once. As a context manager, it closes on exit.

    Example:
        ```python
        with ps.Client("http://127.0.0.1:8000") as client:
            items = client.sparse_table("items", dim=2, optimizer={"type": "sgd", "lr": 0.1})
            items.push([7], [[1.0, -1.0]])
            print(items.pull([7]))
        ```
    """

    _mode = Blocking


class AsyncClient(_BaseClient[Awaiting]):
    """`Client` for asyncio. It takes the same arguments and has the same calls.

    Await every call that may reach the server, also on its tables and communicators. `batch()` and
    `communicator()` are not awaited: enter them with `async with`.

    Example:
        ```python
        import asyncio

        async def main():
            async with ps.AsyncClient("http://127.0.0.1:8000") as client:
                items = await client.sparse_table("items", dim=2, optimizer={"type": "sgd"})
                print(await items.pull([7]))

        asyncio.run(main())
        ```
    """

    _mode = Awaiting
