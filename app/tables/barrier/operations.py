"""Arriving at a barrier, joining it and leaving it."""

from pydantic import Field

from ..model import Index
from ..operation import NOTHING, CheckContext, Claims, Growth, Needs, Operation, internal, public
from ..plan import Plan
from ..refusals import Refusal
from .table import MEMBER_BYTES, BarrierTable, Decision, JoinNumber, Worker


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
    brief: bool = Field(False, description="Give null for `workers`, who can be thousands.")

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        if not context.is_whole:
            table.check_join(self.worker, self.join)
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
    reply = {"round": int, "join": int}

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        return Needs(growth=self._member_bytes(table))

    def growth(self, table: BarrierTable, claims: Claims) -> Growth:
        return Growth(upkeep=self._member_bytes(table))

    def _member_bytes(self, table: BarrierTable) -> int:
        is_extra = self.worker >= table.config.workers and self.worker not in table.members
        return MEMBER_BYTES * is_extra

    def plan(self, table: BarrierTable) -> Plan:
        plan = table.join(self.worker)
        plan.result = {"round": table.round, "join": table.joins[self.worker]}.copy
        return plan


@public
class Leave(_OfWorker):
    """Take a worker out, with its held pushes. This may close the open round."""

    op = "leave"

    join: JoinNumber = None

    def check(self, table: BarrierTable, context: CheckContext) -> Needs:
        if not context.is_whole:
            table.check_member(self.worker)
            table.check_join(self.worker, self.join)
        return NOTHING

    def plan(self, table: BarrierTable) -> Plan:
        return table.remove([self.worker])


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
