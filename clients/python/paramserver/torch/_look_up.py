"""Looks features up: one request, in which each table's distinct ids go once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._communicators import Geo
from ..protocol.arrays import Floats, Ids
from ..protocol.errors import InvalidInput
from ..transport.io import Blocking
from ._ids import Distinct, Tallies, ids_of
from ._module import NO_TRACING, Lookup
from ._rows import Rows

Feature = tuple[Lookup, Sequence[Any]]  # a module, and the arguments of its forward call
Feedback = Mapping[str, Any]  # `shows` and `clicks`, where they are given


class Group(NamedTuple):
    """The features that read one table in the same way."""

    rows: Rows
    is_training: bool
    is_trained: bool
    numbers: list[int]
    ids: Ids


def groups_of(features: Sequence[Feature]) -> list[Group]:
    numbers: dict[tuple[Rows, bool, bool], list[int]] = {}
    for number, (module, _) in enumerate(features):
        key = module._rows, module.training, module._is_training_rows()
        numbers.setdefault(key, []).append(number)
    return [
        Group(*key, own, np.concatenate([ids_of(features[n][1][0]) for n in own]))
        for key, own in numbers.items()
    ]


def look_up(features: Sequence[Feature], shows: Any = None, clicks: Any = None) -> list[Tensor]:
    """Each feature's output."""
    if not features:
        return []
    if _is_traced(features[0][1][0]):
        raise InvalidInput(NO_TRACING)
    groups = groups_of(features)
    relay = groups[0].rows.relay
    feedback = {n: each for n, each in [("shows", shows), ("clicks", clicks)] if each is not None}
    if feedback and (isinstance(relay, Geo) or not any(g.rows.takes_clicks for g in groups)):
        raise InvalidInput('shows and clicks need a table with accessor="ctr", outside geo mode')
    distinct = [group.rows.distinct(group.ids) for group in groups]
    pulls = [
        (group.rows.table, group.rows.table._pull(each.ids, training=group.is_training))
        for group, each in zip(groups, distinct, strict=True)
    ]
    outputs: dict[int, Tensor] = {}
    for group, each, pulled in zip(
        groups, distinct, Blocking.drive(relay._pull_all(pulls)), strict=True
    ):
        own = [features[n] for n in group.numbers]
        outputs |= zip(group.numbers, _spread(own, group, each, pulled, feedback), strict=True)
    return [outputs[number] for number in range(len(features))]


def _is_traced(input: Any) -> bool:
    return (
        isinstance(input, torch.fx.Proxy | torch._subclasses.FakeTensor)
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
    )


def _spread(
    features: list[Feature], group: Group, distinct: Distinct, pulled: Floats, feedback: Feedback
) -> list[Tensor]:
    first = features[0][0]
    device = first._placeholder.device
    if device.type == "cpu":
        device = features[0][1][0].device
    if group.is_trained and torch.is_grad_enabled():
        tallies: Tallies = {"counts": distinct.counts}
        if group.rows.takes_clicks:
            tallies |= _shows_and_clicks(features, distinct, feedback)
        placeholders = [module._placeholder for module, _ in features]
        rows = group.rows.tracked(pulled, device, distinct.ids, tallies, placeholders)
    else:
        rows = torch.from_numpy(pulled).to(device)
    sizes = [arguments[0].numel() for _, arguments in features]
    padding, outputs = first._padding_among(distinct.ids), []
    for (module, (input, *rest)), places in zip(
        features, torch.from_numpy(distinct.places).to(device).split(sizes), strict=True
    ):
        own = rows.to(module._placeholder.dtype)
        outputs.append(module._compute(places.view(input.shape), own, padding, *rest))
    return outputs


def _shows_and_clicks(features: list[Feature], distinct: Distinct, feedback: Feedback) -> Tallies:
    """Unless told otherwise, each occurrence is one show and no click."""
    tallies: Tallies = {"shows": distinct.counts, "clicks": np.zeros(len(distinct.ids))}
    for name, given in feedback.items():
        each = [module._per_id(name, given, *arguments) for module, arguments in features]
        tallies[name] = distinct.sums(np.concatenate(each))
    return tallies
