"""Geo tables: sparse rows to which trainers add the changes that they made locally."""

from typing import Literal

from .barrier.config import Workers
from .base import kind
from .operation import public
from .optimizers.sgd import Sum
from .sparse import SparseConfig, SparseTable
from .sparse.changes import Changes


class GeoConfig(SparseConfig):
    kind: Literal["geo"] = "geo"  # type: ignore[assignment]
    workers: Workers
    optimizer: Sum = Sum()
    mode: Literal["async"] = "async"
    examples = {"averaged": {"dim": 2, "workers": 2}}


@kind(GeoConfig)
class GeoTable(SparseTable):
    pass


@public
class PullGeoParam(Changes):
    """`changes`, under the name that PaddlePaddle gives it."""

    op = "pull_geo_param"
    target = GeoTable
    example_table = "averaged"
