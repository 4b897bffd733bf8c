"""Killing a process at an exact point of a resize, by hooks that a server gets before it starts.

A trap is an empty file, whose name says whom to kill and when. The server that reaches the point
moves it to another folder, so it fires once.
"""

import asyncio
import os
import signal
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from paramserver.app.cluster import moving
from paramserver.app.cluster.participant import Participant
from paramserver.app.engine.idempotency import IdempotencyCache
from paramserver.protocol.layout import LEAD

# For each kind of step, those that can die in it besides the lead and the command.
_ROLES = {
    "join": ["joiner"],
    "slots": ["giver", "taker"],
    "dense": ["giver", "taker"],
    "finish": ["leaver", "stayer"],
}
_STAGES = ["prepare", "stage", "decide", "commit"]
_ROWS_A_STEP, _GAP_SECONDS = 6_000, 0.05
COMMAND = "command"


class Trap(NamedTuple):
    kind: str
    victim: str
    when: str
    stage: str

    def __str__(self):
        return "-".join(self)


ALL = [
    Trap(kind, *rest)
    for kind, roles in _ROLES.items()
    for rest in product(["lead", *roles, COMMAND], ["before", "after"], _STAGES)
]


def name_of(url):
    return url.rpartition(":")[2]


def announce(folder, name):
    """Call in a new process. It writes to its log, and traps can find it."""
    with (folder / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    (folder / f"{name}.new").write_text(str(os.getpid()))
    (folder / f"{name}.new").replace(folder / f"{name}.pid")


def in_small_steps(folder, url, rows):
    announce(folder, name_of(url))
    assert rows < moving._ROWS_A_STEP
    moving._ROWS_A_STEP = rows


def install(folder, url, without_take_over):
    in_small_steps(folder, url, _ROWS_A_STEP)
    for stage in _STAGES:
        setattr(Participant, stage, _hooked(getattr(Participant, stage), stage, folder, url))
    if without_take_over:
        assert callable(IdempotencyCache.take_over)
        IdempotencyCache.take_over = lambda *_: None


def _hooked(method, stage, folder, url):
    async def hooked(participant, *arguments):
        step = arguments[0] if stage == "prepare" else participant.state.open
        if step is None or step.placement is None:
            return await method(participant, *arguments)
        is_lead = participant._peers.is_lead
        kind, roles = _roles(participant, step.placement)

        def spring(when):
            for victim, urls in roles.items():
                # Only the lead decides, and the command has no stages of its own.
                is_witness = is_lead if stage == "decide" or victim == COMMAND else url in urls
                if is_witness and urls:
                    name = name_of(url if url in urls else urls[-1])
                    _fire(folder, Trap(kind, victim, when, stage), name)

        spring("before")
        reply = await method(participant, *arguments)
        spring("after")
        if stage == "prepare" and is_lead:  # Writes now reach the others, and not this one.
            await asyncio.sleep(_GAP_SECONDS)
        return reply

    return hooked


def _roles(participant, placement):
    """The step's kind, and the URLs in each role. One that is joining knows only of itself."""
    old, new = participant._engine.share, placement.share
    before, after = participant._peers.layout.entries or placement.peers[:1], placement.peers
    roles = {"lead": [after[LEAD]], COMMAND: [COMMAND]}
    if placement.target is None:
        leavers = [url for url in before if url not in after]
        return "finish", roles | {"leaver": leavers, "stayer": after[1:]}
    if placement.rank >= len(before) or before != after or old.rank != new.rank:
        joiners = [url for url in after if url not in before]
        return "join", roles | {"joiner": [after[new.rank]] if old.rank != new.rank else joiners}
    is_dense = old.all_holders() != new.all_holders()

    def size(share):
        return len(share.section(2**20)) if is_dense else share.slot_count()

    gains = {url: size(new.of(rank)) - size(old.of(rank)) for rank, url in enumerate(after)}
    roles["giver"] = [url for url, gain in gains.items() if gain < 0]
    roles["taker"] = [url for url, gain in gains.items() if gain > 0]
    return "dense" if is_dense else "slots", roles


def _fire(folder, trap, name):
    with suppress(FileNotFoundError, ProcessLookupError):
        pid = int((folder / f"{name}.pid").read_text())
        (folder / "armed" / str(trap)).rename(folder / "fired" / str(trap))
        (folder / f"{name}.pid").unlink()
        os.kill(pid, signal.SIGKILL)
