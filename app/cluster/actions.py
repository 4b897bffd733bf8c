"""What one server can ask of another, or a client that divides its own requests."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, NamedTuple

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.wire import Message

from ..engine import Call
from ..engine.calls import parse_decisions, parse_parts
from ..engine.save_requests import Named, Save
from ..engine.transactions import Tag, Transaction
from ..tables.model import Count, Model
from ..tables.refusals import Refusal, quoted
from .service import ClusterService

# These keep the servers in step. Refusing one for a limit on callers could stop the cluster.
CONTROL = frozenset(
    {"follow", "ping", "identity", "prepare", "stage", "commit", "abort", "open_transaction"}
)


class PeerRequest(NamedTuple):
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


Action = Callable[[ClusterService, PeerRequest], Awaitable[Message]]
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


async def _calls(service: ClusterService, request: PeerRequest) -> list[Call]:
    parse = partial(parse_parts, request.message, service.engine.limits)
    return await service.engine.scheduler.compute(parse, request.cost)


@_action
async def _parts(service: ClusterService, request: PeerRequest) -> Message:
    calls = await _calls(service, request)
    return await service.parts.run_here(calls, request.key, request.admit(calls))


@_action
async def _rehearse(service: ClusterService, request: PeerRequest) -> Message:
    calls = await _calls(service, request)
    return await service.parts.dry_run_here(calls, request.key, request.admit(calls))


@_action
async def _whole(service: ClusterService, request: PeerRequest) -> Message:
    room = _Room.parse({"room": request.message.pop("room", None)}).room
    calls = await _calls(service, request)
    results, replayed = await service.executor.execute(
        calls, request.key, min(room, request.admit(calls))
    )
    return {"results": results} | ({"replayed": True} if replayed else {})


@_action
async def _describe(service: ClusterService, request: PeerRequest) -> Message:
    return await service.executor.catalog.describe_here(_Table.parse(request.message).name)


@_action
async def _ping(service: ClusterService, request: PeerRequest) -> Message:
    service.engine.check_ready()
    return {}


@_action
async def _checkpoint(service: ClusterService, request: PeerRequest) -> Message:
    service.engine.check_ready()
    fields, checkpoints = _Checkpoint.parse(request.message), service.checkpoints
    match fields.call:
        case "save":
            return await checkpoints.save(fields.name, fields.base, fields.meta, request.key)
        case "load":
            return await checkpoints.load(fields.name, request.key)
        case "delete":
            return await checkpoints.delete(fields.name, request.key)
    return await checkpoints.verify(fields.name)


@_action
async def _verify(service: ClusterService, request: PeerRequest) -> Message:
    return await service.checkpoint_manager.verify(Named.parse(request.message).name)


@_action
async def _follow(service: ClusterService, request: PeerRequest) -> Message:
    calls = parse_decisions(request.message)
    await service.parts.run_here(calls, None, 0)
    return {}


@_action
async def _identity(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    return {"cluster": service.peers.identity()}


@_action
async def _prepare(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    fields = _Prepare.parse(request.message).model_dump()
    cluster = fields.pop("cluster")
    return await service.participant.prepare(Transaction.parse(fields), cluster)


@_action
async def _stage(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    return await service.participant.stage(_Step.parse(request.message).id)


@_action
async def _commit(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    return await service.participant.commit(_Step.parse(request.message).id)


@_action
async def _abort(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    return await service.participant.abort(_Step.parse(request.message).id)


@_action
async def _open_transaction(service: ClusterService, request: PeerRequest) -> Message:
    service.check_recovered()
    transaction = service.participant.state.open
    return {"id": transaction and transaction.id}
