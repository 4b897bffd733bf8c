"""Under DistributedDataParallel, each rank has its own rows' gradient, and all have one dense."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ._gradient import Gradient


def ranks_of(model: nn.Module) -> Any:
    """The process group that trains the dense parameters, if there is one."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    group = getattr(model, "process_group", None) or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


def mean_gradient(gradient: Gradient, dim: int, like: Tensor, ranks: Any) -> Tensor:
    """The table's gradient averaged over the ranks, as a sync round will apply it."""
    values, ids = gradient.values, torch.from_numpy(gradient.ids.view(np.int64))
    if values is None:
        values, ids = torch.empty(0, dim), ids[:0]
    sizes = _gather(torch.tensor([len(ids)], device=like.device), [1] * ranks.size(), ranks)
    ids = _gather(ids.to(like.device), sizes.tolist(), ranks)
    values = _gather(values.to(like.device, torch.float32), sizes.tolist(), ranks)
    distinct, places = ids.unique(return_inverse=True)
    return values.new_zeros(len(distinct), dim).index_add_(0, places, values) / len(sizes)


def _gather(own: Tensor, sizes: Sequence[int], ranks: Any) -> Tensor:
    padded = torch.cat([own, own.new_zeros(max(*sizes, 1) - len(own), *own.shape[1:])])
    parts = [torch.empty_like(padded) for _ in sizes]
    distributed.all_gather(parts, padded, ranks)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
