"""The tables of a server, and the operations that create and drop them."""

import secrets
from typing import Annotated, Any

import orjson
from pydantic import Field, SerializeAsAny, ValidationError

from paramserver.protocol.layout import Share

from ..settings import Limits
from ..tables.base import KINDS, Table, TableConfig, TableContext, build
from ..tables.differences import differences
from ..tables.model import explain
from ..tables.operation import NOTHING, CheckContext, Needs, Operation, internal
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal, invalid, quoted
from .idempotency import IdempotencyCache
from .limits import over_limit
from .transactions import Transactions

_CONFLICT_REMEDY = (
    'send the same config, or open it as it is with table(). To change it, add on_change="update" '
    "(over HTTP, POST this to its /declare), or use PATCH or update(). To keep it, copy it or use "
    "another name. To start again, drop it"
)


class Catalog:
    remedy_for_missing = "create it with POST /v1/tables"

    def __init__(self, limits: Limits, share: Share) -> None:
        self.tables: dict[str, Table[Any]] = {}
        self.context = TableContext(self.tables, share)
        self.limits = limits
        self.transactions = Transactions()
        self.idempotency = IdempotencyCache(limits)
        self.is_replaying = False  # Replay skips the limits: those writes were acknowledged.

    def __getitem__(self, name: str) -> Table[Any]:
        if name not in self.tables:
            raise self.not_found(name)
        return self.tables[name]

    @property
    def share(self) -> Share:
        return self.context.share

    def start_from(self, transactions: Transactions, share: Share) -> None:
        """`share` holds unless a resize has stored another."""
        self.transactions, placement = transactions, transactions.placement
        self.context = self.context._replace(share=placement.share if placement else share)

    def not_found(self, name: str) -> Refusal:
        names = sorted(self.tables)
        listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        known = f"the tables are {listed}" if names else "there are none yet"
        detail = f"there is no table {quoted(name)} ({known}); {self.remedy_for_missing}"
        return Refusal("table_not_found", detail)

    def is_locked(self, name: str) -> bool:
        return (held := self.transactions.open) is not None and name in held.locks

    def bytes_used(self) -> int:
        return sum(table.stats()["bytes"] for table in self.tables.values())

    def check_room(self, config: TableConfig) -> None:
        config.check_storage(self.context.disk)
        if self.is_replaying:
            return
        if len(self.tables) >= self.limits.max_tables:
            raise over_limit(self.limits, "max_tables")
        if getattr(config, "dim", 0) > self.limits.max_dim:
            raise over_limit(self.limits, "max_dim")
        needed, limit = config.bytes_needed(self.context.share), self.limits.max_memory
        if needed > limit:
            raise Refusal(
                "table_too_large",
                f"at this size it needs {needed:,} bytes of memory, with optimizer state, and "
                f"--max-memory is {limit:,}; make it smaller, or use a sparse table",
            )


def parse_config(fields: object) -> TableConfig:
    try:
        return KINDS.choose(fields)
    except ValidationError as error:
        raise explain(error) from None
    except ValueError as error:
        raise invalid(str(error)) from None


def new_epoch() -> str:
    return secrets.token_hex(8)


@internal
class Create(Operation[Catalog]):
    op = "create"
    target = Catalog
    writes = True
    batchable = False
    ordered = True
    for_every_copy = True

    config: Annotated[SerializeAsAny[TableConfig], KINDS.validator()]
    epoch: str = Field(default_factory=new_epoch, pattern=r"^\w{1,64}$")
    rejoins: bool = False  # whether a table that exists takes `epoch`, to match the other servers
    survivor: dict[str, Any] | None = None  # another server's description, if this share was lost

    def check(self, catalog: Catalog, context: CheckContext) -> Needs:
        existing = catalog.tables.get(self.config.name)
        if existing is None:
            self.config.check_references(catalog.tables)
            (config := self._to_build()).check_references(catalog.tables)
            catalog.check_room(config)
            return Needs(growth=config.bytes_needed(catalog.context.share) + config.overhead())
        patched = differences(existing.config, self.config)
        for path, old, new in min(self._undeclared(existing), patched, key=len):  # Either names it.
            remedy = _CONFLICT_REMEDY
            if path in existing.config.run_fields:
                remedy = f"open it with a communicator, which sets the mode; or {remedy}"
            raise Refusal(
                "config_conflict",
                f"it exists with {path} = {orjson.dumps(old).decode()}, not "
                f"{orjson.dumps(new).decode()}; {remedy}",
                field=path,
            )
        return NOTHING

    def plan(self, catalog: Catalog) -> Plan:
        name = self.config.name
        created = name not in catalog.tables
        if created:
            catalog.tables[name] = build(self._to_build(), self.epoch, catalog.context)
        table = catalog.tables[name]
        if created and self.survivor is not None:
            table.created_with, table.revision = self.config, self.survivor.get("revision", 0)
            table.rejoin(self.survivor["stats"])
        if self.rejoins and table.epoch != self.epoch:
            table.branch(self.epoch)
        plan = table.reset() if created else Plan()
        plan.event = f"was created, of the kind {self.config.kind}" if created else None
        outcome = self.outcome(table, created)
        plan.result = lambda: table.describe() | outcome
        return plan

    def outcome(self, table: Table[Any], created: bool) -> Result:
        """`declared` is false if only PATCHes have given the table this config."""
        return {"created": created} | ({"declared": False} if self._undeclared(table) else {})

    def _undeclared(self, table: Table[Any]) -> list[tuple[str, Any, Any]]:
        """How this differs from the last declaration, in that one's mode or the present one."""
        now = {name: getattr(table.config, name) for name in table.config.run_fields}
        declared = table.created_with.model_copy(update=now), table.created_with
        return min((differences(each, self.config) for each in declared), key=len)

    def _to_build(self) -> TableConfig:
        """A share that was lost gets the PATCHes that the others have had."""
        return self.config if self.survivor is None else parse_config(self.survivor["config"])


@internal
class Drop(Operation[Catalog]):
    op = "drop"
    target = Catalog
    writes = True
    batchable = False
    ordered = True
    for_every_copy = True

    name: str

    def check(self, catalog: Catalog, context: CheckContext) -> Needs:
        dependents = ", ".join(table.name for table in catalog[self.name].dependents())
        if dependents:
            raise Refusal("table_in_use", f"other tables name it; first drop {dependents}")
        return NOTHING

    def plan(self, catalog: Catalog) -> Plan:
        detail = f"table {self.name!r} was dropped during the wait; create it again, and join"
        catalog.tables.pop(self.name).interrupt(Refusal("barrier_dropped", detail))
        return Plan(result=lambda: {"dropped": self.name}, event="was dropped")


@internal
class RecordTransaction(Operation[Catalog]):
    """Set some fields of `Catalog.transactions`."""

    op = "transaction"
    target = Catalog
    writes = True
    for_every_copy = True

    changes: dict[str, Any]

    def plan(self, catalog: Catalog) -> Plan:
        catalog.transactions = catalog.transactions.updated(self.changes)
        for table in catalog.tables.values() if "open" in self.changes else ():
            table.received = []
        return Plan()
