"""Whether a message from another server, or a client's part, is meant for this one."""

from typing import NamedTuple

from paramserver.protocol.layout import SPARE

from ..engine.placing import resized
from ..tables.refusals import Refusal, quoted
from . import identity
from .service import ClusterService

# To or from a server that is joining, which has no place in the layout yet.
_FROM_OUTSIDE = frozenset({"admit", "open_transaction"})
# During and after a resize, the senders of these may be a step ahead or behind.
_IN_ANY_LAYOUT = _FROM_OUTSIDE | {"ping", "identity", "stage", "give", "commit", "abort"}
_IN_ANY_LAYOUT |= {"whole", "checkpoint", "checkpointing", "description", "resize"}


class Address(NamedTuple):
    """What a request's path names."""

    layout: str
    rank: int
    action: str


def started_alone() -> Refusal:
    detail = "this server was started alone, without --peers"
    return Refusal("wrong_server", detail, rank=0, peers=[])


def check(service: ClusterService, address: Address, callers_cluster: str | None) -> None:
    """Refuse what is meant for another server, or comes from another cluster."""
    service.check_recovered()
    peers = service.peers
    if not peers.membership.has_changed and address.action not in _FROM_OUTSIDE:
        _check_layout(service, address)
    is_open_to_all = peers.rank == SPARE or address.action in ("identity", "admit")
    if not is_open_to_all and callers_cluster and peers.identity() not in (None, callers_cluster):
        here = peers.layout.name(peers.rank) if peers.layout.servers else "this server"
        raise identity.foreign_data(
            f"{here} is of cluster {peers.identity()}", f"its caller of {quoted(callers_cluster)}"
        )


def needs_layout(service: ClusterService, action: str) -> bool:
    is_joining = service.peers.rank == SPARE and action == "prepare"
    return not is_joining and action not in _IN_ANY_LAYOUT


async def version_for(service: ClusterService, address: Address, waits: bool = True) -> int:
    """That of the placement, if the request was made for it. Its sender may be a step ahead."""
    if waits and service.peers.membership.coming is not None:
        await service.participant.until_placed()
    _check_layout(service, address)
    return service.peers.layout.version


def with_placement(service: ClusterService) -> Refusal:
    """`resized`, with what a client needs to split its next request."""
    layout = service.peers.layout
    facts = {"copies": layout.copies, "placement": layout.share.placement}
    return Refusal("resized", resized().detail, **facts)


def _check_layout(service: ClusterService, address: Address) -> None:
    layout, rank = service.peers.layout, service.peers.rank
    if layout.servers and (address.layout, address.rank) == (layout.digest, rank):
        return
    if layout.version:
        raise with_placement(service)
    if rank != SPARE and not layout.servers:
        raise started_alone()
    place = "a spare" if rank == SPARE else f"rank {rank} of {', '.join(layout.peers)}"
    raise Refusal(
        "wrong_server", f"this server was started as {place}", rank=rank, peers=layout.peers
    )
