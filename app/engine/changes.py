"""The operations that change a table's config."""

from dataclasses import replace
from typing import Any

from ..tables.base import Table, TableConfig
from ..tables.operation import NOTHING, CheckContext, Needs, Operation, internal
from ..tables.plan import Plan, Result
from .catalog import parse_config


@internal
class Patch(Operation[Table[Any]]):
    op = "patch"
    target = Table
    writes = True
    batchable = False
    ordered = True
    for_every_copy = True

    changes: dict[str, Any]

    def check(self, table: Table[Any], context: CheckContext) -> Needs:
        table.check_patch(config := self._patched(table))
        if not context.is_decided:
            table.check_not_in_use(config)
        return NOTHING

    def plan(self, table: Table[Any]) -> Plan:
        return replace(table.reconfigure(self._patched(table)), result=table.describe)

    def _patched(self, table: Table[Any]) -> TableConfig:
        return parse_config(_merge(table.config.model_dump(mode="json"), self.changes))


def _merge(old: Result, changes: Result) -> Result:
    merged = dict(old)
    for key, new in changes.items():
        both = isinstance(new, dict) and isinstance(old.get(key), dict)
        same_type = both and new.get("type", old[key].get("type")) == old[key].get("type")
        merged[key] = _merge(old[key], new) if same_type else new
    return merged
