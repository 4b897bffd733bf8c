"""What dense and sparse tables share: an initializer, an optimizer, and held pushes."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import Field, SerializeAsAny, model_validator

from paramserver.protocol.layout import Share

from .activity import Activity
from .barrier import BarrierTable
from .base import Table, TableConfig, TableContext
from .global_step import GlobalStepTable
from .initializers import INITIALIZERS, Initializer
from .model import Name
from .operation import Fetch
from .optimizers import OPTIMIZERS, Optimizer
from .plan import Plan, Result, Shard, ShardTask
from .refusals import Refusal

AnyInitializer = Annotated[SerializeAsAny[Initializer], INITIALIZERS.validator()]
AnyOptimizer = Annotated[SerializeAsAny[Optimizer], OPTIMIZERS.validator()]

# The Python objects of a push that a shard holds, and of a table's note of a worker that pushed.
HELD_OVERHEAD, PUSHER_OVERHEAD = 1024, 128


class TrainableConfig(TableConfig):
    optimizer: AnyOptimizer
    mode: Literal["async", "sync"] = "async"
    barrier: Name | None = Field(None, description="In sync mode: pours this table each round.")
    reduce: Literal["mean", "sum", "mean_per_id"] = "mean"
    global_step: Name | None = Field(None, description="The table whose factor multiplies lr.")
    shards: int = Field(2, ge=1, le=256, description="Parts that can be worked on at once.")
    frozen: bool = Field(False, description="Refuse every write to the weights.")
    run_fields = ("mode", "barrier", "reduce")
    newer_fields: ClassVar[tuple[str, ...]] = ("frozen",)

    @model_validator(mode="after")
    def _sync_options_need_sync(self) -> Self:
        if self.mode != "sync" and (self.barrier or self.reduce != "mean"):
            raise ValueError('`barrier` and `reduce` are for sync tables; add "mode": "sync"')
        return self

    def references(self) -> dict[str, str]:
        named = {"barrier": self.barrier, "global_step": self.global_step}
        return {kind: name for kind, name in named.items() if name}

    def check_references(self, tables: Mapping[str, Table[Any]]) -> None:
        super().check_references(tables)
        if self.barrier and tables[self.barrier].config.staleness:
            raise Refusal(
                "invalid_reference",
                f"barrier: {self.barrier!r} has a staleness, so it pours nothing; "
                "use it beside async tables, or name a barrier without one",
            )


class PourStep(NamedTuple):
    """One step with what these workers have pushed."""

    workers: Sequence[int]
    divisor: int | None  # of the sum, or None for each id's count
    optimizer: Optimizer
    factor: float
    cost: int


HeldT = TypeVar("HeldT")


class TrainableShard(Shard, Generic[HeldT]):
    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, HeldT] = {}  # by worker
        self.held_sizes: dict[int, int] = {}
        self.held_bytes = 0

    def keep(self, worker: int, held: HeldT, size: int) -> None:
        """Hold this, of `size` bytes, in place of what was held for the worker."""
        self.held_bytes += size - self.held_sizes.get(worker, 0)
        self.held[worker], self.held_sizes[worker] = held, size

    def discard(self, worker: int) -> None:
        self.held.pop(worker, None)
        self.held_bytes -= self.held_sizes.pop(worker, 0)

    def take_held(self, workers: Sequence[int]) -> list[HeldT]:
        """What these workers have pushed, in their order. Anyone else's is discarded."""
        held, self.held, self.held_sizes, self.held_bytes = self.held, {}, {}, 0
        return [held[worker] for worker in workers if worker in held]


ConfigT = TypeVar("ConfigT", bound=TrainableConfig)


class Trainable(Table[ConfigT]):
    shards: Sequence[TrainableShard[Any]]

    def __init__(self, config: ConfigT, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        # How many values or rows `if_unset` has set so far, or None after any other write.
        self.set_so_far: int | None = 0
        self.held_pushes: Counter[int] = Counter()  # by worker
        self.held_rates: dict[int, float] = {}  # the `lr` that each worker's latest push gave
        self.held_cost = 0
        self.activity = Activity()

    @abstractmethod
    def mean_square(self, shard: Any) -> float | None:
        """The mean square of a sample of the shard's weights."""

    @abstractmethod
    def norm_length(self) -> int:
        """How many values a norm is of: a row's, or this server's share of a dense table."""

    @classmethod
    @abstractmethod
    def apply_held(cls, pours: Sequence[tuple[Self, PourStep]]) -> list[ShardTask]:
        """Step each of these tables once, with its held sum."""

    def optimizer_at(self, lr: float | None) -> Optimizer:
        optimizer = self.config.optimizer
        return optimizer if lr in (None, optimizer.lr) else optimizer.model_copy(update={"lr": lr})

    def factor(self) -> float:
        if self.config.global_step is None:
            return 1.0
        schedule = self.tables[self.config.global_step]
        assert isinstance(schedule, GlobalStepTable)
        return schedule.factor

    def check_not_frozen(self) -> None:
        if self.config.frozen:
            remedy = "to write to it, PATCH it with frozen = false, or write to a copy"
            raise Refusal("frozen", f"it is frozen; {remedy}")

    def accepts_set(self, if_unset: bool, start: int, count: int) -> bool:
        """Whether to apply a set. With `if_unset`, each part is applied once, in order."""
        if if_unset and self.set_so_far != start:
            return False
        self.set_so_far = start + count if if_unset else None
        return True

    @classmethod
    def close_round(
        cls, tables: Sequence[Self], workers: Sequence[int], factors: Mapping[str, float]
    ) -> Plan:
        pours = []
        for table in (table for table in tables if table.held_pushes):
            table.version += 1
            factor = factors.get(table.config.global_step or "", 1.0)
            pours.append((table, table._take_pour(workers, len(workers), factor)))
        return Plan(cls.apply_held(pours), cost=sum(pour.cost for _, pour in pours))

    def pour(self, workers: Sequence[int], mean_over: int, factor: float) -> Plan:
        if not self.held_pushes:
            return Plan()
        pour = self._take_pour(workers, mean_over, factor)
        return Plan(self.apply_held([(self, pour)]), cost=pour.cost)

    def _take_pour(self, workers: Sequence[int], mean_over: int, factor: float) -> PourStep:
        divisor = {"mean": max(1, mean_over), "sum": 1, "mean_per_id": None}[self.config.reduce]
        cost, self.held_cost = self.held_cost, 0
        rates, self.held_rates = self.held_rates, {}
        lr = next((rates[w] for w in workers if w in rates), None) if rates else None
        self.held_pushes.clear()
        return PourStep(workers, divisor, self.optimizer_at(lr), factor, cost)

    def discard_pushes(self, worker: int) -> Plan:
        self.held_rates.pop(worker, None)
        if self.held_pushes.pop(worker, None) is None:
            return Plan()
        return Plan([ShardTask([shard], partial(shard.discard, worker)) for shard in self.shards])

    def move(self, share: Share) -> Plan:
        for part in self.received:
            if "worker" in part:  # It may have pushed to the other server, and not yet to this one.
                self.held_pushes.setdefault(part["worker"], 0)
        return super().move(share)

    def holder(self, worker: int | None) -> int:
        """The key that a worker's push is held under. Without a barrier, all share one."""
        return (worker or 0) if self.config.barrier else 0

    def bytes_held(self) -> int:
        pushers = PUSHER_OVERHEAD * len(self.held_pushes)
        return pushers + sum([shard.held_bytes for shard in self.shards])

    def check_conversion(self, config: ConfigT) -> None:
        """Refuse a config that its contents cannot be converted to."""

    def must_rewrite(self, config: ConfigT) -> bool:
        """Whether this config needs the contents in another layout."""
        old, new = (
            (c.optimizer.type, c.optimizer.slots(), c.shards) for c in (self.config, config)
        )
        return old != new

    def changes_owners(self, config: ConfigT) -> bool:
        """Whether, with this config, some of the contents may belong on other servers."""
        return False

    @abstractmethod
    def bytes_as(self, config: ConfigT) -> int:
        """The memory that its contents take once converted."""

    def disk_bytes_as(self, config: ConfigT) -> int:
        return 0

    def verification(self) -> Sequence[Fetch]:
        """What reads all that it has on disk, and refuses damage."""
        return ()

    @abstractmethod
    def converted(self, config: ConfigT, share: Share, with_open_round: bool) -> Iterator[Result]:
        """What it has of that share of a table with this config, as parts for `fill`."""

    @abstractmethod
    def inherit(self, source: Self, state: Result) -> None:
        """Before a `fill`: take this state, which is the source's, as far as it applies."""

    def fill(self, *parts: Iterable[Result]) -> None:
        for part in chain(*parts):
            self.load(dict(part), self.share)

    def check_not_in_use(self, config: ConfigT) -> None:
        if config.frozen and self.held_pushes:
            remedy = "let the round close, or end the run" if self.config.barrier else "`pour` them"
            raise Refusal("table_in_use", f"it holds pushes; before freezing it, {remedy}")
        if not self.changes_mode(config):
            return
        barrier = self.tables.get(self.config.barrier or "")
        if isinstance(barrier, BarrierTable) and barrier.is_in_use:
            remedy = "to train apart from that run, `copy` it with mode async and no barrier"
            raise barrier.in_use(f"its table {self.name!r} must keep its mode ({remedy})")
        if barrier is None and self.held_pushes:
            raise Refusal("table_in_use", "it holds pushes; `pour` them before changing its mode")

    def reconfigure(self, config: ConfigT) -> Plan:
        workers = list(self.held_pushes) if self.changes_mode(config) else []
        return Plan.of_all([*map(self.discard_pushes, workers), super().reconfigure(config)])

    def changes_mode(self, config: ConfigT) -> bool:
        return any(
            getattr(config, name) != getattr(self.config, name) for name in config.run_fields
        )

    def state(self, with_open_round: bool) -> Result:
        held: Result = {"held_pushes": self.held_pushes, "held_rates": self.held_rates}
        own = {name: sorted(each.items()) if with_open_round else [] for name, each in held.items()}
        counts = {"offered": self.set_so_far, "revision": self.revision}
        return super().state(with_open_round) | counts | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.set_so_far, self.held_pushes = state["offered"], Counter(dict(state["held_pushes"]))
        self.held_rates = dict(state.get("held_rates", ()))
        self.revision = state.get("revision", 0)

    def stats(self) -> Result:
        held: Result = (
            {"held_pushes": self.held_pushes.total()} if self.config.mode == "sync" else {}
        )
        return super().stats() | held
