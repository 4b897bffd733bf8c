"""Keeps torch's own optimizers working when `model.parameters()` gives them a placeholder."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..protocol.errors import InvalidInput
from ._placeholder import EmptyGradient, table_of


def watch() -> None:
    """torch has no hook for a new optimizer, so this wraps the method that gives one parameters."""
    add_param_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if placeholders := [p for p in param_group["params"] if table_of(p) is not None]:
            _adopt(self, placeholders)

    torch.optim.Optimizer.add_param_group = add  # type: ignore[method-assign]


def is_held(placeholder: Tensor) -> bool:
    return "_in_torch_optimizer" in vars(placeholder)


def _adopt(optimizer: torch.optim.Optimizer, placeholders: list[Tensor]) -> None:
    for placeholder in placeholders:
        vars(placeholder)["_in_torch_optimizer"] = True
    if "_placeholders" not in vars(optimizer):
        optimizer.register_step_pre_hook(_leave_rows)
        optimizer.register_step_post_hook(_leave_rows)  # A closure runs within the step.
        optimizer.register_load_state_dict_pre_hook(_with_placeholders)
    vars(optimizer).setdefault("_placeholders", []).extend(placeholders)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave_rows(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Its `zero_grad` may come before the rows' own `step`, and must then leave their gradient."""
    placeholders = vars(optimizer)["_placeholders"]
    if len(placeholders) == sum(len(group["params"]) for group in optimizer.param_groups):
        raise InvalidInput(
            f"{type(optimizer).__name__} cannot step table {table_of(placeholders[0])!r}, whose "
            "optimizer runs on the server. Use paramserver's Optimizer, or the embedding's step()"
        )
    for placeholder in placeholders:
        if isinstance(placeholder.grad, EmptyGradient):
            placeholder.grad.is_owed = True
            placeholder.grad = None


def _with_placeholders(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A state dict from before modules had a placeholder gets an unused index for each."""
    groups = [dict(group) for group in state["param_groups"]]
    for saved, group in zip(groups, optimizer.param_groups, strict=False):
        is_real = [table_of(p) is None for p in group["params"]]
        if len(saved["params"]) == sum(is_real) < len(is_real):
            indexes = iter(saved["params"])
            saved["params"] = [next(indexes) if each else -1 for each in is_real]
            saved.pop("param_names", None)
    return state | {"param_groups": groups}
