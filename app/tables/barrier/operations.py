"""Arriving at a barrier, joining it and leaving it."""

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from ..model import Index
from ..operation import NOTHING, CheckContext, Claims, Growth, Needs, Operation, internal, public
from ..plan import Plan
from ..refusals import Refusal
from .config import MEMBER_BYTES, JoinNumber, Worker
from .runs import RunOptions
from .table import BarrierTable, Decision


class _OfWorker(Operation[BarrierTable]):
    target = BarrierTable
    writes = True
    batchable = False
    example = {"worker": 0}
    example_table = "round"

    worker: Worker


@public
class Barrier(_OfWorker):
    """Finish a round, and wait until every member has. The round's held pushes are applied."""

    op = "barrier"
    repeatable = True
    reply = {"round": int, "workers": list[int] | None}
    example = {"worker": 0, "round": 0}

    round: Index
    join: JoinNumber = None
    run: str | None = Field(None, description="From `join`. It is refused once that run has ended.")
    brief: bool = Field(False, description="Give null for `workers`, who can be thousands.")

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        if not context.is_whole:
            table.check_join(self.worker, self.join)
            table.check_run(self.run)
            table.check_arrival(self.worker, self.round)
        return Needs(is_repeat=table.members.get(self.worker) != self.round)

    def plan(self, table: BarrierTable) -> Plan:
        return table.arrive(self.worker, self.round, self.brief)


@public
class Join(_OfWorker):
    """Become a member, discarding what this worker pushed in the open round.

    Gives that `round`, and a number for this `join`, to send with each push and arrival.
    """

    op = "join"
    reply = {"round": int, "join": int, "run": str | None}

    run: RunOptions | None = Field(None, description="Join the live run, or else start one.")
    # `check` reads the clock to decide this, and the log keeps its answer.
    starts: SkipJsonSchema[bool] = False

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        needs = Needs(growth=self._member_bytes(table))
        if self.run is None or context.is_whole or context.is_decided:
            return needs
        workers = self.run.applied_to(table.config).workers
        if not (starts := not table.is_in_use) and workers != table.config.workers:
            raise table.in_use(f"this job has {workers}")
        return needs._replace(instead=self.model_copy(update={"starts": starts}))

    def growth(self, table: BarrierTable, claims: Claims) -> Growth:
        return Growth(upkeep=self._member_bytes(table))

    def plan(self, table: BarrierTable) -> Plan:
        if self.run is None:
            plan = table.join(self.worker)
        else:
            start = [table.start_run(self.run.applied_to(table.config))] if self.starts else []
            plan = Plan.of_all([*start, table.join_run(self.worker)])
        run = table.run.id if table.run and self.run else None
        plan.result = {"round": table.round, "join": table.joins[self.worker], "run": run}.copy
        return plan

    def _member_bytes(self, table: BarrierTable) -> int:
        is_extra = self.worker >= table.config.workers and self.worker not in table.members
        added = max(0, self.run.workers - table.config.workers) if self.run else 0
        return MEMBER_BYTES * (is_extra + added)


@public
class Leave(_OfWorker):
    """Take a worker out, with its held pushes. This may close the open round."""

    op = "leave"

    join: JoinNumber = None
    run: str | None = Field(None, description="From `join`. It is refused once that run has ended.")
    finished: bool = Field(False, description="If it joins again, that begins the next run.")

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        if not context.is_whole:
            table.check_member(self.worker)
            table.check_join(self.worker, self.join)
            table.check_run(self.run)
        return NOTHING

    def plan(self, table: BarrierTable) -> Plan:
        return table.leave(self.worker, self.finished)


@public
class EndRun(Operation[BarrierTable]):
    """Take every worker out, with its held pushes, so that a different job can start."""

    op = "end_run"
    target = BarrierTable
    writes = True
    batchable = False
    example_table = "round"

    def plan(self, table: BarrierTable) -> Plan:
        return table.end_run()


@internal
class Follow(Operation[BarrierTable]):
    """The lead's decision, at another server. A duplicate is ignored."""

    op = "follow"
    target = BarrierTable
    writes = True
    repeatable = True
    for_every_copy = True

    epoch: str
    decision: Decision

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        if table.is_here:
            raise Refusal("wrong_server", "this server makes the decisions, and follows none")
        if self.epoch != table.epoch:
            detail = "it is in another epoch here; repeat the load or the create that broke off"
            raise Refusal("barrier_dropped", detail)
        return Needs(is_repeat=self.decision.number <= table.decided)

    def plan(self, table: BarrierTable) -> Plan:
        return Plan() if self.decision.number <= table.decided else table.follow(self.decision)
