"""The route on which a server takes its part of a request, and the other servers' errands."""

import re
from functools import partial

from starlette.responses import Response

from paramserver._wire import SAFETENSORS

from ..cluster import ClusterService, actions
from ..cluster.peers import PATIENCE
from ..engine import Service
from ..tables.refusals import Refusal
from . import encoding
from .encoding import Incoming
from .exchange import Exchanges, decoding_cost, retry_key

PATH = re.compile(r"/v1/cluster/(\w+)/([0-9]{1,5})/(\w+)")
_WAIT = re.compile(r"\bwait=([0-9]{1,8})\b")


def note_patience(request: Incoming) -> None:
    if match := _WAIT.search(request.headers.get("prefer", "")):
        PATIENCE.set(int(match[1]))


async def answer(exchanges: Exchanges, request: Incoming, path: re.Match[str]) -> Response:
    service = _addressed(exchanges.service, digest=path[1], rank=int(path[2]))
    action, sent, gate = actions.find(path[3]), encoding.request_type(request), exchanges.gate
    request.route = "parts" if path[3] == "parts" else "peer"
    if sent != SAFETENSORS:
        raise Refusal("unsupported_media_type", f"this route takes only {SAFETENSORS}")
    # A part can outgrow its whole, when bags gain a weight for each id.
    body = await gate.read_body(request, sent, limit=2 * gate.limits.max_body_size)
    admit = partial(exchanges.admit, request, value_size=4)
    asked = actions.Asked(
        gate.decode(body, sent), decoding_cost(body, sent), retry_key(request), admit
    )
    reply = await action(service, asked)
    if "results" in reply:
        reply["results"] = await exchanges.in_wanted_precision(request, reply["results"])
    return encoding.PiecesResponse(encoding.encode(reply, sent), sent)


def _addressed(service: Service, digest: str, rank: int) -> ClusterService:
    if not isinstance(service, ClusterService):
        detail = "this server was started alone, without --peers"
        raise Refusal("wrong_server", detail, rank=0, peers=[])
    layout, own = service.peers.layout, service.peers.rank
    if (digest, rank) != (layout.digest, own):
        detail = f"this server was started as rank {own} of {', '.join(layout.peers)}"
        raise Refusal("wrong_server", detail, rank=own, peers=layout.peers)
    return service
