"""The blocking client and the async one."""

from typing import Any, Generic, Self

import httpx

from ._batch import Batch
from ._dense import DenseTable
from ._modes import Awaiting, Blocking, Mode, call
from ._session import Session
from ._sparse import SparseTable
from ._table import Table, table_path
from ._wire import Message

_HANDLES: dict[str, type[Table[Any]]] = {"dense": DenseTable, "sparse": SparseTable}


class _Calls(Generic[Mode]):
    _mode: type[Mode]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        worker: int | None = None,
        token: str | None = None,
        timeout: float = 60.0,
        connect_timeout: float = 3.0,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
    ) -> None:
        """Nothing is sent until the first call.

        worker: this trainer's number.
        token: by default, the variable PARAMSERVER_TOKEN.
        timeout: seconds a call may take, retries included.
        connect_timeout: seconds to keep trying a server that has never answered.
        transport: any httpx transport, in place of the built-in one.
        """
        self.worker = worker
        self._session: Session[Mode] = Session(
            self._mode,
            url,
            token=token,
            timeout=timeout,
            connect_timeout=connect_timeout,
            transport=transport,
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @property
    def url(self) -> str:
        return self._session.url

    @call
    async def info(self) -> Message:
        """The server's version and limits."""
        return await self._session.request("GET", "/v1/info")

    @call
    async def dense_table(self, /, name: str, **config: Any) -> DenseTable[Mode]:
        """Create a dense table, or open it if it was created with the same config."""
        return DenseTable(self._session, await self._create(name, "dense", config), self.worker)

    @call
    async def sparse_table(self, /, name: str, **config: Any) -> SparseTable[Mode]:
        """Create a sparse table, or open it if it was created with the same config."""
        return SparseTable(self._session, await self._create(name, "sparse", config), self.worker)

    @call
    async def table(self, name: str) -> Any:
        """An existing table, as the handle of its kind."""
        return self._handle(await self._session.request("GET", table_path(name)))

    @call
    async def tables(self) -> list[Any]:
        """Every table, as the handle of its kind."""
        listing = await self._session.request("GET", "/v1/tables")
        return [self._handle(description) for description in listing["tables"]]

    def batch(self) -> Batch[Mode]:
        """A context manager that sends the operations in its block as one request."""
        return Batch(self._session)

    @call
    async def close(self) -> None:
        """Close the connections. The tables stay on the server."""
        await self._session.close()

    async def _create(self, name: str, kind: str, config: Message) -> Message:
        config = {"name": name, "kind": kind, **config}
        return await self._session.request("POST", "/v1/tables", config, writes=True)

    def _handle(self, description: Message) -> Table[Mode]:
        handle = _HANDLES.get(description["config"]["kind"], Table)
        return handle(self._session, description, self.worker)


class Client(_Calls[Blocking]):
    """A connection to a server. Threads may share it, and it survives a fork."""

    _mode = Blocking

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Calls[Awaiting]):
    """`Client` for asyncio: the same calls, awaited."""

    _mode = Awaiting

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
