"""What one server can ask of another, besides running operations."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from paramserver.protocol.layout import SPARE, Share
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message

from ..engine.calls import parse_decisions
from ..engine.save_requests import LoadOptions, Named, Save
from ..engine.transactions import Tag, Transaction
from ..tables.model import Count, Index, Model
from ..tables.refusals import Refusal, quoted
from .retries import revisions_here
from .service import ClusterService

# These keep the servers in step. Refusing one for a limit on callers could stop the cluster.
CONTROL = frozenset(
    {"follow", "ping", "identity", "prepare", "stage", "commit", "abort", "open_transaction"}
    | {"begin_save", "await_save", "end_save", "hand_over", "await_rewrites", "offer", "give"}
)


class _Table(Model):
    name: str | None


class _Step(Model):
    id: Tag


class _HandOver(_Step):
    rank: Index
    number: Index


class _Give(_Step):
    rank: Index


class _Offer(Model):
    slots: Count


class _Admit(Model):
    tables: list[dict[str, Any]]
    rank: Index
    servers: Count
    placement: dict[str, Any]


class _Resize(Model):
    peers: list[str] | None = None


class _Prepare(Transaction):
    cluster: Tag


class _BeginSave(Save):
    id: Tag


class _Checkpoint(Save, LoadOptions):
    call: Literal["save", "load", "pin", "verify", "delete"]


Action = Callable[[ClusterService, Message, RetryKey | None], Awaitable[Message]]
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


@_action
async def _describe(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.executor.catalog.describe_here(_Table.parse(message).name)


@_action
async def _revisions(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await revisions_here(service.engine, key)


@_action
async def _ping(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    service.engine.check_ready()
    return {"waits_for_store": service.engine.waits_for_store}


@_action
async def _checkpoint(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    service.engine.check_ready()
    fields, checkpoints = _Checkpoint.parse(message), service.checkpoints
    given = fields.model_dump(exclude={"call", "name"}, exclude_unset=True)
    match fields.call:
        case "save":
            return await checkpoints.save(Save.parse(given | {"name": fields.name}), key)
        case "load":
            return await checkpoints.load(fields.name, LoadOptions.parse(given), key)
        case "pin":
            return await checkpoints.pin(fields.name, fields.pin)
        case "delete":
            return await checkpoints.delete(fields.name, key)
    return await checkpoints.verify(fields.name)


@_action
async def _checkpointing(
    service: ClusterService, message: Message, key: RetryKey | None
) -> Message:
    return service.checkpointing_here()


@_action
async def _verify(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.checkpoint_manager.verify(Named.parse(message).name)


@_action
async def _follow(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    calls = parse_decisions(message)
    await service.parts.run_here(calls, None, 0)
    return {}


@_action
async def _identity(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    placement = service.participant.state.placement
    return {"cluster": service.peers.identity(), "placement": placement and placement.model_dump()}


@_action
async def _prepare(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    fields = _Prepare.parse(message).model_dump()
    cluster = fields.pop("cluster")
    return await service.participant.prepare(Transaction.parse(fields), cluster)


@_action
async def _stage(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.participant.stage(_Step.parse(message).id)


@_action
async def _hand_over(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.participant.hand_over(**_HandOver.parse(message).model_dump())


@_action
async def _await_rewrites(
    service: ClusterService, message: Message, key: RetryKey | None
) -> Message:
    await service.engine.rewrites.wait_for_all()
    return {}


@_action
async def _commit(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.participant.commit(_Step.parse(message).id)


@_action
async def _abort(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.participant.abort(_Step.parse(message).id)


@_action
async def _open_transaction(
    service: ClusterService, message: Message, key: RetryKey | None
) -> Message:
    transaction = service.participant.state.open
    return {"id": transaction and transaction.id, "save": service.shares.id}


@_action
async def _begin_save(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    service.engine.check_ready()
    save = _BeginSave.parse(message)
    return await service.shares.begin(save.id, save)


@_action
async def _await_save(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.shares.written(_Step.parse(message).id)


@_action
async def _end_save(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.shares.end(_Step.parse(message).id)


@_action
async def _description(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    name = _Table.parse(message).name
    return (
        await service.executor.describe(name)
        if name
        else {"tables": await service.executor.listing()}
    )


@_action
async def _resize(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.resizer.request(_Resize.parse(message).peers)


@_action
async def _admit(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    engine, asked = service.engine, _Admit.parse(message)
    engine.check_ready()
    share = Share.placed(asked.rank, asked.servers, asked.placement)
    service.participant.mover.check_room(asked.tables, share)
    saved = await service.checkpoints.listing() if engine.share.rank == SPARE else []
    return {
        "process": service.resizer.process,
        "is_spare": engine.share.rank == SPARE,
        "is_durable": engine.settings.data_dir is not None,
        "copies": 1 + engine.settings.is_paired,
        "checkpoints": [each["name"] for each in saved] if engine.settings.checkpoint_dir else None,
    }


@_action
async def _offer(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    service.engine.check_ready()
    return await service.participant.mover.offer(_Offer.parse(message).slots)


@_action
async def _give(service: ClusterService, message: Message, key: RetryKey | None) -> Message:
    return await service.participant.give(**_Give.parse(message).model_dump())
