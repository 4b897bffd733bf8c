"""Several operations in one round trip."""

from typing import Any, Generic, Self, TypeVar, Unpack, overload

from numpy.typing import ArrayLike

from .._arrays import KeysLike
from .._modes import Closing, Mode
from .._session import Session
from ..protocol.arrays import Floats
from ..protocol.errors import Error, InvalidInput
from .base import Table
from .dense import DenseTable
from .global_step import GlobalStep, Progress
from .operation import Operation
from .options import DensePushOptions, SparsePullOptions, SparsePushOptions
from .sending import send_batch
from .sparse import Deleted, SparseTable

T = TypeVar("T")


class Pending(Generic[T]):
    """The future result of an operation in a batch. Read it after the batch's block."""

    _results: tuple[T, ...] = ()

    def result(self) -> T:
        """Return what the table's own method would have returned.

        Raises:
            Error: The batch has not been sent, or it failed.
        """
        if not self._results:
            raise Error("no result yet: a batch is sent when its `with` block ends without error")
        return self._results[0]


class Batch(Closing[Mode]):
    """Several operations in one round trip. Get one from `Client.batch`.

    The operations are sent when the `with` block ends, and run in order. A server applies all of
    them or none. Nothing is sent if the block raises.

    Each method takes a table, then the arguments of that table's method of the same name. Arrays
    are not copied, so leave them unchanged until the block ends.

    Example:
        ```python
        items = client.sparse_table("items", dim=2, optimizer={"type": "sgd"})
        with client.batch() as batch:
            batch.push(items, [1, 2], [[1, 0], [0, 1]])
            upcoming = batch.pull(items, [2, 3])
        rows = upcoming.result()
        ```
    """

    def __init__(self, session: Session[Mode]) -> None:
        self._session: Session[Mode] = session
        self._mode = session.mode
        self._queued: list[tuple[Table[Mode], Operation[Any]]] | None = None
        self._pending: list[Pending[Any]] = []

    @overload
    def pull(self, table: DenseTable[Mode], name: str | None = None) -> Pending[Floats]: ...
    @overload
    def pull(
        self,
        table: SparseTable[Mode],
        ids: ArrayLike | None = None,
        **options: Unpack[SparsePullOptions],
    ) -> Pending[Floats]: ...
    def pull(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[Floats]:
        """Queue a pull from a dense or a sparse table. It sees the writes queued before it.

        Returns:
            The weights, once the batch has been sent.
        """
        return self._add(table, table._pull(*args, **options))

    @overload
    def push(
        self, table: DenseTable[Mode], grads: ArrayLike, **options: Unpack[DensePushOptions]
    ) -> Pending[None]: ...
    @overload
    def push(
        self,
        table: SparseTable[Mode],
        ids: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        **options: Unpack[SparsePushOptions],
    ) -> Pending[None]: ...
    def push(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[None]:
        """Queue a push of gradients to a dense or a sparse table.

        Raises:
            InvalidInput: The gradients have the wrong shape. Their values are checked later, by the
                server.
        """
        return self._add(table, table._push(*args, **options))

    @overload
    def assign(
        self,
        table: DenseTable[Mode],
        values: ArrayLike,
        *,
        name: str | None = None,
        if_unset: bool = False,
    ) -> Pending[bool]: ...
    @overload
    def assign(
        self,
        table: SparseTable[Mode],
        ids: ArrayLike | None = None,
        values: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        if_unset: bool = False,
        state: ArrayLike | None = None,
    ) -> Pending[bool]: ...
    def assign(
        self, table: DenseTable[Mode] | SparseTable[Mode], *args: Any, **options: Any
    ) -> Pending[bool]:
        """Queue the setting of weights. Unlike a table's own `assign`, it is never split.

        Returns:
            Whether the weights were set, once the batch has been sent.
        """
        return self._add(table, table._assign(*args, **options))

    def delete(
        self,
        table: SparseTable[Mode],
        ids: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        purge: bool = False,
    ) -> Pending[Deleted]:
        """Queue the removal of rows from a sparse table. Purges in a batch share one snapshot.

        Returns:
            The number of rows that were removed, once the batch has been sent.
        """
        return self._add(table, table._delete(ids, purge, keys))

    def prefetch(
        self,
        table: SparseTable[Mode],
        ids: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
    ) -> None:
        """Queue a hint to read rows from disk. For a table in memory it queues nothing."""
        op = table._prefetch(table._named(ids, keys)[0]["ids"])
        if table._is_on_disk:
            self._add(table, op)

    def advance(self, table: GlobalStep[Mode], steps: int = 1) -> Pending[Progress]:
        """Queue an addition to a global step, so that it counts together with the pushes.

        Returns:
            The new count and the schedule's factor, once the batch has been sent.
        """
        return self._add(table, table._advance(steps))

    def __enter__(self) -> Self:
        self._queued, self._pending = [], []
        return super().__enter__()

    async def __aenter__(self) -> Self:
        self._queued, self._pending = [], []
        return self

    def _add(self, table: Table[Mode], op: Operation[T]) -> Pending[T]:
        if self._queued is None:
            raise Error("a batch takes operations only inside `with client.batch() as batch:`")
        if table._session.url != self._session.url:
            raise InvalidInput(f"{table!r} is not on this batch's server, {self._session.url}")
        pending: Pending[T] = Pending()
        self._queued.append((table, op))
        self._pending.append(pending)
        return pending

    async def _exit(self, failed: bool) -> None:
        queued, self._queued = self._queued, None
        waiting, self._pending = self._pending, []
        if failed or not queued:
            return
        for pending, result in zip(waiting, await send_batch(self._session, queued), strict=True):
            pending._results = (result,)
