"""Opening a table in a communicator's mode, whichever mode the job before it used."""

from typing import Any

from .._session import Session
from .._tables.catalog import create, path_of
from ..protocol.errors import Conflict
from ..protocol.wire import Message

ASYNC = {"mode": "async", "barrier": None, "reduce": "mean"}


async def open_in_mode(session: Session[Any], name: str, kind: str, config: Message) -> Message:
    """Create or open the table, and give its description. The rest of its config must match."""
    wanted = {field: config.get(field, default) for field, default in ASYNC.items()}
    try:
        description = await create(session, name, kind, config)
    except Conflict as error:
        if error.problem.get("field") not in ASYNC:
            raise
        current = _mode_of(await session.request("GET", path_of("tables", name)))
        is_poured_by_hand = current["mode"] == "sync" and current["barrier"] is None
        if is_poured_by_hand or current | {"reduce": wanted["reduce"]} == wanted != current:
            raise
        description = await create(session, name, kind, config | current)
    if _mode_of(description) == wanted:
        return description
    return await session.request("PATCH", path_of("tables", name), wanted, writes=True)


def _mode_of(description: Message) -> Message:
    return {field: description["config"][field] for field in ASYNC}
