"""Which tables a save or a load takes, when it does not take them all."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from ..storage.snapshots import SnapshotSet, Tables
from ..tables.base import TableConfig
from ..tables.refusals import Refusal, invalid, quoted
from .save_requests import LoadOptions

Configs = Mapping[str, TableConfig]


def to_save(patterns: Sequence[str] | None, live: Tables) -> Tables:
    configs = {name: table.config for name, table in live.items()}
    names = _with_references(_matching(patterns, configs, "the server"), configs)
    return {name: table for name, table in live.items() if name in names}


def to_load(options: LoadOptions, saved: SnapshotSet, live: Tables) -> dict[str, str]:
    """The name that each table is to get, by its name in the checkpoint."""
    manifest, rename = saved.top.manifest, options.rename or {}
    configs = {name: saved.config(name) for name in manifest.tables}
    asked = _matching(options.tables or manifest.selection, configs, "the checkpoint")
    needed = _with_references(asked, configs)
    for name in sorted(rename.keys() - needed):
        if name not in configs:
            raise Refusal("table_not_found", f"rename: the checkpoint has no table {name!r}")
        raise invalid(f"rename: {name!r} is not being loaded; add it to `tables`")
    names, taken = {name: rename.get(name, name) for name in configs if name in needed}, set()
    for new in names.values():
        if new in taken:
            raise invalid(f"rename: two tables would be named {new!r}")
        taken.add(new)

    # A barrier or a step that only came along stays as it is if a table that stays names it.
    # A frozen one, such as a backup copy, has no job to disturb.
    optional = needed - asked - rename.keys()
    training = {name for name, table in live.items() if not getattr(table.config, "frozen", False)}
    while True:
        staying = training - set(names.values())
        in_use = {each for name in staying for each in live[name].config.references().values()}
        if not (shared := optional & in_use & names.keys()):
            return names
        names = {old: new for old, new in names.items() if old not in shared}


def _matching(patterns: Sequence[str] | None, names: Collection[str], place: str) -> set[str]:
    if patterns is None:
        return set(names)
    found = set()
    for pattern in patterns:
        own = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not own:
            detail = f"tables: {place} has no table that matches {quoted(pattern)}"
            raise Refusal("table_not_found", detail)
        found.update(own)
    return found


def _with_references(names: set[str], configs: Configs) -> set[str]:
    """A table may name a global step, which may name a barrier."""
    named = {each for name in names for each in configs[name].references().values()}
    more = (named & configs.keys()) - names
    return _with_references(names | more, configs) if more else names
