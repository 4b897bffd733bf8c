"""The work that a committed operation leaves for the shards to do."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .refusals import Refusal

Result = dict[str, Any]

# About a millisecond of work. Below it, a hop to a thread costs more than it frees.
THREAD_COST = 200_000


class Shard:
    """A part of a table's state, and the lock that guards it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.last_task: asyncio.Task[None] | None = None  # queued here, and not finished


class ShardTask(NamedTuple):
    shards: Sequence[Shard]  # It runs with all their locks.
    run: Callable[[], object]


class LongWork(Protocol):
    def run(self) -> None: ...


@dataclass(slots=True)
class Plan:
    """The work that an operation leaves to do once it is committed. It cannot be refused."""

    tasks: Sequence[ShardTask] = ()
    result: Callable[[], Result] = dict  # called after the tasks
    cost: int = 0  # roughly, the values touched; costly plans run in threads
    result_cost: int = 0
    in_turn: bool = False  # whether each task needs the one before it to have finished
    event: str | None = None  # for the server's log, after the table's name
    # For a call that waits on other callers: its result, or why there will be none.
    release: "asyncio.Future[Result | Refusal] | None" = None
    rewrite: LongWork | None = None  # the `Rewrite` that makes a whole table, beside the queue

    @classmethod
    def of_all(cls, plans: Sequence["Plan"]) -> "Plan":
        tasks = [step for plan in plans for step in plan.tasks]
        return cls(tasks, cost=sum(plan.cost for plan in plans))
