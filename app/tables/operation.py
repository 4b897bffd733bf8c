"""What an operation declares, and the registries in which it is found by name."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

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
    upkeep: int = 0  # of records that work on what exists cannot do without
    mapped: int = 0  # of address space, beyond those

    @classmethod
    def total(cls, parts: Iterable["Growth"]) -> "Growth":
        return cls(*map(sum, zip(*parts, strict=True)))


class Operation(Model, Generic[TargetT]):
    """One thing to do to a table. Routes, schemas and batches are derived from its fields."""

    op: ClassVar[str]
    target: ClassVar[type]  # the tables that have this operation
    writes: ClassVar[bool] = False
    batchable: ClassVar[bool] = True
    repeatable: ClassVar[bool] = False  # a write that is safe to repeat without a retry key
    reply: ClassVar[dict[str, Any]] = {}  # the result's fields and their types, for OpenAPI
    example: ClassVar[dict[str, Any]] = {}
    example_table: ClassVar[str] = "items"  # one of the kinds' `examples`
    # In a cluster:
    splitter: ClassVar[Splitter] = to_every_server
    ordered: ClassVar[bool] = False  # all servers must see such writes in one order
    checked_by_owners: ClassVar[bool] = False  # its check needs what only they know
    for_every_copy: ClassVar[bool] = False  # it goes to the stand-ins of an undivided table too

    def fields(self) -> Result:
        """What `parse` makes this operation from again. Arrays are not copied."""
        return {
            name: value.model_dump(mode="json") if isinstance(value, Model) else value
            for name, value in self.__dict__.items()
            if value is not None
        }

    @classmethod
    def only_reads(cls) -> bool:
        """Whether the read token may send it."""
        return not cls.writes

    def needs_order(self) -> bool:
        return self.ordered

    def is_repeat(self, table: TargetT) -> bool:
        """Whether this `repeatable` write has been made already, and so is not counted again."""
        return False

    def check(self, table: TargetT) -> None:
        """Raise a `Refusal` if this does not fit the table. Changes nothing."""

    def check_after(self, earlier: Sequence["Operation[Any]"], table: TargetT) -> None:
        """`check`, for an operation that these come before in its batch, on the same table."""
        self.check(table)

    def check_placement(self, table: TargetT) -> None:
        """In a cluster, refuse a part that is meant for another server."""

    def trimmed(self, table: TargetT, max_values: int) -> Self:
        """This operation, asking for a smaller page if it reads pages and must."""
        return self

    def values_read(self, table: TargetT) -> int:
        """How many values it may gather for its reply."""
        return 0

    def most_growth(self, table: TargetT) -> int:
        """A quick bound on the bytes that it adds. It may not have been checked yet."""
        return 0

    def growth(self, table: TargetT, claims: Claims) -> Growth:
        """What it would add. No write may be running."""
        return Growth(new=self.most_growth(table))

    def scratch(self, table: TargetT) -> int:
        """A quick bound on the bytes that it needs only while it runs."""
        return 0

    def news(self, result: Result) -> str | None:
        """What the log should say happened to the table, if anything."""
        return None

    @abstractmethod
    def plan(self, table: TargetT) -> Plan:
        """Update the table's own attributes, and say what its shards must do."""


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
