"""The config of a sparse table."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator

from paramserver.protocol.layout import Share

from ..arrays import Id
from ..base import TableConfig
from ..disk.folder import RowFolder, required
from ..initializers import Uniform
from ..remainders import SLOT_SPACE
from ..rows.codecs import RowType
from ..trainable import AnyInitializer, TrainableConfig
from .accessors import ACCESSORS, Accessor, Default
from .policies import ADMISSIONS, MAX_PENDING, Admission, Eviction
from .storage import STORAGES, InMemory, OnDisk, Storage

MAX_DIM = 1 << 20  # The server's --max-dim is usually lower.
# A bound is shared out among the shards, which is fair only when each share is large.
_SMALLEST_SHARE = 50_000
_SHARD_OVERHEAD = 10_240


class SparseConfig(TrainableConfig):
    kind: Literal["sparse"] = "sparse"
    dim: int = Field(ge=1, le=MAX_DIM)
    dtype: RowType = Field("float32", description="How weights are stored. Pulls give float32.")
    padding_id: Id | None = Field(None, description="Pulls as zeros, and is never stored.")
    initializer: AnyInitializer = Uniform()
    accessor: Annotated[SerializeAsAny[Accessor], ACCESSORS.validator()] = Default()
    admission: Annotated[SerializeAsAny[Admission], ADMISSIONS.validator()] | None = None
    eviction: Eviction = Eviction()
    namespace: str = Field("", max_length=256, description="Text keys are hashed with it.")
    keep_keys: bool = Field(False, description="Store each row's text key with the row.")
    storage: Annotated[SerializeAsAny[Storage], STORAGES.validator()] = InMemory()
    newer_fields = (*TrainableConfig.newer_fields, "dtype", "namespace", "keep_keys", "storage")
    examples = {"items": {"dim": 2, "optimizer": {"type": "adagrad", "lr": 0.1}}}

    @field_validator("eviction", mode="before")
    @classmethod
    def _null_is_none(cls, eviction: Any) -> Any:
        return {} if eviction is None else eviction

    def with_own_seeds(self) -> Self:
        admission = self.admission and self.admission.seeded(self.name)
        own = {"initializer": self.initializer.seeded(self.name), "admission": admission}
        return self.model_copy(update=own)

    @property
    def is_on_disk(self) -> bool:
        return type(self.storage) is OnDisk

    def check_storage(self, disk: RowFolder | None, size: int = 0) -> None:
        if self.is_on_disk:
            required(disk).check_room(size)

    def stored_like(self, other: TableConfig) -> Self:
        return self.model_copy(update={"storage": getattr(other, "storage", self.storage)})

    @property
    def space(self) -> str:
        return SLOT_SPACE

    def places(self, share: Share) -> list[range]:
        return share.slots()

    def shard_count(self) -> int:
        bound = min(self.eviction.max_rows or 2**63, self.max_pending() or 2**63)
        return max(1, min(self.shards, bound // _SMALLEST_SHARE))

    def max_pending(self) -> int:
        """How many ids may be waiting for a row. It is 0 if every id gets one at once."""
        if self.admission is not None:
            return self.admission.max_pending
        return MAX_PENDING if self.accessor.filters() else 0

    def tallies(self) -> tuple[str, ...]:
        """What is added up and stored for each id."""
        return (*(["count"] if self.admission else []), *self.accessor.tallies)

    def pushed_tallies(self) -> tuple[str, ...]:
        """What a push carries for each id, beside its gradient."""
        return self.tallies() + (("count",) if self.reduce == "mean_per_id" else ())

    def overhead(self) -> int:
        return super().overhead() + _SHARD_OVERHEAD * self.shards
