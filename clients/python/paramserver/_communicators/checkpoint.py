"""What each worker brings to a joint checkpoint, and how the leader saves it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson

from .._session import Session
from ..protocol.errors import Error, InvalidInput, Unavailable
from ..protocol.wire import Message, dump_json
from ..transport.sender import CHECKPOINT_SECONDS
from .rendezvous import Rendezvous, as_error, as_message
from .team import Team

_MAX_META_SIZE = 1 << 20


async def save_together(
    session: Session[Any],
    team: Team,
    flush: Callable[[], Awaitable[None]],
    fields: Message,
    timeout: float | None,
) -> Message:
    """`fields` are those of a save, with this worker's own `meta`."""
    _check(session.worker, team, fields["name"], timeout)
    try:
        await flush()
        answer = {"meta": _checked(fields["meta"]), "tables": sorted(session.own_tables)}
    except Unavailable:
        raise
    except Error as error:  # It still attends, so that the others need not wait for a timeout.
        answer = {"error": as_message(error)}
    rendezvous = Rendezvous(session, team, fields["name"], timeout or team.timeout)
    return await rendezvous.attend(answer, partial(_save, session, fields))


async def _save(session: Session[Any], fields: Message, answers: dict[int, Message]) -> Message:
    for worker, answer in sorted(answers.items()):
        if "error" in answer:
            prefix = f"checkpoint {fields['name']!r} was not saved: worker {worker}: "
            raise as_error(answer["error"], prefix)
    metas = {str(worker): answers[worker]["meta"] for worker in sorted(answers)}
    fields = fields | {"meta": {"workers": metas}}
    if fields.get("tables") is None:
        own = {name for answer in answers.values() for name in answer["tables"]}
        existing = (await session.request("GET", "/v1/tables"))["tables"]
        fields["tables"] = sorted(own.intersection(each["config"]["name"] for each in existing))
        if not fields["tables"]:
            raise InvalidInput("the workers have no tables to save; open some, or give `tables`")
    return await session.request(
        "POST", "/v1/checkpoints", fields, writes=True, extra_seconds=CHECKPOINT_SECONDS
    )


def _check(worker: int | None, team: Team, name: str, timeout: float | None) -> None:
    if not isinstance(name, str):
        raise InvalidInput(f"a checkpoint's name is a string, not {name!r}")
    if timeout is not None and not timeout > 0:
        raise InvalidInput(f"timeout must be above 0, not {timeout}")
    if worker is None and team.workers > 1:
        raise InvalidInput("a checkpoint needs to know who calls: use Client(url, worker=n)")
    if team.barrier is None and (worker or 0) >= team.workers:
        raise InvalidInput(
            f"this is worker {worker}, and its communicator has workers={team.workers}. For a "
            "checkpoint, give the number of trainers in every mode: communicator(mode, workers=n)"
        )


def _checked(meta: Any) -> Any:
    try:
        text = dump_json(meta)
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"meta cannot be kept as JSON: {error}") from None
    if len(text) > _MAX_META_SIZE:
        raise InvalidInput(f"meta has {len(text):,} bytes; all workers share {_MAX_META_SIZE:,}")
    return orjson.loads(text)
