"""The operations that change a table's config, or copy a table with changes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, InstanceOf, SerializeAsAny

from paramserver.protocol import wire

from ..tables.base import KINDS, Table, TableConfig
from ..tables.differences import changes_between, refuse_changes
from ..tables.model import Name
from ..tables.operation import CheckContext, Claims, Fetch, Growth, Needs, Operation, internal
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal, invalid
from ..tables.rewrite import Conversion, Rewrite
from ..tables.trainable import Trainable, TrainableConfig
from .catalog import Catalog, new_epoch, parse_config


class Change(Operation[Any]):
    writes = True
    batchable = False
    ordered = True
    for_every_copy = True

    changes: dict[str, Any]

    @abstractmethod
    def config(self, table: Table[Any]) -> TableConfig:
        """What it makes of this table's config."""

    @abstractmethod
    def conversion(self, table: Table[Any]) -> Conversion | None:
        """None if the table can take the config as it is."""

    def _fetches(self, table: Table[Any]) -> Sequence[Fetch]:
        """A rewrite cannot be refused once it is logged, so damage must be found before."""
        conversion = self.conversion(table)
        return conversion.source.verification() if conversion else ()


@internal
class Patch(Change):
    op = "patch"
    target = Table

    def config(self, table: Table[Any]) -> TableConfig:
        _check_kind(table.config, self.changes)
        config = _changed(table.config, self.changes)
        fixed = ("name", "dim", "initializer", "namespace")
        can_copy = isinstance(table, Trainable)
        remedy = "`copy` the table with that change" if can_copy else "create a new table instead"
        refuse_changes(table.config, config, fixed, remedy)
        return config

    def conversion(self, table: Table[Any]) -> Conversion | None:
        if not isinstance(table, Trainable) or not table.must_rewrite(config := self.config(table)):
            return None
        assert isinstance(config, TrainableConfig)
        table.check_conversion(config)
        return Conversion(table, config)

    def check(self, table: Table[Any], context: CheckContext) -> Needs:
        table.check_patch(config := self.config(table))
        conversion = self.conversion(table)
        if not context.is_decided:
            table.check_not_in_use(config)
        if conversion is None:
            return Needs(growth=max(0, config.overhead() - table.config.overhead()))
        return conversion.needs(context.is_decided)

    def growth(self, table: Table[Any], claims: Claims) -> Growth | None:
        conversion = self.conversion(table)
        return None if conversion is None else conversion.growth()

    def fetches(self, table: Table[Any]) -> Sequence[Fetch]:
        return self._fetches(table)

    def plan(self, table: Table[Any]) -> Plan:
        if isinstance(table, Trainable):
            table.revision += 1
        if (conversion := self.conversion(table)) is None:
            return replace(table.reconfigure(self.config(table)), result=table.describe)
        rewrite = Rewrite(conversion, table.epoch)
        return Plan(result=rewrite.table.describe, event="was rewritten", rewrite=rewrite)


@internal
class Declare(Patch):
    """Patch the fields that differ from the last declaration, which this then replaces."""

    op = "declare"

    declared: Annotated[SerializeAsAny[TableConfig], KINDS.validator()]
    changes: dict[str, Any] = Field({})  # In a cluster, the lead works them out for everyone.

    def with_changes(self, table: Table[Any]) -> Self:
        if self.changes:
            return self
        configs = table.created_with, self.declared, table.config
        changes = changes_between(*(config.model_dump(mode="json") for config in configs))
        return self.model_copy(update={"changes": {"name": table.name} | changes})

    def config(self, table: Table[Any]) -> TableConfig:
        return Patch.config(self.with_changes(table), table)

    def plan(self, table: Table[Any]) -> Plan:
        plan = super().plan(table)
        changed = plan.rewrite.table if isinstance(plan.rewrite, Rewrite) else table
        changed.created_with = self.declared
        return plan


@internal
class Copy(Change):
    op = "copy"
    target = Catalog

    source: str
    name: Name
    epoch: str = Field(default_factory=new_epoch, pattern=r"^\w{1,64}$")

    def config(self, table: Table[Any]) -> TableConfig:
        if not isinstance(table, Trainable):
            detail = f"a {table.config.kind} table has no weights to copy; create a new one"
            raise Refusal("unsupported_operation", detail)
        _check_kind(table.config, self.changes)
        return _changed(table.config.with_own_seeds(), self.changes | {"name": self.name})

    def conversion(self, table: Table[Any]) -> Conversion:
        config = self.config(table)
        assert isinstance(table, Trainable)
        assert isinstance(config, TrainableConfig)
        table.check_conversion(config)
        return Conversion(table, config)

    def check(self, catalog: Catalog, context: CheckContext) -> Needs:
        conversion = self.conversion(catalog[self.source])
        if self.name in catalog.tables:
            detail = f"there is a table {self.name!r} already; use another name, or drop it"
            raise Refusal("config_conflict", detail, field="name")
        conversion.config.check_references(catalog.tables)
        catalog.check_room(conversion.config)
        return conversion.needs(context.is_decided)

    def growth(self, catalog: Catalog, claims: Claims) -> Growth:
        return self.conversion(catalog[self.source]).growth()

    def fetches(self, catalog: Catalog) -> Sequence[Fetch]:
        return self._fetches(catalog[self.source])

    def plan(self, catalog: Catalog) -> Plan:
        source = catalog[self.source]
        rewrite = Rewrite(self.conversion(source), self.epoch)
        table = rewrite.table
        table.created_with = self._declaration(source)
        return Plan(
            result=lambda: table.describe() | {"created": True},
            event=f"was copied to {self.name!r}",
            rewrite=rewrite,
        )

    def _declaration(self, source: Table[Any]) -> TableConfig:
        """The source's, with these changes: it opens the copy, and leaves the PATCHes standing."""
        changes = self.changes | {"name": self.name}
        try:
            return _changed(source.created_with, changes)
        except Refusal:  # They fit only what PATCHes have made of it, such as another optimizer.
            return _changed(source.config, changes)


@internal
class Receive(Operation[Catalog]):
    """Keep a part from another server, of a rewrite or a resize, until the transaction ends."""

    op = "receive"
    target = Catalog
    writes = True
    for_every_copy = True

    source: str
    part: InstanceOf[np.ndarray]  # a message, as bytes

    @staticmethod
    def packed(part: Result) -> NDArray[np.uint8]:
        return np.frombuffer(b"".join(wire.encode(part)), np.uint8)

    def plan(self, catalog: Catalog) -> Plan:
        catalog[self.source].received.append(wire.decode(self.part.tobytes()))
        return Plan()


def _check_kind(config: TableConfig, changes: Result) -> None:
    """This comes first, since the other fields would not fit another kind."""
    if "kind" in changes and KINDS.canonical(changes["kind"]) != config.kind:
        raise invalid("kind cannot change; create a new table instead")


def _changed(config: TableConfig, changes: Result) -> TableConfig:
    fields = config.model_dump(mode="json")
    if "shapes" in changes and "size" in fields:  # Without shapes, it keeps the size they had.
        fields["size"] = None if changes["shapes"] else getattr(config, "length", None)
    return parse_config(_merge(fields, changes))


def _merge(old: Result, changes: Result) -> Result:
    merged = dict(old)
    for key, new in changes.items():
        both = isinstance(new, dict) and isinstance(old.get(key), dict)
        same_type = both and new.get("type", old[key].get("type")) == old[key].get("type")
        merged[key] = _merge(old[key], new) if same_type else new
    return merged
