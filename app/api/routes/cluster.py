"""The routes on which a server takes its part of a request, and other servers' messages."""

import re
from collections.abc import Sequence
from functools import partial

from fastapi import FastAPI, Request, Response

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import SAFETENSORS, Message

from ...cluster import ClusterService, actions, addressing
from ...cluster.addressing import Address
from ...cluster.parts import DRY_RUN
from ...cluster.peers import IDENTITY_HEADER
from ...engine import Call, Execution, Service
from ...engine.calls import parse_parts
from ...engine.engine import Reserve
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
    limits, size = service.engine.settings, largest_body(service.engine.settings, is_control=False)
    if action == "whole":
        return _relayed(service, size)
    run = service.parts.run_here if action == "parts" else service.parts.dry_run_here

    async def execute(
        calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        version = await addressing.version_for(service, _address(path))
        try:
            return await run(calls, key, max_values, reserve, version)
        except Refusal as refusal:
            raise (
                addressing.with_placement(service) if refusal.code == "resized" else refusal
            ) from None

    return Endpoint(partial(parse_parts, limits=limits), True, execute, size)


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    @app.post("/v1/cluster/{layout}/{rank}/{action}", include_in_schema=False)
    async def act(request: Request) -> Response:
        context, path = RequestContext.of(request), PATH.fullmatch(request.scope["path"])
        if path is None:
            raise Refusal("not_found", f"there is no route {quoted(request.scope['path'])}")
        service, action = _addressed(handler.service, context, path), actions.find(path[3])
        size = largest_body(service.engine.settings, context.is_control)
        message = await handler.read_message(context, size)
        if addressing.needs_layout(service, path[3]):
            await addressing.version_for(service, _address(path), waits=not context.is_control)
        reply = await action(service, message, retry_key(context))
        return encoding.PiecesResponse(encoding.encode(reply, SAFETENSORS), SAFETENSORS)


def _relayed(service: ClusterService, max_body_size: int) -> Endpoint:
    """A whole request that another server has passed on to the lead."""
    callers_limit = 0

    def parse(message: Message) -> list[Call]:
        nonlocal callers_limit
        callers_limit = _Relayed.parse({"room": message.pop("room", None)}).room
        return parse_parts(message, service.engine.settings)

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


def _address(path: re.Match[str]) -> Address:
    return Address(path[1], int(path[2]), path[3])


def _addressed(service: Service, request: RequestContext, path: re.Match[str]) -> ClusterService:
    request.route = "parts" if path[3] == "parts" else "peer"
    if not isinstance(service, ClusterService):
        raise addressing.started_alone()
    addressing.check(service, _address(path), request.headers.get(IDENTITY_HEADER))
    if encoding.request_type(request) != SAFETENSORS:
        raise Refusal("unsupported_media_type", f"this route takes only {SAFETENSORS}")
    return service
