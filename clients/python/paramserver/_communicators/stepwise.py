"""Half-async and sync modes: each step waits for the server, and in sync for the other workers."""

import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, cast

from .._modes import Mode
from .._session import Session
from .._tables.operation import Operation
from .._tables.sparse import SparseTable
from ..protocol.arrays import Floats
from ..protocol.errors import (
    BarrierTimeout,
    Conflict,
    EpochWarning,
    Error,
    InvalidInput,
    TooLarge,
    Unavailable,
)
from ..protocol.groups import row_spans
from ..protocol.wire import Message
from . import outbox
from .merging import Merging
from .outbox import Handle, Queued
from .run import Run
from .team import Team


class Stepwise(Merging[Mode]):
    _barrier_takes_pulls = False

    def __init__(
        self, session: Session[Any], team: Team, threads: int, barrier: Message | None
    ) -> None:
        super().__init__(session, team)
        self._threads = threads
        self._barrier_config = barrier
        self._run: Run[Mode] | None = None

    def _reset(self) -> None:
        super()._reset()
        self._pulls_to_prefetch: list[Queued] = []
        self._arrived = 0
        self._step_done: Future[None] = Future()
        # In sync mode, of the open round:
        self._sent: list[Queued] = []
        self._epochs_read: set[tuple[str, str]] = set()  # the weights that its gradients are for
        self._prefetched_in: dict[str, str] = {}  # epochs, by table
        self._may_have_arrived = False

    async def _open(self, handle: type[Handle], name: str, kind: str, config: Message) -> Handle:
        if self._barrier_config is None:
            return await super()._open(handle, name, kind, config)
        if self._run is None:
            features = await self._session.features()
            self._barrier_takes_pulls = "reads_after_barrier" in features
            await (run := Run(self._session, self._barrier_config)).join()
            self._run = run
            self._team = Team(self._team.workers, run.barrier.config["timeout"], run.barrier)
        config = config | {"mode": "sync", "barrier": self._run.name}
        table = await super()._open(handle, name, kind, config)
        self._run.add(table, kind, config)
        return table

    async def _pull(self, table: Handle, op: Operation[Floats]) -> Floats:
        rows = await super()._pull(table, op)
        self._note_reads([(table, op)])
        return rows

    async def _pull_all(self, wanted: Sequence[tuple[Handle, Operation[Floats]]]) -> list[Floats]:
        rows = await super()._pull_all(wanted)
        self._note_reads(wanted)
        return rows

    def _take_prefetched(self, table: Handle, op: Operation[Floats]) -> "Future[Floats] | None":
        rows = super()._take_prefetched(table, op)
        if self._run is not None and rows is not None:
            self._epochs_read |= {(t.name, self._prefetched_in[t.name]) for t in _tables(table, op)}
        elif self._run is not None and op.name == "pull_dense" and op.fields.keys() <= {"layout"}:
            self._epochs_read -= {each for each in self._epochs_read if each[0] == table.name}
        return rows

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        with self._lock:
            self._pulls_to_prefetch.append(Queued(table, op, Future()))

    async def _step(self) -> None:
        """The last of this trainer's threads to arrive does the work for all of them."""
        with self._lock:
            self._arrived += 1
            last, done = self._arrived == self._threads, self._step_done
            if last:
                self._arrived, self._step_done = 0, Future()
        if not last:
            await self._wait_for_threads(done)
            return
        try:
            await self._exchange()
        except BaseException as error:
            done.set_exception(error)
            raise
        done.set_result(None)

    async def _wait_for_threads(self, done: Future[None]) -> None:
        try:
            await self._mode.wait(done, self._session.timeout)
        except TimeoutError:
            with self._lock:
                if done is self._step_done:
                    arrived, self._arrived = self._arrived, self._arrived - 1
                    raise Error(
                        f"only {arrived} of {self._threads} threads called step() within "
                        f"{self._session.timeout:g} s; each must call it as often as the others"
                    ) from None
            await self._mode.wait(done)  # All threads arrived; the request is in flight.

    async def _exchange(self) -> None:
        with self._lock:
            pulls, self._pulls_to_prefetch = self._pulls_to_prefetch, []
            self._prefetched.clear()
        if self._run is not None:
            await self._send_to_round(self._run, arrive=True, pulls=pulls)
        unanswered = [item for item in pulls if not (item.rows and item.rows.done())]
        await self._send(self._take_pushes() + unanswered)
        with self._lock:
            self._prefetched_in = {t.name: t._epoch for item in pulls for t in _tables(*item[:2])}
            self._prefetched.extend(pulls)

    async def _flush(self) -> None:
        with self._lock:
            self._prefetched.clear()
        if self._run is not None:
            await self._send_to_round(self._run, arrive=False)
        else:
            await self._send(self._take_pushes())

    async def _finish(self, failed: bool) -> None:
        is_done = False
        try:
            if not failed:
                await self._flush()
                if self._run is not None and self._sent:  # Leaving would discard them.
                    await self._send_to_round(self._run, arrive=True)
                is_done = True
        finally:
            if self._run is not None:
                await self._run.barrier._leave(self._session.worker, is_done)

    async def _send_to_round(
        self, run: Run[Mode], arrive: bool, pulls: Sequence[Queued] = ()
    ) -> None:
        while True:
            try:
                if self._may_have_arrived and self._pushes:  # These are for the round after.
                    await self._arrive(run)
                pushes = self._take_pushes()
                self._sent += [
                    item for item in pushes if item.op.fields.keys() & {"grads", "round"}
                ]
                await self._send(pushes + await _prefetches(pulls))
                if arrive:
                    await self._arrive(run, pulls)
                return
            except Conflict as error:
                if (reason := await run.rejoin(error)) is None:
                    if not isinstance(error, BarrierTimeout):
                        self._sent = []
                    raise
                self._start_round_again(run, reason)

    async def _arrive(self, run: Run[Mode], pulls: Sequence[Queued] = ()) -> None:
        """Finish the round. The pulls are answered too, if they can travel with that call."""
        self._may_have_arrived = True
        arrival = await run.barrier._arrival(brief=True)
        try:
            if not await self._try_with_pulls(run, arrival, pulls):
                await run.barrier._run(arrival)
        except Conflict:
            self._may_have_arrived = False
            raise
        finally:
            if run.barrier.round != arrival.fields["round"]:  # even if reading the rows raised
                self._sent, self._epochs_read, self._may_have_arrived = [], set(), False

    async def _try_with_pulls(
        self, run: Run[Mode], arrival: Operation[Any], pulls: Sequence[Queued]
    ) -> bool:
        """False if each must go by itself, which also tells which of them a refusal was for."""
        # A cluster's pulls go straight to each server, and not through the lead.
        if not (pulls and self._barrier_takes_pulls) or self._session.servers.is_cluster:
            return False
        size = sum(item.table._reply_size(item.op) for item in pulls)
        if size > (await self._session.limits())["max_reply_size"]:
            return False
        try:
            await outbox.send(self._session, [Queued(cast(Handle, run.barrier), arrival), *pulls])
        except Unavailable:
            raise
        except Error as error:
            if not isinstance(error, InvalidInput | TooLarge) and "arrived" not in error.problem:
                raise
            if error.code == "limit_exceeded":  # It would be so at every step.
                self._barrier_takes_pulls = False
            return False
        return True

    def _start_round_again(self, run: Run[Mode], reason: str) -> None:
        is_stale = not self._epochs_read <= run.epochs.items()
        with self._lock:
            self._pushes = [] if is_stale else self._sent + self._pushes
        self._sent, self._epochs_read, self._may_have_arrived = [], set(), False
        self._outbox.clear()
        dropped = "; this step's gradients were for the old weights, and are dropped" * is_stale
        warnings.warn(
            f"{reason}, so worker {self._session.worker} has joined {run.name!r} again{dropped}",
            EpochWarning,
            stacklevel=2,
        )

    def _note_reads(self, pulls: Iterable[tuple[Handle, Operation[Any]]]) -> None:
        if self._run is not None:
            tables = (each for pull in pulls for each in _tables(*pull))
            self._epochs_read.update((table.name, table._epoch) for table in tables)


def _tables(table: Handle, op: Operation[Any]) -> Sequence[Handle]:
    return op.group or [table]


async def _prefetches(pulls: Sequence[Queued]) -> list[Queued]:
    """These pulls wait for the round to close. Tables on disk can read their rows meanwhile."""
    hints = []
    for table, op, *_ in pulls:
        if op.name == "pull_sparse":
            ids = op.fields["ids"]
            spans = row_spans(op.fields.get("lengths", [len(ids)]), None)
            for each, span in zip(op.group or [table], spans, strict=True):
                if isinstance(each, SparseTable) and each._is_on_disk:
                    hints += [Queued(each, hint) for hint in await each._prefetches(ids[span])]
    return hints
