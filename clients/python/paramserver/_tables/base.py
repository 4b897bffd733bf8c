"""The base classes of table handles, and how their operations are sent."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Generic, Literal, TypeVar, cast
from urllib.parse import quote

from .._modes import Mode, call
from .._requests import Divisible
from .._session import Membership, Session
from .._types import Activity, TableConfig, TableStats, TrainableConfig
from ..protocol.arrays import MAX_MAGNITUDE, Floats, first_unfit
from ..protocol.errors import Conflict, EpochWarning, Error, InvalidInput, NotFound
from ..protocol.wire import Message
from ..transport.sender import CHECKPOINT_SECONDS
from .grouping import as_group, entries_of, relocated
from .operation import Operation as Operation
from .splitting import can_split
from .staleness import with_fresh_configs

T = TypeVar("T")
OnChange = Literal["error", "update"]

# Reserved for the header and the JSON fields, when a call is split to fit the server's limits.
_HEADER_BYTES = 512
_RUN_FIELDS = ("mode", "barrier", "reduce")


def without_none(**fields: Any) -> Message:
    return {name: value for name, value in fields.items() if value is not None}


def lr_field(lr: float | None) -> Message:
    if lr is not None and not 0 <= lr <= MAX_MAGNITUDE:  # JSON would turn a NaN into none at all.
        raise InvalidInput(f"lr must be a finite number from 0 up, not {lr}")
    return {} if lr is None else {"lr": float(lr)}


def _has_home(description: Message) -> bool:
    """Whether one server of a cluster has all of the table. A lone server names no `home`."""
    if "home" in description:
        return description["home"] is not None
    is_whole = description.get("layout", "").endswith(".whole")
    return is_whole or description["config"]["kind"] in ("barrier", "tensor")


def no_result(reply: Message) -> None:
    return None


def path_of(collection: str, name: str) -> str:
    if not isinstance(name, str) or not name.strip(".") or "/" in name:
        raise InvalidInput(f"{name!r} is not a name that {collection} can have")
    return f"/v1/{collection}/{quote(name)}"


async def create(session: Session[Any], name: str, kind: str, config: Message) -> Message:
    """Create a table unless it exists with this config, and give its description.

    `config` may have `on_change`, which says what to do if it exists with another.
    """
    config = {"name": name, "kind": kind, **config}
    if (on_change := config.pop("on_change", "error")) == "error":
        description = await session.request("POST", "/v1/tables", config, writes=True)
    elif on_change == "update":
        description = await _declare(session, config)
    else:
        raise InvalidInput(f'on_change must be "error" or "update", not {on_change!r}')
    session.own_tables.add(name)
    return description


async def _declare(session: Session[Any], config: Message) -> Message:
    try:
        description = await _change(session, "POST", "/v1/tables", config)
        if description.get("declared", True):
            return description
    except Conflict as error:
        if error.code != "config_conflict":
            raise
        if "layout" not in await session.features():  # which came with that route
            detail = f"{error.detail}. This server is too old for on_change; upgrade it"
            raise Conflict(detail, error.problem) from None
    return await _change(session, "POST", f"{path_of('tables', config['name'])}/declare", config)


def _cannot_rewrite(changes: Message) -> bool:
    optimizer = changes.get("optimizer", {})
    others = changes.keys() - {"optimizer", "schedule", "timeout", "frozen", *_RUN_FIELDS}
    return not others and isinstance(optimizer, dict) and optimizer.keys() <= {"lr"}


async def _change(session: Session[Any], method: str, path: str, fields: Message) -> Message:
    """A request that may rewrite a table, or wait for another caller's rewrite."""
    return await session.request(
        method, path, fields, writes=True, extra_seconds=CHECKPOINT_SECONDS
    )


async def join(session: Session[Any], barrier: str, run: Message | None = None) -> Membership:
    if session.worker is None:
        raise InvalidInput(
            f"barrier {barrier!r} needs to know who calls: use Client(url, worker=n)"
        )
    path, fields = (
        f"{path_of('tables', barrier)}/join",
        without_none(worker=session.worker, run=run),
    )
    reply = await session.request("POST", path, fields, writes=True)
    session.memberships[barrier] = Membership(
        reply["epoch"], reply["round"], reply.get("join"), reply.get("run")
    )
    return session.memberships[barrier]


class Table(Generic[Mode]):
    """The handle of a table on the server. Get one from a `Client`.

    Attributes:
        name: The table's name.
        config: Its config, as of the last time that this handle asked. `stats()` refreshes it. A
            handle of weights also asks once a reply shows that the config has changed.
    """

    _revision = 0  # of the config, as the last reply gave it
    _layout: str | None = None  # of a dense table, if the server can check it
    _has_home: bool | None = None  # Release 0.1.0 pickled none.

    def __init__(self, session: Session[Mode], description: Message) -> None:
        self._session: Session[Mode] = session
        self._mode: type[Mode] = session.mode
        self._epoch: str = description["stats"]["epoch"]
        self._take(description)
        self.name: str = self.config["name"]
        self._path = path_of("tables", self.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._session.url}>"

    @call
    async def stats(self) -> TableStats:
        """Fetch the table's size and counters, and refresh `config`.

        Returns:
            The fields of `TableStats`, and those of this kind, such as `SparseStats`.
        """
        description = await self._session.request("GET", self._path)
        self._take(description)
        stats: TableStats = description["stats"]
        return stats

    @call
    async def update(self, /, **changes: Any) -> None:
        """Change the config of the live table. Its weights stay.

        A change that rewrites the table, such as another type of optimizer, may take longer than
        the client's `timeout`.

        Args:
            **changes: Any fields but `name`, `kind`, `dim` and `initializer`. An optimizer's other
                options keep their values, unless its `type` changes.

        Raises:
            InvalidInput: The field cannot be changed, or the value is wrong.
            OutOfSpace: The server lacks the memory for the rewrite. Nothing changed.

        Example:
            ```python
            items = client.sparse_table("items", dim=2, optimizer={"type": "adam", "lr": 0.1})
            items.update(optimizer={"lr": 0.01})
            ```
        """
        if _cannot_rewrite(changes):  # Training loops send these, and must notice a hung server.
            self._take(await self._session.request("PATCH", self._path, changes, writes=True))
        else:
            self._take(await _change(self._session, "PATCH", self._path, changes))

    @call
    async def flush(self) -> bool:
        """Force earlier writes to disk, so that they survive a power cut.

        Returns:
            False if the server has no data directory, and so wrote nothing.
        """
        return await self._run(Operation("flush", {}, itemgetter("durable")))

    @call
    async def drop(self) -> None:
        """Remove the table and all that it holds from the server. Checkpoints keep their copy."""
        await self._session.request("DELETE", self._path, writes=True)

    def _take(self, description: Message) -> None:
        self.config: TableConfig = description["config"]
        self._has_home = _has_home(description)
        self._revision = description.get("revision", 0)
        self._layout = description.get("layout") if "layout" in self._session._features else None

    async def _refresh(self) -> None:
        """Follow another's change. The mode stays, so that a push never joins another's run."""
        description = await self._session.request("GET", self._path)
        own = {name: value for name, value in self.config.items() if name in _RUN_FIELDS}
        self._take(description | {"config": description["config"] | own})

    async def _before_send(self, op: Operation[Any]) -> None:
        """Add the fields that are known only when `op` is about to be sent."""

    def _wait_seconds(self, op: Operation[Any]) -> float:
        """How long the server may keep `op` waiting on purpose."""
        return 0.0

    async def _run(self, op: Operation[T]) -> T:
        return await with_fresh_configs([(self, op)], partial(self._send, op))

    async def _send(self, op: Operation[T], stale: list["Table[Any]"]) -> T:
        await self._before_send(op)
        extra_seconds = self._wait_seconds(op)
        if self._session.layout and (divisible := await _divisible(self._session, [(self, op)])):
            replies = await self._session.request_split(divisible, extra_seconds)
            return self._read(op, replies["results"][0], stale)
        reply = await self._session.request(
            "POST",
            f"{self._path}/{op.name}",
            op.fields,
            writes=op.writes,
            binary=True,
            extra_seconds=extra_seconds,
        )
        return self._read(op, reply, stale)

    def _reply_size(self, op: Operation[Any]) -> int:
        """The bytes that the server gathers for a pull."""
        return 0

    def _read(self, op: Operation[T], reply: Message, stale: list["Table[Any]"]) -> T:
        """The result. The handles whose config has changed are added to `stale`."""
        if op.group:
            epochs, revisions = reply["epochs"], reply.get("revisions") or (0,) * len(op.group)
        else:
            epochs, revisions = (reply["epoch"],), (reply.get("revision", 0),)
        for table, epoch, revision in zip(op.group or (self,), epochs, revisions, strict=True):
            # After a load, the same number may stand for another config.
            if table._revision != revision or (revision and table._epoch != epoch):
                stale.append(table)
            if table._epoch != epoch:
                table._epoch = epoch
                if op.name != "clear":
                    detail = (
                        f"table {table.name!r} was cleared, loaded or created anew while in use"
                    )
                    warnings.warn(detail, EpochWarning, stacklevel=2)
        return op.read(reply)

    async def _items_per_request(self, sent: int, received: int) -> int:
        """How many items fit in one request, if each takes this many bytes out and back."""
        limits = await self._session.limits()
        out = (limits["max_body_size"] - _HEADER_BYTES) // sent if sent else 2**63
        back = limits["max_reply_size"] // received if received else 2**63
        return max(1, min(out, back))


class TrainableTable(Table[Mode]):
    """A table of weights."""

    config: TrainableConfig

    @call
    async def clear(self) -> None:
        """Return the table to its state at creation: initial weights, and no optimizer state.

        This begins a new epoch, so other handles of the table give an `EpochWarning`.
        """
        await self._run(Operation("clear", {}, no_result, writes=True))

    @call
    async def copy(self, /, name: str, **changes: Any) -> Any:
        """Make a new table with this one's weights and optimizer state.

        It may take longer than the client's `timeout`. Writes to this table wait meanwhile.

        Args:
            name: The new table's name.
            **changes: Fields in which it differs, as for `update`. With another `dim`, columns are
                cut, or added from the initializer.

        Returns:
            The new table's handle.

        Raises:
            Conflict: A table has this name already.
            OutOfSpace: The server lacks the memory for it. Nothing changed.

        Example:
            ```python
            items = client.sparse_table("items", dim=2, optimizer={"type": "adagrad"})
            trial = items.copy("items_v2", dim=4, optimizer={"type": "adam"})
            assert trial.pull([7]).shape == (1, 4)
            ```
        """
        fields = {"name": name, **changes}
        description = await _change(self._session, "POST", f"{self._path}/copy", fields)
        return type(self)(self._session, description)

    @call
    async def activity(self) -> Activity:
        """Fetch counts of pulls and pushes, sampled gradient and weight norms, and hot ids."""
        return cast(Activity, await self._run(Operation("activity", {}, dict)))

    @call
    async def pour(self) -> int:
        """Apply the pushes that a sync table holds, as one optimizer step.

        Call it only on a sync table without a barrier. A barrier pours its tables itself.

        Returns:
            The number of pushes that were applied.
        """
        return await self._run(Operation("pour", {}, itemgetter("pushes"), writes=True))

    async def _before_send(self, op: Operation[Any]) -> None:
        is_held = op.name in ("push_dense", "push_sparse") or "round" in op.fields
        if is_held and (barrier := self.config["barrier"]):
            membership = self._session.memberships.get(barrier) or await join(
                self._session, barrier
            )
            op.fields |= membership.fields(self._session.worker)

    async def _assign_in_parts(self, parts: Iterable[Operation[bool]]) -> bool:
        applied = False
        for number, part in enumerate(parts):
            try:
                applied |= await self._run(part)
            except Error as error:
                if number == 0:
                    raise
                detail = (
                    f"table {self.name!r} was too large to assign in one request, and only the "
                    f"first {part.fields['start']:,} of its rows or values were set. Repeat the "
                    f"call once this is mended: {error}"
                )
                raise type(error)(detail, error.problem) from None
        return applied

    def _check_magnitudes(self, name: str, values: Floats) -> None:
        """Check values early, for a call that will be sent in parts or merged with others."""
        position = first_unfit(values)
        if position is not None:
            raise InvalidInput(
                f"table {self.name!r}: {name}{list(position)} is {values[position]}; "
                f"send finite numbers within ±{MAX_MAGNITUDE:g}"
            )


TableOperations = Sequence[tuple[Table[Any], Operation[Any]]]


async def send_batch(session: Session[Any], calls: TableOperations) -> list[Any]:
    """The results of `calls`, which are sent in groups where the server takes those."""
    entries = entries_of(calls)
    if len(entries) == len(calls) or "groups" not in await session.features():
        return await _send_entries(session, calls)
    grouped = [as_group([calls[n] for n in own]) if own[1:] else calls[own[0]] for own in entries]
    try:
        replies = await _send_entries(session, grouped)
    except (InvalidInput, NotFound, Conflict) as error:
        raise relocated(error, calls, entries) from None
    results: list[Any] = [None] * len(calls)
    for own, reply in zip(entries, replies, strict=True):
        for number, result in zip(own, reply if own[1:] else [reply], strict=True):
            results[number] = result
    return results


async def _send_entries(session: Session[Any], calls: TableOperations) -> list[Any]:
    return await with_fresh_configs(calls, partial(_send_once, session, calls))


async def _send_once(
    session: Session[Any], calls: TableOperations, stale: list[Table[Any]]
) -> list[Any]:
    for table, op in calls:
        await table._before_send(op)
    wait = max([table._wait_seconds(op) for table, op in calls], default=0.0)
    if session.layout and (divisible := await _divisible(session, calls)):
        reply = await session.request_split(divisible, wait)
    else:
        writes = any(op.writes for _, op in calls)
        ops = [{"table": table.name, "op": op.name, **op.fields} for table, op in calls]
        reply = await session.request(
            "POST", "/v1/batch", {"ops": ops}, writes=writes, binary=True, extra_seconds=wait
        )
    results = zip(calls, reply["results"], strict=True)
    return [table._read(op, result, stale) for (table, op), result in results]


async def _divisible(session: Session[Any], calls: TableOperations) -> list[Divisible] | None:
    """None if the calls must go whole to one server."""
    limits = await session.limits()
    if not (
        sum([len(op.group) or 1 for _, op in calls]) <= limits["max_batch_ops"]
        and all(op.splitter for _, op in calls)
        and (calls[0][1].name != "barrier" or len(calls) == 1)  # The reads must wait for it.
        and all(can_split(op.fields) for _, op in calls)
        and not any(op.writes and table.config.get("frozen") for table, op in calls)
        and sum(table._reply_size(op) for table, op in calls) <= limits["max_reply_size"]
    ):
        return None
    operations = []
    for table, op in calls:
        assert op.splitter is not None
        if (has_home := table._has_home) is None:
            return None
        config = cast(Message, table.config)
        if op.group:
            config = config | {"padding_id": [each.config["padding_id"] for each in op.group]}
        operations.append(
            Divisible(table.name, op.name, op.writes, op.splitter, op.fields, config, has_home)
        )
    return operations
