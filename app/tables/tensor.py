"""Tensor tables: named variables, which come back exactly as they were sent."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, model_validator

from paramserver.protocol.layout import Share

from .arrays import Integers, check_boundaries, check_rows, from_lists
from .base import SavedCounts, Table, TableConfig, TableContext, kind
from .model import Index
from .operation import NOTHING, CheckContext, Needs, Operation, public
from .plan import Plan, Result
from .refusals import Refusal, quoted
from .remainders import ALL, Resumable
from .views import View

DType = Literal["float32", "float64", "int32", "int64", "bool"]
VariableName = Annotated[str, Field(min_length=1, max_length=256)]

_JSON_TYPES: dict[str, set[type]] = {
    "float32": {int, float},
    "float64": {int, float},
    "int32": {int},
    "int64": {int},
    "bool": {bool},
}
_VARIABLE_OVERHEAD = 768
_LIST_BYTES, _OFFSET_BYTES = 96, 40  # `lod` is kept as Python's lists and integers


def _size(variable: Mapping[str, Any]) -> int:
    rows = variable.get("rows")
    arrays: int = variable["values"].nbytes + (0 if rows is None else rows.nbytes)
    lod = sum(_LIST_BYTES + _OFFSET_BYTES * len(level) for level in variable.get("lod") or ())
    return _VARIABLE_OVERHEAD + len(variable["name"].encode(errors="replace")) + arrays + lod


def _values(value: Any, info: ValidationInfo) -> NDArray[Any]:
    dtype = info.data.get("dtype")
    if isinstance(value, np.ndarray):
        if value.dtype.name != dtype if dtype else value.dtype.name not in _JSON_TYPES:
            raise ValueError(f"the tensor is {value.dtype}; send {dtype or ', '.join(_JSON_TYPES)}")
        if any(size > max(value.size, 2**20) for size in value.shape[:-1]):
            raise ValueError(f"the shape {list(value.shape)} is too large for an empty tensor")
        array = value.copy()  # A view would keep the whole request alive.
    else:
        lists = value if isinstance(value, list) else [value]
        array = from_lists(
            lists, np.dtype(dtype or "float32").type, _JSON_TYPES[dtype or "float32"]
        )
        if dtype is None and (np.abs(array) >= 2**24).any() and np.array(lists).dtype.kind != "f":
            raise ValueError('float32 would round integers this large; add "dtype": "int64"')
        array = array if lists is value else array.reshape(())
    if not np.isfinite(array).all():
        position = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"the value at {position} is not a finite {array.dtype}")
    return array


Values = Annotated[NDArray[Any], PlainValidator(_values), WithJsonSchema({})]


class TensorConfig(TableConfig):
    kind: Literal["tensor"] = "tensor"
    examples = {"variables": {}}

    def home(self, share: Share) -> int | None:
        return share.home_of(self.name)

    def places(self, share: Share) -> list[range]:
        return [range(*ALL)] if self.home(share) == share.rank else []


@kind(TensorConfig)
class TensorTable(Table[TensorConfig]):
    """A variable is replaced whole and never changed, so this table needs no shards."""

    def __init__(self, config: TensorConfig, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        self.variables: dict[str, Result] = {}
        self._nbytes = 0

    @classmethod
    def bytes_to_load(
        cls, config: TensorConfig, share: Share, saved: Mapping[Share, SavedCounts]
    ) -> int:
        is_here = config.home(share) == share.rank
        return is_here * sum(counts.nbytes for counts in saved.values())

    def growth(self, variable: Mapping[str, Any]) -> int:
        replaced = self.variables.get(variable["name"])
        return _size(variable) - (_size(replaced) if replaced else 0)

    def put(self, variable: Result) -> None:
        self._nbytes += self.growth(variable)
        self.variables[variable["name"]] = variable

    def nbytes(self) -> int:
        return self._nbytes

    def view(self, since: int | None, with_open_round: bool) -> View:
        return View([*self.variables.values()])

    def load(self, part: Result, origin: Share) -> None:
        if self.is_here:
            self.put(part)

    def departure(self, taker: Share) -> Iterable[Result]:
        return [*self.variables.values()]

    def move(self, share: Share) -> Plan:
        plan = super().move(share)
        if not self.is_here:
            self.variables, self._nbytes = {}, 0
        for variable in self.received:
            self.put(variable)
        return plan

    def stats(self) -> Result:
        names = sorted(self.variables)
        return super().stats() | {"rows": len(names), "variables": names}


@public
class Send(Resumable, Operation[TensorTable]):
    """Store a variable: plain, with LoD offsets, or as selected rows of a taller tensor."""

    op = "send"
    target = TensorTable
    example_table = "variables"
    writes = True
    example = {"name": "words", "values": [3, 1, 4], "dtype": "int64", "lod": [[0, 1, 3]]}

    name: VariableName
    dtype: DType | None = Field(None, description="By default the tensor's, or in JSON float32.")
    values: Values
    lod: list[list[Index]] | None = Field(None, description="Offsets, outermost level first.")
    rows: Integers | None = Field(None, description="The row that each of `values` stands for.")
    height: Index | None = None

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        count = len(self.values) if self.values.ndim else -1
        if (self.rows is None) != (self.height is None) or (self.lod and self.rows is not None):
            raise ValueError("give `rows` and `height` together, and then no `lod`")
        if self.rows is not None and self.height is not None:
            if len(self.rows) != count:
                raise ValueError(f"values must have a row for each of the {len(self.rows)} rows")
            check_rows(self.rows, self.height)
        for level, offsets in reversed(list(enumerate(self.lod or []))):
            check_boundaries(f"lod[{level}]", np.array(offsets, np.int64), count)
            count = len(offsets) - 1
        return self

    def check(self, table: TensorTable, context: CheckContext) -> Needs:
        return Needs(growth=max(0, table.growth(self.__dict__)))

    def plan(self, table: TensorTable) -> Plan:
        if self.done:
            return Plan()
        variable = {
            name: value
            for name, value in self
            if value is not None and name not in Resumable.model_fields
        }
        if self.rows is not None:
            variable["rows"] = self.rows.copy()
        table.put(variable | {"dtype": self.values.dtype.name})
        return Plan()


@public
class Recv(Operation[TensorTable]):
    """Read a variable, with the fields that it was sent with."""

    op = "recv"
    target = TensorTable
    example_table = "variables"
    checked_by_owners = True
    reply = {"name": str, "dtype": DType, "values": Values}
    example = {"name": "words"}

    name: VariableName

    def check(self, table: TensorTable, context: CheckContext) -> Needs:
        if variable := table.variables.get(self.name):
            return Needs(values=variable["values"].nbytes // 4)
        earlier = (call.operation for call in context.earlier if call.target is table)
        is_sent = any(isinstance(each, Send) and each.name == self.name for each in earlier)
        if not is_sent and not context.is_whole:
            raise Refusal(
                "variable_not_found",
                f"there is no variable {quoted(self.name)}, only "
                f"{quoted(sorted(table.variables))}; `send` it first",
            )
        return NOTHING

    def plan(self, table: TensorTable) -> Plan:
        return Plan(result=table.variables[self.name].copy)
