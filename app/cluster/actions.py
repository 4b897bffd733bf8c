"""What one server can ask of another, or a client that divides its own requests."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, NamedTuple

from paramserver._wire import Message

from ..engine import Call, RetryKey
from ..engine.calls import parse_decisions, parse_parts
from ..engine.checkpoint_fields import Named, Save
from ..engine.transactions import Tag, Transaction
from ..tables.model import Count, Model
from ..tables.refusals import Refusal, quoted
from .service import ClusterService

# These keep the servers in step. Refusing one for a limit on callers could stop the cluster.
CONTROL = frozenset(
    {"follow", "ping", "identity", "prepare", "stage", "commit", "abort", "open_transaction"}
)


class Asked(NamedTuple):
    message: Message
    cost: int  # of checking it
    key: RetryKey | None
    admit: Callable[[list[Call]], int]  # refuses them, or gives the most values they may read


class _Room(Model):
    room: Count


class _Table(Model):
    name: str | None


class _Step(Model):
    id: Tag


class _Prepare(Transaction):
    cluster: Tag


class _Checkpoint(Save):
    call: Literal["save", "load", "verify", "delete"]


Action = Callable[[ClusterService, Asked], Awaitable[Message]]
_ACTIONS: dict[str, Action] = {}


def _action(function: Action) -> Action:
    _ACTIONS[function.__name__.lstrip("_")] = function
    return function


def find(action: str) -> Action:
    if action not in _ACTIONS:
        raise Refusal(
            "not_found", f"servers have no action {quoted(action)}; run one release on all"
        )
    return _ACTIONS[action]


async def _calls(service: ClusterService, asked: Asked) -> list[Call]:
    parse = partial(parse_parts, asked.message, service.engine.limits)
    return await service.engine.scheduler.compute(parse, asked.cost)


@_action
async def _parts(service: ClusterService, asked: Asked) -> Message:
    calls = await _calls(service, asked)
    return await service.parts.run_here(calls, asked.key, asked.admit(calls))


@_action
async def _rehearse(service: ClusterService, asked: Asked) -> Message:
    calls = await _calls(service, asked)
    return await service.parts.rehearse_here(calls, asked.key, asked.admit(calls))


@_action
async def _whole(service: ClusterService, asked: Asked) -> Message:
    room = _Room.parse({"room": asked.message.pop("room", None)}).room
    calls = await _calls(service, asked)
    results, replayed = await service.front.execute(calls, asked.key, min(room, asked.admit(calls)))
    return {"results": results} | ({"replayed": True} if replayed else {})


@_action
async def _describe(service: ClusterService, asked: Asked) -> Message:
    return await service.front.catalog.describe_here(_Table.parse(asked.message).name)


@_action
async def _ping(service: ClusterService, asked: Asked) -> Message:
    service.engine.check_ready()
    return {}


@_action
async def _checkpoint(service: ClusterService, asked: Asked) -> Message:
    service.engine.check_ready()
    fields, checkpoints = _Checkpoint.parse(asked.message), service.checkpoints
    match fields.call:
        case "save":
            return await checkpoints.save(fields.name, fields.base, fields.meta, asked.key)
        case "load":
            return await checkpoints.load(fields.name, asked.key)
        case "delete":
            return await checkpoints.delete(fields.name, asked.key)
    return await checkpoints.verify(fields.name)


@_action
async def _verify(service: ClusterService, asked: Asked) -> Message:
    return await service.checkpointing.verify(Named.parse(asked.message).name)


@_action
async def _follow(service: ClusterService, asked: Asked) -> Message:
    calls = parse_decisions(asked.message)
    await service.parts.run_here(calls, None, 0)
    return {}


@_action
async def _identity(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    return {"cluster": service.peers.identity()}


@_action
async def _prepare(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    fields = _Prepare.parse(asked.message).model_dump()
    cluster = fields.pop("cluster")
    return await service.participant.prepare(Transaction.parse(fields), cluster)


@_action
async def _stage(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    return await service.participant.stage(_Step.parse(asked.message).id)


@_action
async def _commit(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    return await service.participant.commit(_Step.parse(asked.message).id)


@_action
async def _abort(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    return await service.participant.abort(_Step.parse(asked.message).id)


@_action
async def _open_transaction(service: ClusterService, asked: Asked) -> Message:
    service.check_recovered()
    transaction = service.participant.state.open
    return {"id": transaction and transaction.id}
