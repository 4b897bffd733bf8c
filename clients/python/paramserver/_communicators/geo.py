"""Geo mode: train on a local copy, and now and then average the changes through the server."""

from typing import Any

import numpy as np

from .._modes import Mode
from .._session import Session
from .._tables.catalog import create
from .._tables.dense import DenseTable
from .._tables.operation import Operation
from .._tables.sparse import SparseTable
from ..protocol.arrays import Floats, Ids
from ..protocol.bags import Bags, check_bags, not_padding
from ..protocol.errors import Conflict, InvalidInput, NotFound
from ..protocol.wire import Message
from .base import Communicator, Handle
from .outbox import Outbox, Queued
from .replica import Positions, Replica, local_rule
from .team import Team

_DENSE_ROW_ID = np.zeros(1, np.uint64)


class Geo(Communicator[Mode]):
    """For one thread or task at a time."""

    def __init__(self, session: Session[Any], team: Team, exchange_every: int) -> None:
        self._workers = team.workers
        self._exchange_every = exchange_every
        self._steps = 0
        self._replicas: dict[Handle, Replica] = {}
        self._cursors: dict[Handle, str] = {}
        super().__init__(session, team)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled no outbox, team or assigns."""
        added = {"_outbox": Outbox(state["_session"]), "_team": Team(state["_workers"])}
        vars(self).update(added | {"_assigns": {}} | state)

    def _reset(self) -> None:
        super()._reset()
        self._assigns: dict[tuple[Handle, int, int], Queued] = {}  # by table, start and length
        for replica in self._replicas.values():
            replica.take_deltas()

    async def _open(self, handle: type[Handle], name: str, kind: str, config: Message) -> Handle:
        rule = local_rule(config.get("optimizer"))
        if config.get("global_step"):
            raise InvalidInput("geo mode trains locally, where `global_step` has no effect")
        config = config | {"optimizer": {"type": "sum"}}
        if kind == "sparse":
            kind, config = "geo", config | {"workers": self._workers}
        table = handle(self._session, await create(self._session, name, kind, config))
        if isinstance(table, SparseTable):
            self._cursors[table] = (await table._run(table._changes("latest"))).cursor
        width = table.dim if isinstance(table, SparseTable) else table.size
        self._replicas[table] = Replica(width, rule)
        return table

    def _rate(self, table: Handle) -> float:
        return self._replicas[table].lr

    async def _pull(self, table: Handle, op: Operation[Floats]) -> Floats:
        if "training" in op.fields:  # Evaluation reads the shared model.
            return await table._fetch(op)
        fields = _supported(op)
        rows = self._replicas[table].read(
            await self._positions(table, fields.get("ids", _DENSE_ROW_ID))
        )
        if isinstance(table, DenseTable):
            return rows.reshape(-1)
        if "offsets" in fields:
            rows = Bags(fields, table.config["padding_id"]).pool(rows)
        return op.read({"values": rows})

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        """A table on disk can start to read the rows that the pull will download."""
        if isinstance(table, SparseTable) and table._is_on_disk:
            ids = op.fields["ids"]
            if "training" not in op.fields:
                ids = ids[self._replicas[table].positions(ids) < 0]
            for hint in await table._prefetches(ids):
                await table._run(hint)

    async def _push(self, table: Handle, op: Operation[None]) -> None:
        if "values" in op.fields:
            self._assign(table, op)
            return
        fields = _supported(op)
        ids, grads = fields.get("ids", _DENSE_ROW_ID), np.atleast_2d(fields["grads"])
        if "offsets" in fields:
            bags = Bags(fields, _padding_id(table))
            grads, scales = grads[bags.of_each_id], bags.scales()
            grads = grads if scales is None else scales[:, None] * grads
        counted = not_padding(ids, _padding_id(table))
        positions = await self._positions(table, ids[counted])
        self._replicas[table].step(positions, grads[counted], fields.get("lr"))
        if "keys" in fields:
            self._replicas[table].note_keys(positions, fields["keys"][counted])

    def _assign(self, table: Handle, op: Operation[None]) -> None:
        """Set a flat part of a dense table: here at once, and on the server at the exchange."""
        start, values = op.fields.get("start", 0), op.fields["values"]
        self._assigns.pop((table, start, len(values)), None)
        self._assigns[table, start, len(values)] = Queued(table, op)
        if table in self._replicas:
            self._replicas[table].set_columns(start, values)

    async def _step(self) -> None:
        self._steps += 1
        if self._steps % self._exchange_every == 0:
            await self._exchange(is_routine=True)

    async def _flush(self) -> None:
        await self._exchange(is_routine=False)

    async def _exchange(self, is_routine: bool) -> None:
        trained: dict[Handle, Ids] = {}
        pushes, self._assigns = list(self._assigns.values()), {}
        for table, replica in self._replicas.items():
            ids, keys, deltas = replica.take_deltas()
            trained[table] = ids
            deltas /= np.float32(self._workers)
            if isinstance(table, DenseTable):
                pushes += [Queued(table, table._push(deltas))] if len(ids) else []
                continue
            size = await table._ids_per_request({"keys": keys}, 8 + 4 * table.dim, 0)
            for part in (slice(start, start + size) for start in range(0, len(ids), size)):
                op = table._push(ids[part], deltas[part], keys=keys and keys[part])
                pushes.append(Queued(table, op))
        await self._outbox.send([[push] for push in pushes])
        for table, replica in self._replicas.items():
            if isinstance(table, DenseTable):
                await self._refresh(table, replica.ids)
            elif not await self._apply_changes(table):
                # Each step of a resize makes the cursor stale, so catch up once, after the last.
                if is_routine and await self._is_resizing():
                    await self._refresh(table, trained[table])
                else:
                    await self._read_again(table)

    async def _apply_changes(self, table: SparseTable[Any]) -> bool:
        """False if the cursor is stale."""
        more = True
        try:
            while more:
                changes = await table._run(table._changes(self._cursors[table]))
                self._replicas[table].receive(changes.ids, changes.values)
                deleted = changes.deleted[self._replicas[table].positions(changes.deleted) >= 0]
                await self._refresh(table, deleted)
                self._cursors[table], more = changes.cursor, changes.more
        except Conflict:
            return False
        return True

    async def _read_again(self, table: SparseTable[Any]) -> None:
        cursor = (await table._run(table._changes("latest"))).cursor
        await self._refresh(table, self._replicas[table].ids)
        self._cursors[table] = cursor

    async def _is_resizing(self) -> bool:
        try:
            return bool((await self._session.request("GET", "/v1/resize"))["running"])
        except (NotFound, Conflict):  # from release 0.1.0, or from a server that has left
            return False

    async def _refresh(self, table: Handle, ids: Ids) -> None:
        if len(ids):
            self._replicas[table].receive(ids, await _download(table, ids))

    async def _positions(self, table: Handle, ids: Ids) -> Positions:
        replica = self._replicas[table]
        positions = replica.positions(ids)
        if len(new := np.unique(ids[positions < 0])) == 0:
            return positions
        replica.add(new, await _download(table, new))
        return replica.positions(ids)


async def _download(table: Handle, ids: Ids) -> Floats:
    op = table._pull() if isinstance(table, DenseTable) else table._pull(ids)
    return (await table._fetch(op)).reshape(len(ids), -1)


def _padding_id(table: Handle) -> str | None:
    return table.config["padding_id"] if isinstance(table, SparseTable) else None


def _supported(op: Operation[Any]) -> Message:
    others = op.fields.keys() - {"ids", "grads", "offsets", "combiner", "weights", "counts", "lr"}
    if others := others - {"keys", "layout"}:
        raise InvalidInput(f"geo mode does not take {', '.join(sorted(others))}")
    check_bags(op.fields)
    return op.fields
