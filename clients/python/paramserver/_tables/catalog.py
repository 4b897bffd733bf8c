"""Requests that need no handle: creating or changing a table, and joining a barrier."""

from typing import Any, Literal
from urllib.parse import quote

from .._session import Membership, Session
from ..protocol.errors import Conflict, InvalidInput
from ..protocol.wire import Message
from ..transport.sender import CHECKPOINT_SECONDS
from .operation import without_none

OnChange = Literal["error", "update"]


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
        description = await send_change(session, "POST", "/v1/tables", config)
        if description.get("declared", True):
            return description
    except Conflict as error:
        if error.code != "config_conflict":
            raise
        if "layout" not in await session.features():  # which came with that route
            detail = f"{error.detail}. This server is too old for on_change; upgrade it"
            raise Conflict(detail, error.problem) from None
    return await send_change(
        session, "POST", f"{path_of('tables', config['name'])}/declare", config
    )


async def send_change(session: Session[Any], method: str, path: str, fields: Message) -> Message:
    """A request that may rewrite a table, or wait for another caller's rewrite."""
    return await session.request(
        method, path, fields, writes=True, extra_seconds=CHECKPOINT_SECONDS
    )


async def join(session: Session[Any], barrier: str, run: Message | None = None) -> Membership:
    if session.worker is None:
        raise InvalidInput(
            f"barrier {barrier!r} needs to know who calls: use Client(url, worker=n)"
        )
    path = f"{path_of('tables', barrier)}/join"
    fields = without_none(worker=session.worker, run=run)
    reply = await session.request("POST", path, fields, writes=True)
    session.memberships[barrier] = Membership(
        reply["epoch"], reply["round"], reply.get("join"), reply.get("run")
    )
    return session.memberships[barrier]


async def joined(session: Session[Any], barrier: str) -> Membership:
    """This worker's membership. It joins only if it has none."""
    return session.memberships.get(barrier) or await join(session, barrier)
