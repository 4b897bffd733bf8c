"""The routes on which a server takes its part of a request, and other servers' messages."""

import re
from collections.abc import Sequence
from functools import partial

from fastapi import FastAPI, Request, Response

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.layout import SPARE
from paramserver.protocol.wire import SAFETENSORS, Message

from ...cluster import ClusterService, actions, identity
from ...cluster.parts import DRY_RUN
from ...cluster.peers import IDENTITY_HEADER
from ...engine import Call, Execution, Service
from ...engine.calls import parse_parts
from ...engine.engine import Reserve, resized
from ...settings import Limits
from ...tables.model import Count, Model
from ...tables.refusals import Refusal, quoted
from .. import encoding
from ..context import RequestContext
from ..handler import Endpoint, OperationHandler, retry_key

PATH = re.compile(r"/v1/cluster/(\w+)/([0-9]{1,5})/(\w+)")
_DECISIONS_SIZE = 4 << 20


class _Relayed(Model):
    room: Count  # the most values that the first server's caller may read


def is_control(path: str) -> bool:
    match = PATH.fullmatch(path)
    return match is not None and match[3] in actions.CONTROL


def find_endpoint(served: Service, request: RequestContext, path: re.Match[str]) -> Endpoint | None:
    """For the actions that run operations."""
    if (action := path[3]) not in ("parts", DRY_RUN, "whole"):
        return None
    service = _addressed(served, request, path)
    limits, size = service.engine.limits, largest_body(service.engine.limits, is_control=False)
    if action == "whole":
        return _relayed(service, size)
    run = service.parts.run_here if action == "parts" else service.parts.dry_run_here

    async def execute(
        calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        version = await _in_layout(service, path)
        try:
            return await run(calls, key, max_values, reserve, version)
        except Refusal as refusal:
            raise _resized(service) if refusal.code == "resized" else refusal from None

    return Endpoint(partial(parse_parts, limits=limits), True, execute, size)


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    @app.post("/v1/cluster/{layout}/{rank}/{action}", include_in_schema=False)
    async def act(request: Request) -> Response:
        context, path = RequestContext.of(request), PATH.fullmatch(request.scope["path"])
        if path is None:
            raise Refusal("not_found", f"there is no route {quoted(request.scope['path'])}")
        service, action = _addressed(handler.service, context, path), actions.find(path[3])
        size = largest_body(service.engine.limits, context.is_control)
        message = await handler.read_message(context, size)
        if not _takes_any_layout(service, path[3]):
            await _in_layout(service, path, waits=not context.is_control)
        reply = await action(service, message, retry_key(context))
        return encoding.PiecesResponse(encoding.encode(reply, SAFETENSORS), SAFETENSORS)


def _relayed(service: ClusterService, max_body_size: int) -> Endpoint:
    """A whole request that another server has passed on to the lead."""
    callers_limit = 0

    def parse(message: Message) -> list[Call]:
        nonlocal callers_limit
        callers_limit = _Relayed.parse({"room": message.pop("room", None)}).room
        return parse_parts(message, service.engine.limits)

    async def execute(
        calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        return await service.executor.execute(calls, key, min(max_values, callers_limit), reserve)

    return Endpoint(parse, True, execute, max_body_size)


def largest_body(limits: Limits, is_control: bool) -> int:
    """What one server has accepted must fit the others, or it would stay half applied."""
    # Bags gain a weight for each id, and an id that is 2 bytes of JSON becomes 12 with its weight.
    part = max(2 * limits.max_body_size, 6 * limits.max_json_size) + 256 * limits.max_batch_ops
    return 2 * part + _DECISIONS_SIZE if is_control else part


def _addressed(service: Service, request: RequestContext, path: re.Match[str]) -> ClusterService:
    """Refuses a request that is meant for another server, or comes from another cluster."""
    request.route = "parts" if path[3] == "parts" else "peer"
    if isinstance(service, ClusterService):
        service.check_recovered()
    is_alone = not isinstance(service, ClusterService) or not (
        service.peers.layout.servers
        or service.peers.membership.has_changed
        or path[3] in actions.FROM_OUTSIDE
    )
    if is_alone or not isinstance(service, ClusterService):
        detail = "this server was started alone, without --peers"
        raise Refusal("wrong_server", detail, rank=0, peers=[])
    layout, rank = service.peers.layout, service.peers.rank
    may_differ = service.peers.membership.has_changed or path[3] in actions.FROM_OUTSIDE
    if not may_differ and (path[1], int(path[2])) != (layout.digest, rank):
        raise _wrong_server(service)
    theirs, own = request.headers.get(IDENTITY_HEADER), service.peers.identity()
    is_free = rank == SPARE or path[3] == "identity" or path[3] == "admit"
    if theirs and own and theirs != own and not is_free:
        here = f"{layout.name(rank) if layout.servers else 'this server'} is of cluster {own}"
        raise identity.foreign_data(here, f"its caller of {quoted(theirs)}")
    if encoding.request_type(request) != SAFETENSORS:
        raise Refusal("unsupported_media_type", f"this route takes only {SAFETENSORS}")
    return service


def _takes_any_layout(service: ClusterService, action: str) -> bool:
    is_joining = service.peers.rank == SPARE and action == "prepare"
    return is_joining or action in actions.IN_ANY_LAYOUT or action in actions.FROM_OUTSIDE


async def _in_layout(service: ClusterService, path: re.Match[str], waits: bool = True) -> int:
    """The placement's version, if the request was made for it. Its sender may be a step ahead."""
    if waits and service.peers.membership.coming is not None:
        await service.participant.until_placed()
    layout = service.peers.layout
    if (path[1], int(path[2])) != (layout.digest, service.peers.rank):
        raise _resized(service) if layout.version else _wrong_server(service)
    return layout.version


def _wrong_server(service: ClusterService) -> Refusal:
    peers, rank = service.peers.layout.peers, service.peers.rank
    place = "a spare" if rank == SPARE else f"rank {rank} of {', '.join(peers)}"
    return Refusal("wrong_server", f"this server was started as {place}", rank=rank, peers=peers)


def _resized(service: ClusterService) -> Refusal:
    layout = service.peers.layout
    facts = {"copies": layout.copies, "placement": layout.share.placement}
    return Refusal("resized", resized().detail, **facts)
