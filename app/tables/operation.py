"""What an operation declares, and the registries in which it is found by name."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar, final

from paramserver.protocol.splitting import Splitter, to_every_server

from .model import Model
from .plan import Plan, Result

TargetT = TypeVar("TargetT")
# What the earlier operations of a batch will take, under keys of their own choosing.
Claims = Counter[Hashable]


class Growth(NamedTuple):
    """The bytes that a write adds."""

    new: int = 0  # of tables, rows and variables
    held: int = 0  # until a round closes
    upkeep: int = 0  # of bookkeeping, without which training on existing rows would stop
    mapped: int = 0  # of address space, beyond those

    @classmethod
    def total(cls, parts: Iterable["Growth"]) -> "Growth":
        return cls(*map(sum, zip(*parts, strict=True)))


class Needs(NamedTuple):
    """What `check` found that an operation will take. The sizes are quick upper bounds."""

    values: int = 0  # gathered for its reply
    growth: int = 0  # bytes that it adds for good
    scratch: int = 0  # bytes that it needs only while it runs
    is_repeat: bool = False  # for a `repeatable` write: it has been made already
    instead: "Operation[Any] | None" = None  # to run in its place, such as for a smaller page
    rewrites: bool = False  # Its plan has a `rewrite`, so every earlier write must have ended.


NOTHING = Needs()


class Fetch(Protocol):
    """Rows that must be read from disk before an operation is committed."""

    def try_now(self) -> bool:
        """Give whether all is ready without `run`. It never waits for the disk."""

    def run(self, may_refuse: bool) -> None:
        """In a thread. Damage is always refused, and with `may_refuse` so is a full disk."""

    def release(self) -> None:
        """The rows may leave memory again."""


class CheckedCall(NamedTuple):
    table: str
    operation: "Operation[Any]"
    target: Any  # the table, or the catalog
    needs: Needs
    group: Sequence[Any] | None = None  # all its tables, if it has `table_names`


@dataclass(slots=True)
class CheckContext:
    """The request that an operation is checked in. On a lone server it is not whole, nor a part."""

    max_values: int  # that the rest of it may still read
    earlier: list[CheckedCall]
    is_whole: bool  # It is about to be split, so what only the owners know is left to them.
    is_part: bool  # It has been split, so it must name only what this server holds.
    is_decided: bool  # It passed once, and is now replayed or committed, whatever the time is.


class Operation(Model, Generic[TargetT]):
    """One thing to do to a table. Its route, schema and log record derive from its fields.

    A subclass needs `op`, `target`, its fields and `plan`. All else has a default.
    """

    op: ClassVar[str]
    target: ClassVar[type]  # the tables that have this operation
    writes: ClassVar[bool] = False
    syncs_log: ClassVar[bool] = False  # It is answered once the log is on disk.
    batchable: ClassVar[bool] = True
    repeatable: ClassVar[bool] = False  # a write that is safe to repeat without a retry key
    # For OpenAPI:
    reply: ClassVar[dict[str, Any]] = {}  # the result's fields and their types
    example: ClassVar[dict[str, Any]] = {}
    example_table: ClassVar[str] = "items"  # one of the kinds' `examples`
    # In a cluster:
    splitter: ClassVar[Splitter] = to_every_server
    ordered: ClassVar[bool] = False  # All servers must see such writes in one order.
    checked_by_owners: ClassVar[bool] = False  # They may refuse it when the whole has passed.
    for_every_copy: ClassVar[bool] = False  # It goes to an undivided table's placeholders too.

    @property
    def purges(self) -> bool:
        """Whether it is answered only once what it deleted is in no file of the data directory."""
        return False

    def table_names(self) -> Sequence[str] | None:
        """For an operation on a group of tables. It is sent to the first, and checks the rest."""
        return None

    def resolved(self, table: TargetT) -> Self:
        """As it is checked, logged and run, once the table is known: with the ids of its keys."""
        return self

    def check(self, table: TargetT, context: CheckContext) -> Needs:
        """Raise a `Refusal` if this does not fit the table. It must change nothing."""
        return NOTHING

    def fetches(self, table: TargetT) -> Sequence[Fetch]:
        """On a server with tables on disk, after `check`."""
        return ()

    def growth(self, table: TargetT, claims: Claims) -> Growth | None:
        """Near --max-memory: exactly what it adds, if `Needs.growth` is too rough for that."""
        return None

    @abstractmethod
    def plan(self, table: TargetT) -> Plan:
        """Update the table's own attributes, and say what its shards must do."""

    @final
    def fields(self) -> Result:
        """What `parse` makes this operation from again. Arrays are not copied."""
        return {
            name: value.to_send() if isinstance(value, Model) else value
            for name, value in self.__dict__.items()
            if value is not None
        }


OPERATIONS: dict[str, type[Operation[Any]]] = {}
INTERNAL_OPERATIONS: dict[str, type[Operation[Any]]] = {}
OperationT = TypeVar("OperationT", bound=type[Operation[Any]])


def public(operation: OperationT) -> OperationT:
    """Give an operation its route, and allow it in batches."""
    OPERATIONS[operation.op] = operation
    return operation


def internal(operation: OperationT) -> OperationT:
    """For a write that only the server itself makes, so that the log can name it."""
    INTERNAL_OPERATIONS[operation.op] = operation
    return operation
