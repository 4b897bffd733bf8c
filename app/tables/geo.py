"""Geo tables: sparse rows to which trainers add the changes that they made locally."""

from typing import Literal

from .barrier.table import Workers
from .base import KINDS, TableContext
from .operation import public
from .optimizers.sgd import Sum
from .sparse import SparseConfig, SparseTable
from .sparse.changes import Changes


@KINDS.register
class GeoConfig(SparseConfig):
    kind: Literal["geo"] = "geo"  # type: ignore[assignment]
    workers: Workers
    optimizer: Sum = Sum()
    mode: Literal["async"] = "async"
    examples = {"averaged": {"dim": 2, "workers": 2}}

    def build(self, epoch: str, context: TableContext) -> "GeoTable":
        return GeoTable(self, epoch, context)


class GeoTable(SparseTable):
    pass


@public
class PullGeoParam(Changes):
    """`changes`, under the name that PaddlePaddle gives it."""

    op = "pull_geo_param"
    target = GeoTable
    example_table = "averaged"
