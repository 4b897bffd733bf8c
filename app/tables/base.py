"""What every kind of table is made of: a config, and a table that may have shards.

A table's own attributes change only on the event loop, at the moment a write is committed.
Its shards change later, in the tasks of that write's plan, each under its shard's lock.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import xxhash

from paramserver.protocol.layout import LEAD, Share, overlaps

from .disk.folder import RowFolder
from .model import Model, Name
from .operation import Operation
from .plan import Plan, Result
from .refusals import Refusal
from .registry import Registry
from .views import View

_ANCESTORS = 16
_TABLE_OVERHEAD = 4096


class TableContext(NamedTuple):
    """What a table needs from its server: the other tables, and which share it holds."""

    tables: Mapping[str, "Table[Any]"]
    share: Share
    disk: RowFolder | None = None  # if it has a data directory


class SavedCounts(NamedTuple):
    """What a manifest says of one server's share of a table."""

    rows: int
    nbytes: int
    state: Result


class TableConfig(Model):
    name: Name
    kind: str
    examples: ClassVar[dict[str, dict[str, Any]]] = {}  # for OpenAPI, by the table's name
    run_fields: ClassVar[tuple[str, ...]] = ()  # They belong to the job, and the next may differ.

    def references(self) -> dict[str, str]:
        """The tables that this one names, by their kind, which is also the field's name."""
        return {}

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With these new names for itself and for the tables that it names."""
        fields = {"name": self.name, **self.references()}
        return self.model_copy(update={field: names.get(old, old) for field, old in fields.items()})

    def with_own_seeds(self) -> Self:
        """With the seeds that come from its name written out, so that they outlast that name."""
        return self

    def check_references(self, tables: Mapping[str, "Table[Any]"]) -> None:
        for kind, name in self.references().items():
            if name not in tables or tables[name].config.kind != kind:
                raise Refusal(
                    "invalid_reference",
                    f"{kind}: there is no {kind} table named {name!r}; create that first",
                )

    def check_storage(self, disk: RowFolder | None, size: int = 0) -> None:
        """Refuse it if it needs a disk that the server lacks, or that lacks `size` bytes."""

    def stored_like(self, other: "TableConfig") -> Self:
        """In memory or on disk, as that one is."""
        return self

    def home(self, share: Share) -> int | None:
        """The rank that has all of the table, or None if each server has a share or a copy."""
        return None

    def sources(self, share: Share, saved_by: Share) -> list[int]:
        """The ranks whose files hold this share, in a checkpoint that is divided as `saved_by`."""
        own, ranks = self.places(share), range(saved_by.servers)
        found = [rank for rank in ranks if overlaps(self.places(saved_by.of(rank)), own)]
        return found or [self.home(saved_by) or LEAD]

    @property
    def space(self) -> str:
        """What `places` are counted in."""
        return self.name

    def places(self, share: Share) -> list[range]:
        """What this share has: slots, elements, or all. Nothing if every server has a copy."""
        return []

    def bytes_needed(self, share: Share) -> int:
        """The memory that the table takes from the start."""
        return 0

    def overhead(self) -> int:
        """The memory of its Python objects, whatever it holds."""
        return _TABLE_OVERHEAD


KINDS: Registry[TableConfig] = Registry(
    "kind",
    tag="kind",
    aliases={
        "CommonDenseTable": "dense",
        "CommonSparseTable": "sparse",
        "SparseGeoTable": "geo",
        "BarrierTable": "barrier",
        "TensorTable": "tensor",
        "DenseTensorTable": "tensor",
        "GlobalStepTable": "global_step",
    },
)
ConfigT = TypeVar("ConfigT", bound=TableConfig)


class Table(Generic[ConfigT]):
    def __init__(self, config: ConfigT, epoch: str, context: TableContext) -> None:
        self.name = config.name
        self.config = config
        self.created_with = config
        self.epoch = epoch
        self.version = 0
        self.revision = 0  # It counts the PATCHes that clients' handles must notice.
        self.tables, self.share, self.disk = context
        # For each epoch that this one was loaded from, the last version that they share.
        self.ancestry: dict[str, int] = {}
        # In a cluster: the parts that other servers have sent, for a rewrite or a step of a resize.
        self.received: list[Result] = []

    @classmethod
    def bytes_to_load(
        cls, config: ConfigT, share: Share, saved: Mapping[Share, SavedCounts]
    ) -> int:
        """The least that this share takes once loaded from what its `sources` saved."""
        return config.bytes_needed(share)

    def reset(self) -> Plan:
        """Put the table in its first state."""
        return Plan()

    def dependents(self) -> list["Table[Any]"]:
        """The tables that name this one."""
        tables = self.tables.values()
        return [table for table in tables if self.name in table.config.references().values()]

    @property
    def is_here(self) -> bool:
        """False for the empty placeholder of a table that is all on another server."""
        return self.config.home(self.share) in (None, self.share.rank)

    def start_like(self, state: Result) -> None:
        """On a server that a resize adds, and that has no data yet: take the lead's `state`."""
        self.restore(state)

    def departure(self, taker: Share) -> Iterable[Result]:
        """The parts that this server gives to the one with that share. The table is locked."""
        return ()

    def move(self, share: Share) -> Plan:
        """Hold this share from now on: take in what was `received`, and drop what has left."""
        self.share = share
        self.version += 1
        return Plan()

    def rejoin(self, stats: Result) -> None:
        """This share was lost and made anew. Take what all shares have in common from another's."""

    @classmethod
    def close_round(
        cls, tables: Sequence[Self], workers: Sequence[int], factors: Mapping[str, float]
    ) -> Plan:
        """The barrier that these tables name has closed a round, at these learning-rate factors."""
        return Plan()

    def discard_pushes(self, worker: int) -> Plan:
        """This worker is starting the open round again, or is out of it."""
        return Plan()

    def timed_operation(self, now: float) -> Operation[Any] | None:
        """A timeout or expiry that is due. It is logged, so replay never reads the clock."""
        return None

    def extend_deadlines(self, seconds: float) -> None:
        """Add the length of a pause of writes to any running timeout."""

    def interrupt(self, refusal: Refusal) -> None:
        """Release the callers that wait on this table."""

    def state(self, with_open_round: bool) -> Result:
        """The table's own attributes as JSON, for `restore`."""
        return {"epoch": self.epoch, "version": self.version, "ancestry": self.ancestry}

    def restore(self, state: Result) -> None:
        self.epoch, self.version = state["epoch"], state["version"]
        self.ancestry = state["ancestry"]

    def restore_resharded(self, states: Sequence[Result]) -> None:
        """`restore`, from the states of its `sources` in a cluster of another size."""
        # Stamps now mean something else, so no delta may build on an earlier checkpoint.
        version = max(state["version"] for state in states)
        self.restore(states[0] | {"epoch": "resharded", "version": version, "ancestry": {}})

    def view(self, since: int | None, with_open_round: bool) -> View:
        """The shards' contents as of now, for `load`: all, or what changed after version `since`.

        No write is running, but writes go on while the view is read.
        """
        return View()

    def linked_view(self) -> tuple[View, Result]:
        """For the data directory's snapshot, which may refer to its files. And more for `state`."""
        return self.view(None, with_open_round=True), {}

    def prepare_load(self, state: Result) -> None:
        """Take what the layout depends on besides the config, before any `load`."""

    def preview(self, parts: Iterator[Result]) -> None:
        """Look at the deltas before `load`, so that it can skip the rows they delete."""

    def load(self, part: Result, origin: Share) -> None:
        """Take this share of a saved part. Parts come in order, before the table is served."""
        raise NotImplementedError

    def knows_changes_since(self, version: int) -> bool:
        return version == self.version

    def descends_from(self, epoch: str, version: int) -> bool:
        return version <= (self.ancestry | {self.epoch: self.version}).get(epoch, -1)

    def branch(self, epoch: str) -> None:
        """Start a new epoch after a load. The old one is kept, so that deltas can build on it."""
        self.ancestry = dict([*self.ancestry.items(), (self.epoch, self.version)][-_ANCESTORS:])
        self.epoch = epoch

    @property
    def is_as_loaded(self) -> bool:
        return self.version == next(reversed(self.ancestry.values()), None)

    def next_epoch(self) -> None:
        self.ancestry = {}
        # Derived from the old one, so that replaying the log gives the same one.
        self.epoch = xxhash.xxh64_hexdigest(self.epoch.encode())

    def check_patch(self, config: ConfigT) -> None:
        """Refuse a new config unless the live table can take it."""
        config.check_references(self.tables)

    def check_not_in_use(self, config: ConfigT) -> None:
        """Refuse a new config that would change what a running job relies on."""

    def reconfigure(self, config: ConfigT) -> Plan:
        self.config = config
        return Plan()

    def nbytes(self) -> int:
        """The memory of its contents."""
        return 0

    def overhead(self) -> int:
        return self.config.overhead()

    def bytes_held(self) -> int:
        """The memory of its held pushes."""
        return 0

    def bytes_promised(self) -> int:
        """The memory of the rows that its held pushes will make. No write may be running."""
        return 0

    def scratch(self) -> int:
        """The bytes that any write to it may need while it runs, however small that write is."""
        return 0

    def next_mapping(self) -> int:
        """The address space that the next few rows may ask for at once."""
        return 0

    def stats(self) -> Result:
        return {"rows": 0, "bytes": self.nbytes(), "version": self.version, "epoch": self.epoch}

    def describe(self) -> Result:
        place = {"home": self.config.home(self.share)} if self.share.servers > 1 else {}
        place |= {"revision": self.revision} if self.revision else {}
        return {"config": self.config.model_dump(mode="json"), "stats": self.stats(), **place}


TableT = TypeVar("TableT", bound=type[Table[Any]])
TABLE_CLASSES: dict[str, type[Table[Any]]] = {}  # by kind


def kind(config: type[TableConfig]) -> Callable[[TableT], TableT]:
    """Register a table class as the kind that this config describes."""

    def register(table: TableT) -> TableT:
        TABLE_CLASSES[KINDS.register(config).model_fields["kind"].default] = table
        return table

    return register


def build(config: TableConfig, epoch: str, context: TableContext) -> Table[Any]:
    """The table, which is usable once its `reset` plan has run."""
    return TABLE_CLASSES[config.kind](config, epoch, context)
