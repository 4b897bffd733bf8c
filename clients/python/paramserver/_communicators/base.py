"""The calls that every mode has."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from typing import Any, Generic, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _copies
from .._modes import Closing, Mode, call
from .._session import Session
from .._tables.dense import DenseTable
from .._tables.operation import Operation
from .._tables.options import DensePushOptions, SparsePullOptions, SparsePushOptions
from .._tables.sparse import SparseTable
from .._types import CheckpointInfo
from ..protocol.arrays import Floats
from ..protocol.bags import check_bags
from ..protocol.errors import Error
from ..protocol.wire import Message
from ..transport.io import Awaiting, Blocking
from .checkpoint import save_together
from .modes import open_in_mode
from .outbox import Handle as Handle
from .outbox import Outbox
from .team import Team


class Parameters(Generic[Mode]):
    """A dense or a sparse table, reached through a communicator.

    Each call takes the arguments of the table's own `pull` or `push`, such as `keys` in place of
    `ids`.

    Attributes:
        table: The table's ordinary handle, for calls such as `stats` and `assign`.
    """

    def __init__(self, communicator: "Communicator[Mode]", table: Handle) -> None:
        self._communicator: Communicator[Mode] = communicator
        self._mode: type[Mode] = communicator._mode
        self.table: Any = table

    @overload
    def pull(self: "Parameters[Blocking]", /, name: str | None = None) -> Floats: ...
    @overload
    def pull(
        self: "Parameters[Blocking]",
        /,
        ids: ArrayLike | None = None,
        **options: Unpack[SparsePullOptions],
    ) -> Floats: ...
    @overload
    def pull(
        self: "Parameters[Awaiting]", /, name: str | None = None
    ) -> Coroutine[Any, Any, Floats]: ...
    @overload
    def pull(
        self: "Parameters[Awaiting]",
        /,
        ids: ArrayLike | None = None,
        **options: Unpack[SparsePullOptions],
    ) -> Coroutine[Any, Any, Floats]: ...
    def pull(self, /, *args: Any, **options: Any) -> Any:
        """Get the weights to compute with: `pull(ids)` if sparse, and `pull()` if dense.

        A matching `prefetch` saves the request. In geo mode they are the trainer's own copy.

        Returns:
            A float32 array, shaped as by the table's own `pull`.
        """
        return self._mode.drive(self._pull(*args, **options))

    @overload
    def prefetch(self: "Parameters[Blocking]", /, name: str | None = None) -> None: ...
    @overload
    def prefetch(
        self: "Parameters[Blocking]",
        /,
        ids: ArrayLike | None = None,
        **options: Unpack[SparsePullOptions],
    ) -> None: ...
    @overload
    def prefetch(
        self: "Parameters[Awaiting]", /, name: str | None = None
    ) -> Coroutine[Any, Any, None]: ...
    @overload
    def prefetch(
        self: "Parameters[Awaiting]",
        /,
        ids: ArrayLike | None = None,
        **options: Unpack[SparsePullOptions],
    ) -> Coroutine[Any, Any, None]: ...
    def prefetch(self, /, *args: Any, **options: Any) -> Any:
        """Announce a `pull` that will follow the next `step`, so that it need not wait.

        Give it the arguments that the pull will have. It serves only that one step, and `flush`
        drops it. In async mode its rows may miss this step's pushes. In geo mode it only has a
        table on disk read the rows that this trainer lacks.
        """
        return self._mode.drive(self._prefetch(*args, **options))

    @overload
    def push(
        self: "Parameters[Blocking]", /, grads: ArrayLike, **options: Unpack[DensePushOptions]
    ) -> None: ...
    @overload
    def push(
        self: "Parameters[Blocking]",
        /,
        ids: ArrayLike | None = None,
        grads: ArrayLike | None = None,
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
        ids: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        **options: Unpack[SparsePushOptions],
    ) -> Coroutine[Any, Any, None]: ...
    def push(self, /, *args: Any, **options: Any) -> Any:
        """Add gradients to this step: `push(ids, grads)` if sparse, and `push(grads)` if dense.

        They are checked and copied at once, so you may reuse the arrays. `Communicator.step` sends
        them.

        Raises:
            InvalidInput: The gradients have the wrong shape, or a value that is not finite or is
                beyond ±1e15.
        """
        return self._mode.drive(self._push(*args, **options))

    async def _pull(self, /, *args: Any, **options: Any) -> Floats:
        self._communicator._check()
        return await self._communicator._pull(self.table, self._pull_by_id(*args, **options))

    async def _prefetch(self, /, *args: Any, **options: Any) -> None:
        self._communicator._check()
        await self._communicator._prefetch(self.table, _copied(self._pull_by_id(*args, **options)))

    def _pull_by_id(self, /, *args: Any, **options: Any) -> Operation[Floats]:
        """A pull makes no row, so its keys need not travel. It matches a prefetch by its ids."""
        op: Operation[Floats] = self.table._pull(*args, **options)
        op.fields.pop("keys", None)
        return op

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
    """Sends a training loop's pulls and pushes in one mode. Get one from `Client.communicator`.

    The loop is the same in every mode. As a context manager, a communicator closes on exit.

    Example:
        ```python
        with client.communicator("async") as server:
            items = server.sparse_table("items", dim=16, optimizer={"type": "adagrad"})
            for ids in [[1, 2], [2, 3]]:
                rows = items.pull(ids)
                items.push(ids, 2 * rows)  # the gradient of your loss
                server.step()
        ```
    """

    def __init__(self, session: Session[Any], team: Team) -> None:
        self._session: Session[Mode] = session
        self._team = team
        self._mode: type[Mode] = session.mode
        self._closed = False
        self._reset()
        _INSTANCES.add(self)

    @call
    async def dense_table(self, /, name: str, **config: Any) -> Parameters[Mode]:
        """Create or open a dense table, set up for this communicator's mode.

        It takes the arguments of `Client.dense_table`, and adds those that the mode needs.

        Raises:
            Conflict: The table exists with another config, or another job's run is using it.
        """
        return Parameters(self, await self._open(DenseTable, name, "dense", config))

    @call
    async def sparse_table(self, /, name: str, **config: Any) -> Parameters[Mode]:
        """Create or open a sparse table, set up for this communicator's mode.

        It takes the arguments of `Client.sparse_table`, and adds those that the mode needs.

        Raises:
            Conflict: The table exists with another config, or another job's run is using it.
        """
        return Parameters(self, await self._open(SparseTable, name, "sparse", config))

    @call
    async def step(self) -> None:
        """End a training step, and send its pushes as the mode says.

        Async mode queues them, and waits only if the queue is full. Half-async mode waits for the
        server. Sync mode also waits for the round to close. Geo mode counts the step, and exchanges
        changes when that is due.

        Raises:
            Unavailable: The server did not answer in time. No push is lost: the next `step`,
                `flush` or `close` sends it, exactly once.
            BarrierTimeout: In sync mode, some workers did not arrive in time.
        """
        self._check()
        await self._step()

    @call
    async def flush(self) -> None:
        """Wait until the server has all that was pushed, as before saving a checkpoint.

        In sync mode the server still holds those pushes until the round closes.
        """
        self._check()
        _copies.before_flush(self)
        await self._flush()

    @call
    async def checkpoint(
        self, /, name: str, *, meta: Any = None, timeout: float | None = None, **options: Any
    ) -> CheckpointInfo:
        """Save one checkpoint with all the other workers, who each call this at the same step.

        It flushes, waits for the communicator's `workers`, and returns once the checkpoint is
        saved. If the save fails, every worker raises its error. It counts no step and no round.

        Args:
            name: The checkpoint's name, the same on every worker.
            meta: This worker's own JSON, such as its place in the data. A load gives
                `{"workers": {"0": meta, ...}}`.
            timeout: Seconds to wait for a worker that is silent. The save itself may take longer.
                The default is the `timeout` in the communicator's `barrier`, or 600.
            **options: Those of `Client.save_checkpoint`, such as `base` and `pin`. By default
                `tables` are those that the workers' clients have declared or trained.

        Raises:
            BarrierTimeout: Some workers did not call in time.
            Conflict: A checkpoint has this name already.

        Example:
            ```python
            with client.communicator("async", workers=1) as server:
                server.sparse_table("items", dim=16, optimizer={"type": "adagrad"})
                server.checkpoint("step-500", meta={"line": 120_000})
            assert client.load_checkpoint("step-500") == {"workers": {"0": {"line": 120_000}}}
            ```
        """
        Communicator._check(self)  # A background error waits, so that all workers hear of it.
        fields = {"name": name, "meta": meta, **options}
        saved = await save_together(self._session, self._team, self._before_save, fields, timeout)
        return cast(CheckpointInfo, saved)

    @call
    async def close(self) -> None:
        """Send what is left, and in sync mode leave the barrier. The client stays open."""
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

    async def _before_save(self) -> None:
        self._check()
        for copy in _copies.alive():
            copy.before_save(self._session.url)
        await self._flush()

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
