"""Telling this cluster's servers from those that hold another job's data.

The lead draws an identity for its first transaction, and each server logs it with its part.
"""

import asyncio

from paramserver.protocol.errors import Error
from paramserver.protocol.layout import SPARE

from ..engine import Call, Engine
from ..engine.placing import Place
from ..engine.transactions import Placement
from ..tables.refusals import Refusal
from .peers import Peers

_POLL_SECONDS = 0.5


async def agreed(peers: Peers) -> str | None:
    """The identity, if any server has one. Refuses unless all answer, and none has another."""
    known = await _identities(peers, all_must_answer=True)
    _check(peers, known)
    return next(iter(known.values()), None)


async def check_at_start(peers: Peers) -> None:
    """Of two servers that start together, at least one finds the other here."""
    if peers.identity() is not None:
        _check(peers, await _identities(peers, all_must_answer=False))


async def learn_placement(engine: Engine, peers: Peers) -> None:
    """A server that has lost its data knows only its flags, which a resize may have outdated."""
    state = engine.catalog
    while (
        state.transactions.cluster is None
        and not state.tables
        and peers.rank != SPARE
        and peers.others
    ):
        answers = await peers.send("identity", {rank: {} for rank in peers.others}, wait_seconds=0)
        replies = [answer for answer in answers.values() if not isinstance(answer, Error)]
        known = [Placement.parse(reply["placement"]) for reply in replies if reply.get("placement")]
        if known and state.transactions.placement is None and not state.tables:
            latest = max(known, key=lambda each: each.version)
            own = peers.layout.entries[peers.rank]
            rank = latest.peers.index(own) if own in latest.peers else SPARE
            place = Place(placement=latest.model_copy(update={"rank": rank}))
            await engine.commit_directly([Call("", place)])
        if known or len(replies) == len(answers) or any(reply["cluster"] for reply in replies):
            return
        await asyncio.sleep(_POLL_SECONDS)


def foreign_data(first: str, second: str) -> Refusal:
    return Refusal(
        "wrong_server",
        f"the servers hold data of different jobs: {first}, and {second}. Start each with the "
        "--data-dir that it had in this job, or with an empty one",
    )


async def _identities(peers: Peers, all_must_answer: bool) -> dict[int, str]:
    wait_seconds = None if all_must_answer else 0
    answers = await peers.send(
        "identity", {rank: {} for rank in peers.others}, wait_seconds=wait_seconds
    )
    if all_must_answer:
        peers.accepted(answers)
    found = {rank: each["cluster"] for rank, each in answers.items() if not isinstance(each, Error)}
    return {rank: own for rank, own in {peers.rank: peers.identity(), **found}.items() if own}


def _check(peers: Peers, known: dict[int, str]) -> None:
    def described(rank: int) -> str:
        return f"{peers.layout.name(rank)} is of cluster {known[rank]}"

    ranks = list(known)
    for other in ranks[1:]:
        if known[other] != known[ranks[0]]:
            raise foreign_data(described(ranks[0]), described(other))
