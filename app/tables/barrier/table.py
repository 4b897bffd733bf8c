"""A barrier's members, its rounds, and the callers that wait on them."""

import asyncio
import functools
import logging
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paramserver.protocol.layout import LEAD

from ..base import Table, TableConfig, TableContext, kind
from ..differences import refuse_changes
from ..model import Count, Index, Model, Number
from ..operation import Operation, internal
from ..plan import Plan, Result
from ..refusals import Refusal

logger = logging.getLogger("paramserver")

MAX_WORKERS = 65_536
MEMBER_BYTES = 128
Worker = Annotated[int, Field(ge=0, lt=MAX_WORKERS)]
Workers = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
JoinNumber = Annotated[
    Index | None, Field(description="From `join`. It is refused once the worker has joined again.")
]


class BarrierConfig(TableConfig):
    kind: Literal["barrier"] = "barrier"
    workers: Workers
    timeout: float = Field(600.0, gt=0, le=1e7, description="Seconds from the first arrival.")
    on_timeout: Literal["error", "continue"] = "error"
    min_workers: Count = 1
    staleness: Index = Field(0, description="Rounds that a worker may run ahead of the slowest.")
    examples = {"round": {"workers": 1}}

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.min_workers > self.workers:
            raise ValueError(f"min_workers is above workers, which is {self.workers}; lower it")
        return self

    def home(self, servers: int) -> int | None:
        return LEAD

    def overhead(self) -> int:
        return super().overhead() + MEMBER_BYTES * self.workers


class Decision(Model):
    """A change in who is in which round. Decisions are numbered, so duplicates can be ignored."""

    number: Index
    round: Index  # that was open
    discarded: list[Worker]  # whose pushes in that round do not count
    joined: bool = False  # whether those have joined, or else are out
    # Only if it closes the round, so that a thousand joins do not list a thousand members each:
    members: list[Worker] | None = None
    factors: dict[str, Number] | None = None  # of the global steps


Release = asyncio.Future[Result | Refusal]


@kind(BarrierConfig)
class BarrierTable(Table[BarrierConfig]):
    """In a cluster, the lead's copy makes the decisions. Other copies apply them."""

    def __init__(self, config: BarrierConfig, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        self.round = 0  # the open one
        # The round that each member is to finish next. Past `round`, the member has arrived.
        self.members = dict.fromkeys(range(config.workers), 0)
        self._awaited = set(self.members)  # those who have not arrived
        self.joins: dict[int, int] = {}  # each worker's latest, by its decision's number
        self.last_workers: list[int] = []  # sorted
        self.decided = 0  # the number of the latest decision
        # Replaying the lead's log makes these again, so none is lost before all have heard it.
        self.unsent: list[Decision] = []
        # By worker, then by round and by whether the reply is to be brief.
        self._waiters: dict[int, dict[tuple[int, bool], Release]] = {}
        self._waiting_since: float | None = None

    def missing(self) -> list[int]:
        return sorted(self._awaited)

    def waited_seconds(self) -> float:
        return 0.0 if self._waiting_since is None else time.monotonic() - self._waiting_since

    def check_member(self, worker: int) -> None:
        if worker not in self.members:
            raise self._not_member(worker)

    def check_join(self, worker: int, join: int | None) -> None:
        if join is not None and self.joins.get(worker, join) != join:
            raise Refusal(
                "stale_join",
                f"worker {worker} has joined barrier {self.name!r} again since the `join` that "
                "this call belongs to; give each process a worker number of its own, or call "
                "`join` and redo the step",
            )

    def check_push(self, worker: int, round: int, join: int | None) -> None:
        self.check_member(worker)
        self.check_join(worker, join)
        self._check_round(worker, round, first=self.round, last=self.round)

    def check_arrival(self, worker: int, round: int) -> None:
        if round == self.round - 1 and self._took_part(worker):
            return
        self.check_member(worker)
        at = self.members[worker]
        last = min(at, self.round + self.config.staleness)
        self._check_round(worker, round, first=min(at, self.round) - 1, last=last)

    def arrive(self, worker: int, round: int, brief: bool) -> Plan:
        if self.members.get(worker) == round:
            self.members[worker] += 1
            self._awaited.discard(worker)
        plan = self._advance([])
        loop = asyncio.get_running_loop()
        if self._may_go_on(round):
            plan.release = loop.create_future()
            plan.release.set_result(
                {"round": round, "workers": None if brief else self._done(round)}
            )
        else:
            own = self._waiters.setdefault(worker, {})
            plan.release = own.setdefault((round, brief), loop.create_future())
            self._waiting_since = self._waiting_since or time.monotonic()
        return plan

    def join(self, worker: int) -> Plan:
        return self._decide([worker], joined=True)

    def remove(self, workers: list[int]) -> Plan:
        return self._advance([self._decide(workers)])

    def follow(self, decision: Decision) -> Plan:
        plans = []
        if decision.round != self.round:  # Writes were lost, so what is held is of another round.
            plans = self._discard_pushes(list(self.members))
            self.round = decision.round
        plans.append(self._carry_out(decision))
        if decision.members is not None:  # Format 1 lists them in every decision.
            self.members = dict.fromkeys(decision.members, self.round)
            self._find_awaited()
        return Plan.of_all(plans)

    def timed_operation(self, now: float) -> Operation[Any] | None:
        if self._waiting_since is None or now < self._waiting_since + self.config.timeout:
            return None
        missing, config = self.missing(), self.config
        enough = len(self.members) - len(missing) >= config.min_workers
        if config.on_timeout == "continue" and enough:
            logger.warning("barrier %r drops workers %s, who timed out", self.name, missing)
            return DropMissing(round=self.round, workers=missing)
        detail = (
            f"barrier {self.name!r}, round {self.round}: workers {missing} did not arrive within "
            f"{config.timeout:g} s. The round is still open: restart them, or call `leave` for "
            "them, and call `barrier` again"
        )
        logger.warning("barrier %r timed out, waiting for workers %s", self.name, missing)
        self.interrupt(Refusal("barrier_timeout", detail, missing=missing, round=self.round))
        return None

    def extend_deadlines(self, seconds: float) -> None:
        if self._waiting_since is not None:
            self._waiting_since += seconds

    def restart_clock(self) -> None:
        self._waiting_since = self._waiting_since and time.monotonic()

    def interrupt(self, refusal: Refusal) -> None:
        waiters, self._waiters, self._waiting_since = self._waiters, {}, None
        for own in waiters.values():
            for release in own.values():
                release.set_result(refusal)

    def check_patch(self, config: BarrierConfig) -> None:
        refuse_changes(self.config, config, allowed=["timeout", "on_timeout", "min_workers"])

    def state(self, with_open_round: bool) -> Result:
        members = [[w, at if with_open_round else self.round] for w, at in self.members.items()]
        own: Result = {"round": self.round, "members": members, "last_workers": self.last_workers}
        unsent = [*self.unsent] if with_open_round else []
        own |= {"decided": self.decided, "unannounced": [d.model_dump() for d in unsent]}
        # A checkpoint keeps no joins, since the workers may have joined again before it is loaded.
        own["joins"] = sorted(self.joins.items()) if with_open_round else []
        return super().state(with_open_round) | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.round, self.last_workers = state["round"], state["last_workers"]
        self.members, self.decided = dict(state["members"]), state.get("decided", 0)
        self.joins = dict(state.get("joins", ()))
        self._find_awaited()
        self.unsent = [Decision.parse(decision) for decision in state.get("unannounced", ())]

    def branch(self, epoch: str) -> None:
        super().branch(epoch)
        if not self.is_here:  # The lead's numbers may have started again.
            self.decided = 0

    def overhead(self) -> int:
        return super().overhead() + MEMBER_BYTES * max(0, len(self.members) - self.config.workers)

    def stats(self) -> Result:
        return super().stats() | {
            "round": self.round,
            "members": sorted(self.members),
            "awaited": self.missing(),
            "waited_seconds": round(self.waited_seconds(), 3),
        }

    def _find_awaited(self) -> None:
        self._awaited = {worker for worker, at in self.members.items() if at <= self.round}

    def _took_part(self, worker: int) -> bool:
        place = bisect_left(self.last_workers, worker)
        return self.last_workers[place : place + 1] == [worker]

    def _may_go_on(self, round: int) -> bool:
        return round < self.round + self.config.staleness

    def _take_out(self, worker: int) -> None:
        self.members.pop(worker, None)
        self._awaited.discard(worker)
        for release in self._waiters.pop(worker, {}).values():
            release.set_result(self._not_member(worker))
        if not self._waiters:
            self._waiting_since = None

    def _advance(self, plans: list[Plan]) -> Plan:
        """Close the rounds that everyone has finished."""
        opened = self.round
        while self.members and not self._awaited:
            named = {table.config.references().get("global_step") for table in self.dependents()}
            steps: list[Any] = [self.tables[name] for name in named if name]
            factors = {step.name: step.factor for step in steps}
            plans.append(self._decide([], members=sorted(self.members), factors=factors))
        if self.round > opened:
            self._release()
        return Plan.of_all(plans)

    def _release(self) -> None:
        """Waiters go before the pour has run, but whatever they ask next queues behind it."""
        done = functools.cache(self._done)
        for worker, own in list(self._waiters.items()):
            for round, brief in [key for key in own if self._may_go_on(key[0])]:
                workers = None if brief else done(round)
                own.pop((round, brief)).set_result({"round": round, "workers": workers})
            if not own:
                del self._waiters[worker]
        self._waiting_since = time.monotonic() if self._waiters else None

    def _decide(self, discarded: list[int], **fields: Any) -> Plan:
        decision = Decision.model_construct(
            number=self.decided + 1, round=self.round, discarded=discarded, **fields
        )
        if self.share.servers > 1:
            self.unsent.append(decision)
        return self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> Plan:
        self.decided = decision.number
        plans = self._discard_pushes(decision.discarded)
        for worker in decision.discarded:
            self._take_out(worker)  # An arrival from before a restart must not count.
            if decision.joined:
                self.members[worker], self.joins[worker] = self.round, decision.number
                self._awaited.add(worker)
        if decision.members is not None and decision.factors is not None:
            self.round, self.last_workers = self.round + 1, decision.members
            self._find_awaited()
            closing = decision.members, decision.factors
            plans += [table.close_round(*closing) for table in self.dependents()]
        return Plan.of_all(plans)

    def _discard_pushes(self, workers: Sequence[int]) -> list[Plan]:
        return [table.discard_pushes(worker) for table in self.dependents() for worker in workers]

    def _done(self, round: int) -> list[int]:
        if round < self.round:
            return self.last_workers
        return sorted(worker for worker, at in self.members.items() if at > round)

    def _check_round(self, worker: int, round: int, first: int, last: int) -> None:
        if not first <= round <= last:
            raise Refusal(
                "stale_round" if round < first else "future_round",
                f"worker {worker} sent round {round}, but round {self.round} of barrier "
                f"{self.name!r} is open; send that, or call `join` to start it afresh",
                round=self.round,
            )

    def _not_member(self, worker: int) -> Refusal:
        return Refusal(
            "not_member",
            f"worker {worker} is no member of barrier {self.name!r}: it left, was dropped at a "
            "timeout, or never joined; call `join`",
        )


@internal
class DropMissing(Operation[BarrierTable]):
    """What a timeout does under `on_timeout: continue`."""

    op = "drop_missing"
    target = BarrierTable
    writes = True

    round: int
    workers: list[int]

    def plan(self, table: BarrierTable) -> Plan:
        late = set(table.missing()) if table.round == self.round else set()
        return table.remove(sorted(late.intersection(self.workers)))
