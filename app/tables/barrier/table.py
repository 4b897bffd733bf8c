"""A barrier's members, its rounds, and the callers that wait on them."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paramserver._layout import LEAD

from ..base import KINDS, Plan, Result, Site, Table, TableConfig
from ..differences import refuse_changes
from ..model import Count, Index, Model, Number
from ..operation import Operation, internal
from ..refusals import Refusal

logger = logging.getLogger("paramserver")

MAX_WORKERS = 65_536
_MEMBER_BYTES = 128
Worker = Annotated[int, Field(ge=0, lt=MAX_WORKERS)]
Workers = Annotated[int, Field(ge=1, le=MAX_WORKERS)]


@KINDS.register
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
        return super().overhead() + _MEMBER_BYTES * self.workers

    def build(self, epoch: str, site: Site) -> "BarrierTable":
        return BarrierTable(self, epoch, site)


class Decision(Model):
    """A change in who is in which round. It says all that is needed to follow it."""

    number: Index
    round: Index  # that was open
    members: list[Worker]  # from now on
    discarded: list[Worker]  # whose pushes in that round do not count
    factors: dict[str, Number] | None  # of the global steps, if it closes the round


class BarrierTable(Table[BarrierConfig]):
    """In a cluster, the lead's decides. The others follow its decisions, and check pushes."""

    def __init__(self, config: BarrierConfig, epoch: str, site: Site) -> None:
        super().__init__(config, epoch, site)
        self.round = 0  # the open one
        # The round that each member is to finish next. Past `round`, the member has arrived.
        self.members = dict.fromkeys(range(config.workers), 0)
        self.last_workers: list[int] = []
        self.decided = 0  # the number of the latest decision
        # Replaying the lead's log makes these again, so none is lost before all have heard it.
        self.unannounced: list[Decision] = []
        self._waiters: dict[tuple[int, int], asyncio.Future[Result | Refusal]] = {}
        self._waiting_since: float | None = None

    def missing(self) -> list[int]:
        return sorted(worker for worker, at in self.members.items() if at == self.round)

    def waited_seconds(self) -> float:
        return 0.0 if self._waiting_since is None else time.monotonic() - self._waiting_since

    def check_member(self, worker: int) -> None:
        if worker not in self.members:
            raise self._not_member(worker)

    def check_push(self, worker: int, round: int) -> None:
        self.check_member(worker)
        self._check_round(worker, round, first=self.round, last=self.round)

    def check_arrival(self, worker: int, round: int) -> None:
        if round == self.round - 1 and worker in self.last_workers:
            return
        self.check_member(worker)
        at = self.members[worker]
        last = min(at, self.round + self.config.staleness)
        self._check_round(worker, round, first=min(at, self.round) - 1, last=last)

    def arrive(self, worker: int, round: int) -> Plan:
        if self.members.get(worker) == round:
            self.members[worker] += 1
        if (worker, round) not in self._waiters:
            self._waiters[worker, round] = asyncio.get_running_loop().create_future()
        release = self._waiters[worker, round]
        plan = self._advance([])
        plan.release = release
        return plan

    def join(self, worker: int) -> Plan:
        # A call that the worker's former self left waiting must not count for the new one.
        self._take_out([worker])
        self.members[worker] = self.round
        return self._decide(discarded=[worker])

    def remove(self, workers: list[int]) -> Plan:
        self._take_out(workers)
        return self._advance([self._decide(discarded=workers)])

    def follow(self, decision: Decision) -> Plan:
        if decision.round != self.round:  # Writes were lost, so what is held is of another round.
            decision = decision.model_copy(
                update={"discarded": [*self.members, *decision.discarded]}
            )
        self.round = decision.round
        plan = self._carry_out(decision)
        self.members = dict.fromkeys(decision.members, self.round)
        return plan

    def due(self, now: float) -> Operation[Any] | None:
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

    def excuse(self, seconds: float) -> None:
        if self._waiting_since is not None:
            self._waiting_since += seconds

    def interrupt(self, refusal: Refusal) -> None:
        waiters, self._waiters, self._waiting_since = self._waiters, {}, None
        for release in waiters.values():
            release.set_result(refusal)

    def check_patch(self, config: BarrierConfig) -> None:
        refuse_changes(self.config, config, allowed=["timeout", "on_timeout", "min_workers"])

    def state(self, with_open_round: bool) -> Result:
        members = [[w, at if with_open_round else self.round] for w, at in self.members.items()]
        own: Result = {"round": self.round, "members": members, "last_workers": self.last_workers}
        unannounced = [*self.unannounced] if with_open_round else []
        own |= {"decided": self.decided, "unannounced": [d.model_dump() for d in unannounced]}
        return super().state(with_open_round) | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.round, self.last_workers = state["round"], state["last_workers"]
        self.members, self.decided = dict(state["members"]), state.get("decided", 0)
        self.unannounced = [Decision.parse(decision) for decision in state.get("unannounced", ())]

    def branch(self, epoch: str) -> None:
        super().branch(epoch)
        if not self.is_here:  # The lead's numbers may have started again.
            self.decided = 0

    def overhead(self) -> int:
        return super().overhead() + _MEMBER_BYTES * max(0, len(self.members) - self.config.workers)

    def stats(self) -> Result:
        return super().stats() | {
            "round": self.round,
            "members": sorted(self.members),
            "awaited": self.missing(),
            "waited_seconds": round(self.waited_seconds(), 3),
        }

    def _take_out(self, workers: Sequence[int]) -> None:
        for worker in workers:
            self.members.pop(worker, None)
        for key in [key for key in self._waiters if key[0] not in self.members]:
            self._waiters.pop(key).set_result(self._not_member(key[0]))
        if not self._waiters:
            self._waiting_since = None

    def _advance(self, plans: list[Plan]) -> Plan:
        """Close the rounds that everyone has finished, and release whoever may go on."""
        while self.members and min(self.members.values()) > self.round:
            self._waiting_since = None
            named = {table.config.references().get("global_step") for table in self.followers()}
            steps: list[Any] = [self.tables[name] for name in named if name]
            plans.append(self._decide([], factors={step.name: step.factor for step in steps}))
        # They are released before the pour has run, but whatever they ask next queues behind it.
        for key in [key for key in self._waiters if key[1] < self.round + self.config.staleness]:
            self._waiters.pop(key).set_result({"round": key[1], "workers": self._done(key[1])})
        if self._waiters and self._waiting_since is None:
            self._waiting_since = time.monotonic()
        return Plan.of_all(plans)

    def _decide(self, discarded: list[int], factors: dict[str, float] | None = None) -> Plan:
        decision = Decision.model_construct(
            number=self.decided + 1,
            round=self.round,
            members=sorted(self.members),
            discarded=discarded,
            factors=factors,
        )
        if self.share.servers > 1:
            self.unannounced.append(decision)
        return self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> Plan:
        self.decided, followers = decision.number, self.followers()
        plans = [table.discard_pushes(w) for table in followers for w in decision.discarded]
        if decision.factors is not None:
            self.round, self.last_workers = self.round + 1, decision.members
            plans += [table.close_round(decision.members, decision.factors) for table in followers]
        return Plan.of_all(plans)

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
