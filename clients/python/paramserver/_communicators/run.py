"""A sync communicator's place in a run: joining it, leaving it, and noticing a rollback."""

from typing import Any, Generic

from .._modes import Mode
from .._session import Session
from .._tables.barrier import Barrier, open_barrier
from .._tables.catalog import create, join, path_of
from ..protocol.errors import Conflict
from ..protocol.wire import Message
from .modes import open_in_mode
from .outbox import Handle

_RUN_FIELDS = ("workers", "timeout", "on_timeout", "min_workers")
_OUT_OF_STEP = ("stale_round", "future_round", "not_member", "barrier_dropped", "run_ended")


class Run(Generic[Mode]):
    barrier: Barrier[Mode]

    def __init__(self, session: Session[Mode], config: Message) -> None:
        self._session: Session[Mode] = session
        self._config = dict(config)
        self.name: str = self._config.pop("name")
        self._tables: list[tuple[Handle, str, Message]] = []  # with its kind, and its config
        self.epochs: dict[str, str] = {}  # of the barrier and the tables, when they were opened

    async def join(self, again: bool = False) -> None:
        session, description = self._session, await self._open_barrier()
        self.epochs[self.name] = description["stats"]["epoch"]
        if session.worker is None or "run" not in description["stats"]:  # Release 0.1.0 has none.
            self.barrier = await open_barrier(session, self.name, self._config)
            return
        own, options = session.memberships.get(self.name), self._options()
        is_member = own and not own.left and own.run and own.run == description["stats"]["run"]
        # Joining again would discard what another communicator of this worker has pushed.
        if again or not is_member or options["workers"] != description["config"]["workers"]:
            await join(session, self.name, options)
            description = await self._describe(self.name)
        self.barrier = Barrier(session, description)

    def add(self, table: Handle, kind: str, config: Message) -> None:
        self._tables.append((table, kind, config))
        self.epochs[table.name] = table._epoch

    async def rejoin(self, error: Conflict) -> str | None:
        """Join again if the error comes of a rollback or a restarted run. Then gives the reason."""
        own = self._session.memberships.get(self.name)
        if error.code not in _OUT_OF_STEP or own is None or own.run is None:
            return None
        epochs = {name: (await self._describe(name))["stats"]["epoch"] for name in self.epochs}
        if epochs != self.epochs:
            reason = "a checkpoint was loaded"
        elif error.code == "run_ended" and error.problem.get("workers") == self._config["workers"]:
            reason = "the other workers began a new run"
        else:
            return None
        await self.join(again=True)
        for table, kind, config in self._tables:
            description = await open_in_mode(self._session, table.name, kind, config)
            table._take(description)
            self.epochs[table.name] = table._epoch = description["stats"]["epoch"]
        return reason

    async def _open_barrier(self) -> Message:
        try:
            return await create(self._session, self.name, "barrier", self._config)
        except Conflict as error:
            description = await self._describe(self.name)
            if error.problem.get("field") not in _RUN_FIELDS or "run" not in description["stats"]:
                raise
        current = {field: description["config"][field] for field in _RUN_FIELDS}
        return await create(self._session, self.name, "barrier", self._config | current)

    def _options(self) -> dict[str, Any]:
        return {field: self._config[field] for field in _RUN_FIELDS if field in self._config}

    async def _describe(self, name: str) -> Message:
        return await self._session.request("GET", path_of("tables", name))
