"""The handle of a barrier."""

from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from .._modes import Closing, Mode, call
from .._session import Session
from .._types import BarrierConfig, BarrierStats
from ..protocol.errors import Conflict, Error
from ..protocol.splitting import to_every_server
from ..protocol.wire import Message
from .base import Table
from .catalog import create, join, joined
from .operation import Operation, no_result, without_none


class Round(NamedTuple):
    """What `Barrier.wait` returns.

    Attributes:
        round: The round that this worker has finished, counted from 0.
        workers: The workers that took part in it.
    """

    round: int
    workers: list[int]


class Barrier(Table[Mode], Closing[Mode]):
    """Keeps workers in step: each round closes when every member has arrived.

    The sync tables that name the barrier then apply the round's pushes. As a context manager, a
    barrier leaves on exit. A communicator in sync mode does all this for you.

    Example:
        ```python
        client = ps.Client("http://127.0.0.1:8000", worker=0)
        with client, client.barrier("round", workers=1) as barrier:
            tower = client.dense_table(
                "tower", size=2, optimizer={"type": "sgd"}, mode="sync", barrier="round"
            )
            tower.push([1, -1])  # held
            barrier.wait()  # applied
        ```
    """

    config: BarrierConfig
    stats: "call[[], BarrierStats]"

    @property
    def round(self) -> int | None:
        """The round that this worker is in, once it has joined."""
        membership = self._session.memberships.get(self.name)
        return None if membership is None else membership.round

    @call
    async def wait(self) -> Round:
        """Finish this round, and wait until every member has. It is safe to call again.

        With `staleness`, it waits only if this worker would get too far ahead.

        Raises:
            BarrierTimeout: Some workers did not arrive in time. The round is still open.
            InvalidInput: The client has no `worker` number.
        """
        return await self._run(await self._arrival(brief=False))

    @call
    async def join(self) -> int:
        """Become a member, as after being dropped from a round.

        What this worker has pushed in the open round is discarded.

        Returns:
            The open round.

        Raises:
            InvalidInput: The client has no `worker` number.
        """
        return (await join(self._session, self.name)).round

    @call
    async def leave(self, worker: int | None = None) -> None:
        """Take a worker out, with its held pushes, so that the others do not wait for it.

        Args:
            worker: Whom to take out. The default is this client's worker.
        """
        await self._leave(self._session.worker if worker is None else worker)

    @call
    async def end_run(self) -> None:
        """Take every worker out, with its held pushes, so that a different job can start."""
        await self._run(Operation("end_run", {}, no_result, True, to_every_server))

    async def _arrival(self, brief: bool) -> Operation[Round]:
        """With `brief`, the reply may leave out the workers, who can be thousands."""
        membership = await joined(self._session, self.name)
        # No retry key: the server counts a repeated arrival once.
        fields = membership.fields(self._session.worker) | without_none(run=membership.run)
        if brief and membership.join is not None:  # The two fields came with the same release.
            fields["brief"] = True

        def read(reply: Message) -> Round:
            membership.round = reply["round"] + 1
            return Round(reply["round"], reply["workers"] or [])

        return Operation("barrier", fields, read, splitter=to_every_server)

    def _wait_seconds(self, op: Operation[Any]) -> float:
        return self.config["timeout"] if op.name == "barrier" else 0.0

    async def _leave(self, worker: int | None, finished: bool = False) -> None:
        membership = (
            self._session.memberships.get(self.name) if worker == self._session.worker else None
        )
        # The join number stops a replaced worker from removing its replacement.
        fields = without_none(worker=worker, join=membership and membership.join)
        if membership is not None and membership.run is not None:
            fields |= {"run": membership.run, "finished": finished}
        try:
            await self._run(Operation("leave", fields, no_result, True, to_every_server))
        except Conflict as error:
            if error.code not in ("not_member", "stale_join", "run_ended"):
                raise
        if membership is not None:
            membership.left = True

    async def _exit(self, failed: bool) -> None:
        if self._session.worker is not None:
            # Do not hide the error that ended the block behind one from leaving.
            with suppress(Error) if failed else nullcontext():
                await self._leave(self._session.worker)


async def open_barrier(session: Session[Mode], name: str, config: Message) -> Barrier[Mode]:
    barrier = Barrier(session, await create(session, name, "barrier", config))
    membership = session.memberships.get(name)
    # Joining again would discard what this worker has pushed in the round.
    is_member = membership and not membership.left and membership.epoch == barrier._epoch
    if session.worker is not None and not is_member:
        await join(session, name)
    return barrier
