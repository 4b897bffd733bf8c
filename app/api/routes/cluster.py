"""The route on which a server takes its part of a request, and the other servers' errands."""

import re
from functools import partial

from starlette.responses import Response

from paramserver.protocol.wire import SAFETENSORS

from ...cluster import ClusterService, actions, identity
from ...cluster.peers import IDENTITY_HEADER, WAIT_SECONDS
from ...engine import Service
from ...settings import Limits
from ...tables.refusals import Refusal, quoted
from .. import encoding
from ..context import RequestContext
from ..handler import OperationHandler, decoding_cost, retry_key

PATH = re.compile(r"/v1/cluster/(\w+)/([0-9]{1,5})/(\w+)")
_WAIT = re.compile(r"\bwait=([0-9]{1,8})\b")
_DECISIONS_SIZE = 4 << 20


def is_control(path: str) -> bool:
    match = PATH.fullmatch(path)
    return match is not None and match[3] in actions.CONTROL


def note_wait_seconds(request: RequestContext) -> None:
    if match := _WAIT.search(request.headers.get("prefer", "")):
        WAIT_SECONDS.set(int(match[1]))


async def answer(
    handler: OperationHandler, request: RequestContext, path: re.Match[str]
) -> Response:
    service = _addressed(handler.service, digest=path[1], rank=int(path[2]))
    action, sent, limiter = actions.find(path[3]), encoding.request_type(request), handler.limiter
    request.route = "parts" if path[3] == "parts" else "peer"
    theirs, own = request.headers.get(IDENTITY_HEADER), service.peers.identity()
    if theirs and own and theirs != own and path[3] != "identity":
        here = service.peers.layout.name(service.peers.rank)
        raise identity.stranger(f"{here} is of cluster {own}", f"its caller of {quoted(theirs)}")
    if sent != SAFETENSORS:
        raise Refusal("unsupported_media_type", f"this route takes only {SAFETENSORS}")
    body = await limiter.read_body(request, sent, _largest_body(limiter.limits, request.is_control))
    admit = partial(handler.admit, request, value_size=4)
    asked = actions.PeerRequest(
        limiter.decode(body, sent), decoding_cost(body, sent), retry_key(request), admit
    )
    reply = await action(service, asked)
    if "results" in reply:
        reply["results"] = await handler.in_wanted_precision(request, reply["results"])
    return encoding.PiecesResponse(encoding.encode(reply, sent), sent)


def _largest_body(limits: Limits, is_control: bool) -> int:
    """What one server has accepted must fit the others, or it would stay half applied."""
    # Bags gain a weight for each id, and an id that is 2 bytes of JSON becomes 12 with its weight.
    part = max(2 * limits.max_body_size, 6 * limits.max_json_size) + 256 * limits.max_batch_ops
    return 2 * part + _DECISIONS_SIZE if is_control else part


def _addressed(service: Service, digest: str, rank: int) -> ClusterService:
    if not isinstance(service, ClusterService):
        detail = "this server was started alone, without --peers"
        raise Refusal("wrong_server", detail, rank=0, peers=[])
    layout, own = service.peers.layout, service.peers.rank
    if (digest, rank) != (layout.digest, own):
        detail = f"this server was started as rank {own} of {', '.join(layout.peers)}"
        raise Refusal("wrong_server", detail, rank=own, peers=layout.peers)
    return service
