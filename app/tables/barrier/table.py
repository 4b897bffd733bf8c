"""A barrier's members, its rounds, and the callers that wait on them."""

import asyncio
import functools
import logging
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from ..base import Table, TableContext, kind
from ..model import Index, Model, Number
from ..operation import Operation, internal
from ..plan import Plan, Result
from ..refusals import Refusal
from .absences import Absences
from .config import MEMBER_BYTES, BarrierConfig, Worker
from .runs import Run

logger = logging.getLogger("paramserver")


class Decision(Model):
    """A change in who is in which round. Decisions are numbered, so duplicates can be ignored."""

    number: Index
    round: Index  # that was open
    discarded: list[Worker]  # whose pushes in that round do not count
    joined: bool = False  # whether those have joined, or else are out
    # Only if it closes a round or starts a run, so that each join need not list them all:
    members: list[Worker] | None = None
    factors: dict[str, Number] | None = None  # of the global steps
    config: dict[str, Any] | None = None  # from now on, if it starts a run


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
        self._waiting_since: float | None = None  # the timeout's clock
        self.absences = Absences()
        self.run: Run | None = None
        self._heard_at: float | None = None  # from any worker, since the last load

    @property
    def is_in_use(self) -> bool:
        """It depends on the clock, so replay must never ask."""
        if not self.members or self._heard_at is None:
            return False
        return bool(self._waiters) or time.monotonic() - self._heard_at < self.config.timeout

    def in_use(self, conflict: str) -> Refusal:
        return Refusal(
            "run_conflict",
            f"barrier {self.name!r} has a live sync run of {self.config.workers} workers, and "
            f"{conflict}. That run ends when its workers have closed their communicators, a "
            "checkpoint is loaded, `end_run` is called on the barrier, or none of them has been "
            f"heard from for {self.config.timeout:g} s",
            workers=self.config.workers,
        )

    def check_run(self, run: str | None) -> None:
        if run is not None and (self.run is None or self.run.id != run):
            raise Refusal(
                "run_ended",
                f"this worker's run at barrier {self.name!r} has ended; open a new communicator",
                workers=self.config.workers if self.run else None,
            )

    def missing(self) -> list[int]:
        return sorted(self._awaited)

    def waited_seconds(self) -> float:
        """On the timeout's clock, which stops when the callers are turned away."""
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
        self._heard_at = time.monotonic()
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
            self.absences.start_waiting()
        return plan

    def join(self, worker: int) -> Plan:
        self._heard_at = time.monotonic()
        return self._decide([worker], joined=True)

    def start_run(self, config: BarrierConfig) -> Plan:
        """All of its workers are members from the start, so that none steps alone."""
        self.run = Run(id=f"{self.epoch}-{self.decided + 1}")
        self.absences = Absences()
        everyone, fields = list(range(config.workers)), config.model_dump(mode="json")
        return self._decide(sorted(self.members), members=everyone, config=fields)

    def join_run(self, worker: int) -> Plan:
        """A worker that finished and is back has begun the job's next run, in the same rounds."""
        plans = []
        if self.run is None or worker in self.run.finished:
            self.run = self.run.successor() if self.run else Run(id=f"{self.epoch}-{self.decided}")
            plans.append(
                self._decide([], members=sorted({*self.members, *range(self.config.workers)}))
            )
        self.run.joined.add(worker)
        self.run.returning.discard(worker)
        return Plan.of_all([*plans, self.join(worker)])

    def leave(self, worker: int, is_finished: bool) -> Plan:
        if self.run is not None and is_finished and worker in self.run.returning:
            self.run.returning.remove(worker)
            return self.join(worker)  # The next run is waiting for it.
        if self.run is not None:
            self.run.joined.discard(worker)
            self.run.finished |= {worker} if is_finished else set()
        return self.remove([worker])

    def end_run(self) -> Plan:
        self.interrupt(Refusal("run_ended", f"the run at barrier {self.name!r} was ended"))
        self.absences = Absences()
        return self.remove(sorted(self.members))

    def remove(self, workers: list[int]) -> Plan:
        plan = self._advance([self._decide(workers)])
        self.run = self.run if self.members else None
        if not self._has_arrivals():
            self.absences.stop_waiting()
        return plan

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
            return DropMissing(round=self.round, workers=missing, at=time.time())
        detail = (
            f"barrier {self.name!r}, round {self.round}: workers {missing} did not arrive within "
            f"{config.timeout:g} s. The round is still open: restart them, or call `leave` for "
            "them, and call `barrier` again"
        )
        logger.warning("barrier %r timed out, waiting for workers %s", self.name, missing)
        self.absences.timeouts += 1
        self.interrupt(Refusal("barrier_timeout", detail, missing=missing, round=self.round))
        return None

    def extend_deadlines(self, seconds: float) -> None:
        if self._waiting_since is not None:
            self._waiting_since += seconds
        if self._heard_at is not None:
            self._heard_at += seconds

    def restart_clock(self) -> None:
        self._waiting_since = self._waiting_since and time.monotonic()

    def interrupt(self, refusal: Refusal) -> None:
        waiters, self._waiters, self._waiting_since = self._waiters, {}, None
        for own in waiters.values():
            for release in own.values():
                release.set_result(refusal)

    def check_patch(self, config: BarrierConfig) -> None:
        poured = [table.name for table in self.dependents() if "mode" in dict(table.config)]
        if config.staleness and poured:
            detail = f"staleness: with one it pours nothing, and it must pour {', '.join(poured)}"
            raise Refusal("table_in_use", f"{detail}; first make those async")

    def check_not_in_use(self, config: BarrierConfig) -> None:
        if self._changes_rounds(config) and self.is_in_use:
            raise self.in_use("its `workers` and `staleness` must stay")

    def reconfigure(self, config: BarrierConfig) -> Plan:
        """Every copy does this for itself, since a PATCH reaches all between the same decisions."""
        plans = []
        if self._changes_rounds(config):
            plans = self._discard_pushes(list(self.members))
            self.members = dict.fromkeys(range(config.workers), self.round)
            self.run, self._heard_at, self.absences = None, None, Absences()
            self._find_awaited()
            self.interrupt(Refusal("run_ended", f"barrier {self.name!r} was changed; call `join`"))
        return Plan.of_all([*plans, super().reconfigure(config)])

    def _changes_rounds(self, config: BarrierConfig) -> bool:
        return (config.workers, config.staleness) != (self.config.workers, self.config.staleness)

    def state(self, with_open_round: bool) -> Result:
        members = [[w, at if with_open_round else self.round] for w, at in self.members.items()]
        own: Result = {"round": self.round, "members": members, "last_workers": self.last_workers}
        unsent = [*self.unsent] if with_open_round else []
        own |= {"decided": self.decided, "unannounced": [d.model_dump() for d in unsent]}
        # A checkpoint keeps no joins or run: the workers may have changed before it is loaded.
        own["joins"] = sorted(self.joins.items()) if with_open_round else []
        own["run"] = self.run.state() if self.run and with_open_round else None
        if with_open_round and self.absences.dropped:
            own["dropped"] = [[worker, *when] for worker, when in self.absences.dropped.items()]
        return super().state(with_open_round) | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.round, self.last_workers = state["round"], state["last_workers"]
        self.members, self.decided = dict(state["members"]), state.get("decided", 0)
        self.joins = dict(state.get("joins", ()))
        self.run = Run.restored(state["run"]) if state.get("run") else None
        self.absences = Absences()
        for worker, missed, at in state.get("dropped", ()):
            self.absences.drop([worker], missed, at)
        if not all(self._may_go_on(at - 1) for at in self.members.values()):
            self.absences.start_waiting()
        self._heard_at = time.monotonic() if self.joins else None
        self._find_awaited()
        self.unsent = [Decision.parse(decision) for decision in state.get("unannounced", ())]

    def start_like(self, state: Result) -> None:
        self.restore(state | {"unannounced": []})

    def branch(self, epoch: str) -> None:
        super().branch(epoch)
        if not self.is_here:  # The lead's numbers may have started again.
            self.decided = 0

    def overhead(self) -> int:
        return super().overhead() + MEMBER_BYTES * max(0, len(self.members) - self.config.workers)

    def stats(self) -> Result:
        held_up = self.absences.waited_seconds() if self._has_arrivals() else 0.0
        return super().stats() | {
            "round": self.round,
            "members": sorted(self.members),
            "awaited": self.missing(),
            "run": self.run.id if self.run and self.is_in_use else None,
            "waited_seconds": round(held_up, 3),
            **self.absences.stats(),
        }

    def _has_arrivals(self) -> bool:
        return len(self._awaited) < len(self.members)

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
        self.absences.stop_waiting()
        if self._waiters:
            self.absences.start_waiting()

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
                self.absences.forget([worker])
        if decision.config is not None:
            self.config = BarrierConfig.parse(decision.config)
        if decision.members is not None and decision.factors is None:
            self.members = dict.fromkeys(decision.members, self.round) | self.members
            self.absences.forget(decision.members)
            self._find_awaited()
        elif decision.members is not None and decision.factors is not None:
            self.round, self.last_workers = self.round + 1, decision.members
            self._find_awaited()
            closing = decision.members, decision.factors
            by_kind: dict[type[Table[Any]], list[Table[Any]]] = {}
            for table in self.dependents():
                by_kind.setdefault(type(table), []).append(table)
            plans += [kind.close_round(tables, *closing) for kind, tables in by_kind.items()]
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
    at: float | None = None  # the Unix time, so that a replay gives the same; format 1 has none

    def plan(self, table: BarrierTable) -> Plan:
        late = set(table.missing()) if table.round == self.round else set()
        dropped = sorted(late.intersection(self.workers))
        if self.at is not None:
            table.absences.drop(dropped, self.round, self.at)
        return table.remove(dropped)
