"""The calls that every mode has."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from typing import Any, Generic, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _copies
from .._modes import Closing, Mode, call
from .._session import Session
from .._tables.base import Operation
from .._tables.dense import DenseTable
from .._tables.options import DensePushOptions, SparsePullOptions, SparsePushOptions
from .._tables.sparse import SparseTable
from ..protocol.arrays import Floats
from ..protocol.bags import check_bags
from ..protocol.errors import Error
from ..protocol.wire import Message
from ..transport.io import Awaiting, Blocking
from .modes import open_in_mode
from .outbox import Handle as Handle
from .outbox import Outbox


class Parameters(Generic[Mode]):
    """A table, reached through a communicator. Calls take the arguments of `table`'s own."""

    def __init__(self, communicator: "Communicator[Mode]", table: Handle) -> None:
        self._communicator: Communicator[Mode] = communicator
        self._mode: type[Mode] = communicator._mode
        self.table: Any = table

    @overload
    def pull(self: "Parameters[Blocking]", /, name: str | None = None) -> Floats: ...
    @overload
    def pull(
        self: "Parameters[Blocking]", /, ids: ArrayLike, **options: Unpack[SparsePullOptions]
    ) -> Floats: ...
    @overload
    def pull(
        self: "Parameters[Awaiting]", /, name: str | None = None
    ) -> Coroutine[Any, Any, Floats]: ...
    @overload
    def pull(
        self: "Parameters[Awaiting]", /, ids: ArrayLike, **options: Unpack[SparsePullOptions]
    ) -> Coroutine[Any, Any, Floats]: ...
    def pull(self, /, *args: Any, **options: Any) -> Any:
        """The weights to compute with."""
        return self._mode.drive(self._pull(*args, **options))

    @overload
    def prefetch(self: "Parameters[Blocking]", /, name: str | None = None) -> None: ...
    @overload
    def prefetch(
        self: "Parameters[Blocking]", /, ids: ArrayLike, **options: Unpack[SparsePullOptions]
    ) -> None: ...
    @overload
    def prefetch(
        self: "Parameters[Awaiting]", /, name: str | None = None
    ) -> Coroutine[Any, Any, None]: ...
    @overload
    def prefetch(
        self: "Parameters[Awaiting]", /, ids: ArrayLike, **options: Unpack[SparsePullOptions]
    ) -> Coroutine[Any, Any, None]: ...
    def prefetch(self, /, *args: Any, **options: Any) -> Any:
        """Announce a `pull` that will follow the next `step`, so that it need not wait."""
        return self._mode.drive(self._prefetch(*args, **options))

    @overload
    def push(
        self: "Parameters[Blocking]", /, grads: ArrayLike, **options: Unpack[DensePushOptions]
    ) -> None: ...
    @overload
    def push(
        self: "Parameters[Blocking]",
        /,
        ids: ArrayLike,
        grads: ArrayLike,
        **options: Unpack[SparsePushOptions],
    ) -> None: ...
    @overload
    def push(
        self: "Parameters[Awaiting]", /, grads: ArrayLike, **options: Unpack[DensePushOptions]
    ) -> Coroutine[Any, Any, None]: ...
    @overload
    def push(
        self: "Parameters[Awaiting]",
        /,
        ids: ArrayLike,
        grads: ArrayLike,
        **options: Unpack[SparsePushOptions],
    ) -> Coroutine[Any, Any, None]: ...
    def push(self, /, *args: Any, **options: Any) -> Any:
        """Add gradients to this step. They are checked and copied at once."""
        return self._mode.drive(self._push(*args, **options))

    async def _pull(self, /, *args: Any, **options: Any) -> Floats:
        self._communicator._check()
        return await self._communicator._pull(self.table, self.table._pull(*args, **options))

    async def _prefetch(self, /, *args: Any, **options: Any) -> None:
        self._communicator._check()
        await self._communicator._prefetch(self.table, _copied(self.table._pull(*args, **options)))

    async def _push(self, /, *args: Any, **options: Any) -> None:
        self._communicator._check()
        op = self.table._push(*args, **options)
        check_bags(op.fields)
        for name, value in op.fields.items():
            if isinstance(value, np.ndarray) and value.dtype == np.float32:
                self.table._check_magnitudes(name, value)
        if op.fields.get("ids", op.fields["grads"]).size:
            await self._communicator._push(self.table, _copied(op))


def _copied(op: Operation[Any]) -> Operation[Any]:
    for name, value in op.fields.items():
        if isinstance(value, np.ndarray):
            op.fields[name] = value.copy()
    return op


class Communicator(Closing[Mode], ABC):
    """Made by `Client.communicator`. As a context manager, it closes on exit."""

    def __init__(self, session: Session[Any]) -> None:
        self._session: Session[Mode] = session
        self._mode: type[Mode] = session.mode
        self._closed = False
        self._reset()
        _INSTANCES.add(self)

    @call
    async def dense_table(self, /, name: str, **config: Any) -> Parameters[Mode]:
        """Create or open a dense table, with what this mode needs added to its config."""
        return Parameters(self, await self._open(DenseTable, name, "dense", config))

    @call
    async def sparse_table(self, /, name: str, **config: Any) -> Parameters[Mode]:
        """Create or open a sparse table, with what this mode needs added to its config."""
        return Parameters(self, await self._open(SparseTable, name, "sparse", config))

    @call
    async def step(self) -> None:
        """End a training step. Its pushes are merged and sent, or queued in async mode."""
        self._check()
        await self._step()

    @call
    async def flush(self) -> None:
        """Return once the server has all that was pushed. In sync mode it is held for the round."""
        self._check()
        _copies.before_flush(self)
        await self._flush()

    @call
    async def close(self) -> None:
        """Send what is left. In sync mode, leave the barrier."""
        await self._exit(failed=False)

    async def _exit(self, failed: bool) -> None:
        if self._closed:
            return
        try:
            if not failed:
                _copies.before_flush(self)
        finally:
            self._closed = True
            try:
                await self._finish(failed)
            except Error:
                if not failed:  # Do not hide the error that ended the block.
                    raise

    def _check(self) -> None:
        if self._closed:
            raise Error("this communicator is closed")

    async def _open(self, handle: type[Handle], name: str, kind: str, config: Message) -> Handle:
        table = handle(self._session, await open_in_mode(self._session, name, kind, config))
        if table.config["mode"] == "async":
            self._outbox.opened[table] = table._epoch
        return table

    def _rate(self, table: Handle) -> float:
        """The learning rate that the table was opened with."""
        lr: float = table.config["optimizer"]["lr"]
        return lr

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        return None

    async def _pull_all(self, wanted: Sequence[tuple[Handle, Operation[Floats]]]) -> list[Floats]:
        return [await self._pull(table, op) for table, op in wanted]

    async def _finish(self, failed: bool) -> None:
        await self._flush()

    def _reset(self) -> None:
        """Drop unsent work. It runs at creation, and after a fork, since the parent sends it."""
        self._outbox = Outbox(self._session)

    @abstractmethod
    async def _pull(self, table: Handle, op: Operation[Floats]) -> Floats: ...

    @abstractmethod
    async def _push(self, table: Handle, op: Operation[None]) -> None: ...

    @abstractmethod
    async def _step(self) -> None: ...

    @abstractmethod
    async def _flush(self) -> None: ...


_INSTANCES: weakref.WeakSet[Communicator[Any]] = weakref.WeakSet()


def _reset_all() -> None:
    for communicator in _INSTANCES:
        communicator._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
