"""What the handle of every kind of table has, and how it sends one operation."""

import warnings
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar

from .._modes import Mode, call
from .._session import Session
from .._types import TableConfig, TableStats
from ..protocol.errors import EpochWarning
from ..protocol.wire import Message
from .catalog import path_of, send_change
from .operation import Operation
from .splitting import as_divisible
from .staleness import with_fresh_configs

T = TypeVar("T")

# Reserved for the header and the JSON fields, when a call is split to fit the server's limits.
_HEADER_BYTES = 512
_RUN_FIELDS = ("mode", "barrier", "reduce")


def _has_home(description: Message) -> bool:
    """Whether one server of a cluster has all of the table. A lone server names no `home`."""
    if "home" in description:
        return description["home"] is not None
    is_whole = description.get("layout", "").endswith(".whole")
    return is_whole or description["config"]["kind"] in ("barrier", "tensor")


def _cannot_rewrite(changes: Message) -> bool:
    optimizer = changes.get("optimizer", {})
    others = changes.keys() - {"optimizer", "schedule", "timeout", "frozen", *_RUN_FIELDS}
    return not others and isinstance(optimizer, dict) and optimizer.keys() <= {"lr"}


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
            self._take(await send_change(self._session, "PATCH", self._path, changes))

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
        if self._session.layout and (divisible := await as_divisible(self._session, [(self, op)])):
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
