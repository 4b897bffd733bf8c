"""Several operations in one round trip."""

from typing import Any, Generic, Self, TypeVar

from numpy.typing import ArrayLike

from ._arrays import Floats
from ._dense import DenseTable
from ._errors import Error, InvalidInput
from ._modes import Awaiting, Blocking, Mode
from ._session import Session
from ._sparse import SparseTable
from ._table import Op, Table

T = TypeVar("T")


class Pending(Generic[T]):
    """The result of an operation in a batch."""

    def __init__(self) -> None:
        self._results: list[T] = []

    def result(self) -> T:
        if not self._results:
            raise Error("no result yet: a batch is sent when its `with` block ends without error")
        return self._results[0]


class Batch(Generic[Mode]):
    """Collects operations, and sends them when its block ends: all are applied, or none.

    Each method takes a table, then the arguments of that table's method of the same name.
    Arrays are not copied, so leave them unchanged until the block ends.
    """

    def __init__(self, session: Session[Mode]) -> None:
        self._session: Session[Mode] = session
        self._queued: list[tuple[Table[Mode], Op[Any], Pending[Any]]] | None = None

    def pull(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[Floats]:
        return self._add(table, table._pull(*args, **options))

    def push(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[None]:
        return self._add(table, table._push(*args, **options))

    def assign(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[bool]:
        return self._add(table, table._assign(*args, **options))

    def delete(self, table: SparseTable[Mode], ids: ArrayLike) -> Pending[int]:
        return self._add(table, table._delete(ids))

    def __enter__(self: "Batch[Blocking]") -> "Batch[Blocking]":
        if self._session.mode is not Blocking:
            raise TypeError("an AsyncClient's batch needs `async with`")
        return self._open()

    def __exit__(self, failure: object, *_: object) -> None:
        Blocking.drive(self._close(send=failure is None))

    async def __aenter__(self: "Batch[Awaiting]") -> "Batch[Awaiting]":
        return self._open()

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self._close(send=failure is None)

    def _open(self) -> Self:
        self._queued = []
        return self

    def _add(self, table: Table[Mode], op: Op[T]) -> Pending[T]:
        if self._queued is None:
            raise Error("a batch takes operations only inside `with client.batch() as batch:`")
        if table._session.url != self._session.url:
            raise InvalidInput(f"{table!r} is not on this batch's server, {self._session.url}")
        pending: Pending[T] = Pending()
        self._queued.append((table, op, pending))
        return pending

    async def _close(self, send: bool) -> None:
        queued, self._queued = self._queued, None
        if not (send and queued):
            return
        ops = [{"table": table.name, "op": op.name, **op.fields} for table, op, _ in queued]
        writes = any(op.writes for _, op, _ in queued)
        reply = await self._session.request(
            "POST", "/v1/batch", {"ops": ops}, writes=writes, binary=True
        )
        for (table, op, pending), result in zip(queued, reply["results"], strict=True):
            pending._results.append(table._read(op, result))
