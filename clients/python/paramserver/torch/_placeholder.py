"""The empty parameter that stands for a module's rows, and what keeps it from misleading anyone.

torch freezes a model and drops its gradients through `parameters()`, so the rows need one there.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from ..protocol.errors import InvalidInput

_DESCRIBING = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "is_meta"}
_DESCRIBING |= {"is_floating_point", "layout", "is_sparse"}
_FILLING = {"normal_", "uniform_", "constant_", "fill_", "zero_", "kaiming_uniform_"}
_CLIPPING = {"mul_", "div_", "clamp_", "clip_"}
_CLIPPING |= {"_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_"}
_EDITING = {"copy_", "add_", "sub_", "mul_", "div_", "lerp_", "clamp_", "clip_", "masked_fill_"}
_EDITING |= {"normal_", "uniform_", "fill_", "zero_", "__iadd__", "__isub__", "__imul__"}
_DATA, _GRAD = (vars(torch._C.TensorBase)[name] for name in ("data", "grad"))


def _name_of(function: Any) -> str:
    """A property reaches `__torch_function__` as its descriptor's `__get__` or `__set__`."""
    name: str = function.__name__
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def _instances(cls: type, arguments: Any) -> list[Any]:
    flat = (x for each in arguments for x in (each if isinstance(each, list | tuple) else [each]))
    return [each for each in flat if isinstance(each, cls)]


def warn_of_initializing(table: str) -> None:
    warnings.warn(
        f"the rows of table {table!r} are on the server, so this does not initialize them. Create "
        "the table with an `initializer`, or set rows with table.assign() or from_torch()",
        RuntimeWarning,
        stacklevel=4,
    )


def _warn_of_scaling(table: str) -> None:
    warnings.warn(
        f"clipping or scaling the gradients of model.parameters() misses the rows of table "
        f"{table!r}. Step them with paramserver's Optimizer, and call its clip_grad_norm_(), or "
        "clip the params of its param_groups",
        RuntimeWarning,
        stacklevel=3,
    )


class Weight(nn.Parameter):
    """What `.weight` gives. It freezes the module, and refuses to pass for the rows."""

    placeholder: Tensor
    table: str

    @classmethod
    def of(cls, placeholder: Tensor, table: str) -> Self:
        weight = cls(placeholder.detach(), requires_grad=False)
        weight.placeholder, weight.table = placeholder, table
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the rows of table {self.table!r}>"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        weight = _instances(cls, [*args, *kwargs.values()])[0]
        if name in _DESCRIBING or name in ("requires_grad", "requires_grad_"):
            result = function(weight.placeholder, *args[1:], **kwargs)
            return weight if result is weight.placeholder else result
        if name in ("data", "detach") and len(args) == 1:
            return weight
        if name in _FILLING:
            warn_of_initializing(weight.table)
            return weight
        raise InvalidInput(
            f"the weight is table {weight.table!r} on the server, so it has no `{name}` here. Call "
            "the module or to_torch() to read rows, and table.assign() or from_torch() to set "
            "them. To tie weights, give two modules one table. paramserver's Optimizer steps them, "
            "and has their gradient in its param_groups"
        )


class Parameters(dict[str, Any]):
    """A module's `_parameters`. torch.func puts back what `.weight` gave it."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value.placeholder if isinstance(value, Weight) else value)


class EmptyGradient(Tensor):
    """A placeholder's `grad` while the real one is kept from it. It notes what is done to it."""

    table: str
    is_zeroed = False
    is_owed: bool  # A torch optimizer has stepped the rest of this gradient.

    @classmethod
    def of(cls, placeholder: Tensor, table: str, is_owed: bool) -> Self:
        gradient = placeholder.detach().as_subclass(cls)
        gradient.table, gradient.is_owed = table, is_owed
        return gradient

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _name_of(function)
        if name in ("data", "detach") and len(args) == 1:
            return args[0]
        if name in ("zero_", "_foreach_zero_"):
            for gradient in _instances(cls, args):
                gradient.is_zeroed = True
        elif name in _CLIPPING:
            _warn_of_scaling(_instances(cls, args)[0].table)
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("norm", "linalg_vector_norm"):  # The infinity norm refuses empty tensors.
                return args[0].new_zeros(())
            return function(*args, **(kwargs or {}))


def _warn_of_editing(placeholder: Tensor) -> None:
    warnings.warn(
        f"an edit of model.parameters() misses the rows of table {table_of(placeholder)!r}. Set "
        "rows with table.assign() or from_torch(), bring them back with client.load_checkpoint(), "
        "or give the table's optimizer a weight_decay or weight_bounds",
        RuntimeWarning,
        stacklevel=3,
    )


def _warning_method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (args and args[0] is self):  # load_state_dict() copies it onto itself.
            _warn_of_editing(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


class _Data(Tensor):
    """A placeholder's `data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class Placeholder(nn.Parameter):
    """An ordinary parameter to torch's own code, which warns of what callers do to it in place."""

    @property
    def data(self) -> Tensor:
        data = _DATA.__get__(self).as_subclass(_Data)
        vars(data)["_stands_for"] = table_of(self)
        return cast(Tensor, data)

    @data.setter
    def data(self, values: Tensor) -> None:
        _warn_of_editing(self)
        _DATA.__set__(self, values)

    @property
    def grad(self) -> Tensor | None:
        return cast(Tensor | None, _GRAD.__get__(self))

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        """A gradient that was made from the gathered one takes its place."""
        if gradient is None or (gathered := _GRAD.__get__(self)) is None:
            _GRAD.__set__(self, gradient)
        elif isinstance(gathered, EmptyGradient):
            if gradient is not gathered:
                _warn_of_scaling(gathered.table)
        else:
            gathered.copy_(gradient)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        warnings.warn(
            f"a hook on model.parameters() misses the gradient of table {table_of(self)!r}. "
            "Register it on the embedding's output instead",
            RuntimeWarning,
            stacklevel=2,
        )
        return Tensor.register_hook(self, lambda gradient: None)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its module marks it again."""
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


for _name in _EDITING:
    setattr(Placeholder, _name, _warning_method(_name))
    setattr(_Data, _name, _warning_method(_name))


def mark(placeholder: Tensor, table: str) -> None:
    vars(placeholder)["_stands_for"] = table
    if type(placeholder) is nn.Parameter:
        placeholder.__class__ = Placeholder


def unmark(placeholder: Tensor) -> None:
    """For as long as torch itself replaces its data."""
    if type(placeholder) is Placeholder:
        placeholder.__class__ = nn.Parameter  # type: ignore[assignment]


def table_of(parameter: Tensor) -> str | None:
    """The table that this parameter stands for, if it is a placeholder."""
    return vars(parameter).get("_stands_for")


def set_grad(placeholder: Tensor, gradient: Tensor | None) -> None:
    """`grad` checks the shape and the dtype only when it is assigned."""
    if gradient is None or isinstance(gradient, EmptyGradient):
        _GRAD.__set__(placeholder, gradient)
    else:
        values, gradient.data = gradient.data, _DATA.__get__(placeholder)
        _GRAD.__set__(placeholder, gradient)
        gradient.data = values


def warn_if_differentiated(placeholder: Tensor) -> None:
    """A backward pass gives a placeholder nothing, unless it is taken for the rows."""
    reference = weakref.ref(placeholder)

    def hook(gradient: Tensor | None) -> None:
        if gradient is None or (placeholder := reference()) is None:
            return
        warnings.warn(
            "a penalty on model.parameters(), or autograd.grad() of them, misses the rows of table "
            f"{table_of(placeholder)!r}. Use the embedding's output for that, or give the table's "
            "optimizer a weight_decay",
            RuntimeWarning,
            stacklevel=2,
        )
        gathered, placeholder.grad = placeholder.grad, None  # The two cannot be added.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: set_grad(placeholder, gathered))

    Tensor.register_hook(placeholder, hook)  # type: ignore[no-untyped-call]
