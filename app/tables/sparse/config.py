"""The config of a sparse table."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from ..arrays import Id
from ..base import KINDS, Table
from ..initializers import Uniform
from ..trainable import AnyInitializer, TrainableConfig

MAX_DIM = 65_536


@KINDS.register
class SparseConfig(TrainableConfig):
    kind: Literal["sparse"] = "sparse"
    dim: int = Field(ge=1, le=MAX_DIM)
    padding_id: Id | None = Field(None, description="Pulls as zeros, and is never stored.")
    initializer: AnyInitializer = Uniform()

    def build(self, epoch: str, tables: Mapping[str, Table[Any]]) -> Table[Any]:
        from .table import SparseTable  # which imports this module

        return SparseTable(self, epoch, tables)
