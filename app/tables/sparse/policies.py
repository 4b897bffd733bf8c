"""When an id gets a row, and when it loses it."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from ..arrays import F64, U64
from ..model import Count, Model
from ..registry import Registry
from ..rows.hashing import uniforms

MAX_PENDING = 1_000_000


class Admission(Model):
    type: str
    max_pending: Count = Field(MAX_PENDING, description="The most ids being counted at once.")

    @abstractmethod
    def admits(self, table: str, ids: U64, counts: F64, pushed: F64, draw: int) -> NDArray[Any]:
        """For ids that have now occurred `counts` times, `pushed` of them in this push."""

    def seeded(self, table: str) -> Self:
        """One that admits to any table what this one admits to `table`."""
        return self


ADMISSIONS: Registry[Admission] = Registry("admission")


@ADMISSIONS.register
class CountAdmission(Admission):
    type: Literal["count"] = "count"
    threshold: Count

    def admits(self, table: str, ids: U64, counts: F64, pushed: F64, draw: int) -> NDArray[Any]:
        return counts >= self.threshold


@ADMISSIONS.register
class ProbabilityAdmission(Admission):
    """Each occurrence of an id admits it with chance p."""

    type: Literal["probability"] = "probability"
    p: float = Field(ge=0, le=1)
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = Field(
        None, description="By default it comes from the table's name."
    )

    @model_serializer(mode="wrap")
    def _seed_only_if_given(self, dump: SerializerFunctionWrapHandler) -> Any:
        """In a rolling upgrade, release 0.1.0 would refuse the field."""
        return {name: value for name, value in dump(self).items() if value is not None}

    def seed_of(self, table: str) -> int:
        default = xxhash.xxh64_intdigest(f"{table}/admission".encode())
        return default if self.seed is None else self.seed

    def seeded(self, table: str) -> Self:
        return self.model_copy(update={"seed": self.seed_of(table)})

    def admits(self, table: str, ids: U64, counts: F64, pushed: F64, draw: int) -> NDArray[Any]:
        seed = self.seed_of(table)
        occasions = ids + counts.astype(np.uint64).reshape(-1) * np.uint64(0xD1342543DE82EF95)
        numbers = uniforms(np.full(len(occasions), seed, np.uint64), draw, occasions, 1)
        admitted: NDArray[Any] = numbers > (1 - self.p) ** pushed
        return admitted


class Eviction(Model):
    max_rows: Count | None = Field(None, description="The least recently written go first.")
    ttl_seconds: Annotated[float, Field(gt=0, le=1e10)] | None = None
    max_unseen: Count | None = Field(None, description="Drop rows unwritten for so many shrinks.")
