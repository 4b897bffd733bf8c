"""Comparing two configs, for a repeated create and for a PATCH."""

from collections.abc import Sequence
from typing import Any

from .model import Model
from .plan import Result
from .refusals import Refusal, invalid


def differences(old: Any, new: Any, path: str = "") -> list[tuple[str, Any, Any]]:
    """Each field in which two configs differ: its path, and its old and new value."""
    if isinstance(old, Model):
        old, new = old.model_dump(mode="json"), new.model_dump(mode="json")
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [(path, old, new)]
    return [
        difference
        for key in old | new
        for difference in differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    ]


def changes_between(old: Result, new: Result, live: Result) -> Result:
    """The PATCH of a `live` config that sets only the fields in which `new` differs from `old`."""
    changes = {}
    for key, value in new.items():
        before, now = old.get(key), live.get(key)
        if value == before:
            continue
        if isinstance(value, dict) and isinstance(before, dict) and isinstance(now, dict):
            is_same_type = value.get("type") == before.get("type")
            if is_same_type and value.get("type") != now.get("type"):
                raise Refusal(
                    "config_conflict",
                    f"the changed options of {key} are for {value.get('type')!r}, but a PATCH has "
                    f"made its type {now.get('type')!r}; declare that type, or PATCH it back",
                    field=f"{key}.type",
                )
            changes[key] = changes_between(before, value, now) if is_same_type else value
        else:
            changes[key] = value
    return changes


def refuse_changes(old: Model, new: Model, fixed: Sequence[str], remedy: str) -> None:
    for path, _, _ in differences(old, new):
        if (field := path.partition(".")[0]) in fixed:
            raise invalid(f"{field} cannot change; {remedy}")
