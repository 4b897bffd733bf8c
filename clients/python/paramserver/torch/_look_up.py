"""Looks features up: one request, in which each table's distinct ids go once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._communicators import Communicator, Geo
from .._communicators.base import Handle
from .._tables.operation import Operation
from ..protocol.arrays import Floats, Ids
from ..protocol.bags import not_padding_in_group
from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys, with_nulls
from ..transport.io import Blocking
from ._ids import Distinct, Tallies, ids_of
from ._module import NO_TRACING, Lookup
from ._rows import Rows
from ._spread import Gather, Output, Spread, Tracked
from ._text import is_text

Feature = tuple[Lookup, Sequence[Any]]  # a module, and the arguments of its forward call
Feedback = Mapping[str, Any]  # `shows` and `clicks`, where they are given

_NAME_BYTES = 160  # for a table, in a group's header


class Reading(NamedTuple):
    """The features that read one table in the same way."""

    rows: Rows
    numbers: list[int]
    outputs: list[Output]  # none, if torch must compute them from the rows
    ids: list[Ids]


class Group(NamedTuple):
    """Tables that are looked up in one operation."""

    is_training: bool
    is_trained: bool
    device: torch.device
    readings: list[Reading]

    def distinct(self) -> Distinct:
        ids = np.concatenate([own for each in self.readings for own in each.ids])
        given = [sum(map(len, each.ids)) for each in self.readings]
        return self.readings[0].rows.distinct(ids, given)

    def pull(self, distinct: Distinct) -> tuple[Handle, Operation[Floats]]:
        tables = [each.rows.table for each in self.readings]
        op = tables[0]._pull(distinct.ids, training=self.is_training)
        if len(tables) > 1:
            op.fields |= {"tables": [each.name for each in tables], "lengths": distinct.lengths}
            op.group = tables
        return tables[0], op


def groups_of(features: Sequence[Feature]) -> list[Group]:
    readings: dict[tuple[Rows, bool, bool], Reading] = {}
    for number, (module, arguments) in enumerate(features):
        key = module._rows, module.training, module._is_training_rows()
        if (reading := readings.get(key)) is None:
            reading = readings[key] = Reading(key[0], [], [], [])
        reading.ids.append(ids_of(arguments[0]))
        reading.numbers.append(number)
        if (output := module._output(*arguments)) is not None:
            reading.outputs.append(output)
    room = _room(features[0][0]._rows.communicator) if len(readings) > 1 else Room(0, 0)
    groups: list[Group] = []
    open_groups: dict[object, tuple[Group, int]] = {}  # with its bytes
    for (rows, is_training, is_trained), reading in readings.items():
        module, arguments = features[reading.numbers[0]]
        placeholder = module._placeholder
        device = (arguments[0] if placeholder.is_cpu else placeholder).device
        if rows.takes_clicks or len(reading.outputs) < len(reading.numbers):
            reading.outputs.clear()
            groups.append(Group(is_training, is_trained, device, [reading]))
            continue
        kind = is_training, is_trained, device, module.embedding_dim
        size = sum(map(len, reading.ids)) * (8 + 4 * module.embedding_dim) + _NAME_BYTES
        group, used = open_groups.get(kind, (None, 0))
        if group is None or used + size > room.size or len(group.readings) >= room.tables:
            group, used = Group(is_training, is_trained, device, []), 0
            groups.append(group)
        group.readings.append(reading)
        open_groups[kind] = group, used + size
    return groups


def look_up(features: Sequence[Feature], shows: Any = None, clicks: Any = None) -> list[Tensor]:
    """Each feature's output."""
    if not features:
        return []
    if _is_traced(features[0][1][0]):
        raise InvalidInput(NO_TRACING)
    features, keys = _hashed(features)
    groups, communicator = groups_of(features), features[0][0]._rows.communicator
    feedback = {n: each for n, each in [("shows", shows), ("clicks", clicks)] if each is not None}
    if feedback and not _takes_feedback(features, communicator):
        raise InvalidInput('shows and clicks need a table with accessor="ctr", outside geo mode')
    distinct = [group.distinct() for group in groups]
    pulled = Blocking.drive(communicator._pull_all([*map(Group.pull, groups, distinct)]))
    outputs: dict[int, Tensor] = {}
    for group, each, rows in zip(groups, distinct, pulled, strict=True):
        numbers = [number for reading in group.readings for number in reading.numbers]
        own = [features[number] for number in numbers]
        named = [keys.get(number) for number in numbers] if keys else None
        outputs |= zip(numbers, _outputs(own, named, group, each, rows, feedback), strict=True)
    return [outputs[number] for number in range(len(features))]


def announce(features: Sequence[Feature]) -> None:
    """Prefetch what `look_up` will pull for these."""
    for group in groups_of(_hashed(features)[0]) if features else ():
        rows = group.readings[0].rows
        rows.announced = group.distinct()
        Blocking.drive(rows.communicator._prefetch(*group.pull(rows.announced)))


def _takes_feedback(features: Sequence[Feature], communicator: Communicator[Any]) -> bool:
    is_geo = isinstance(communicator, Geo)
    return not is_geo and any(module._rows.takes_clicks for module, _ in features)


def _hashed(features: Sequence[Feature]) -> tuple[list[Feature], dict[int, Keys]]:
    """The features with ids in place of text, and the keys of those that had text, by number."""
    with_ids, keys = list(features), {}
    for number, (module, arguments) in enumerate(features):
        if type(arguments[0]) is not Tensor and is_text(arguments[0]):
            arguments, keys[number] = module._hashed(*arguments)
            with_ids[number] = module, arguments
    return with_ids, keys


class Room(NamedTuple):
    """What one group may have."""

    tables: int
    size: int


def _room(communicator: Communicator[Any]) -> Room:
    session = communicator._session
    if isinstance(communicator, Geo) or "groups" not in Blocking.drive(session.features()):
        return Room(0, 0)
    limits = Blocking.drive(session.limits())
    size = min(limits["max_body_size"], limits["max_reply_size"])
    return Room(limits["max_batch_ops"] - 1, size // 2)  # A barrier call may come with it.


def _is_traced(input: Any) -> bool:
    return (
        isinstance(input, torch.fx.Proxy | torch._subclasses.FakeTensor)
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
    )


def _outputs(
    features: list[Feature],
    keys: list[Keys | None] | None,
    group: Group,
    distinct: Distinct,
    pulled: Floats,
    feedback: Feedback,
) -> list[Tensor]:
    outputs = [output for reading in group.readings for output in reading.outputs]
    spread = Spread(distinct, outputs, _not_padding(group, distinct)) if outputs else None
    rows = torch.from_numpy(pulled).to(group.device)
    if group.is_trained and torch.is_grad_enabled():
        tallies: Tallies = {"counts": distinct.counts}
        if group.readings[0].rows.takes_clicks:
            tallies |= _shows_and_clicks(features, distinct, feedback)
        tables = [(each.rows, len(each.numbers)) for each in group.readings]
        for table, _ in tables:
            table.count_pass()
        named = None if keys is None else _distinct_keys(features, keys, distinct)
        tracked = Tracked(rows, distinct, named, tallies, tables, spread)
        results = Gather.apply(tracked, *[module._placeholder for module, _ in features])  # type: ignore[no-untyped-call]
    else:
        results = [rows] if spread is None else spread.forward(rows)
    if spread is None:
        return _computed_by_torch(features, distinct, results[0])
    return [
        result if len(output.shape) == 1 else result.view(*output.shape, result.shape[1])
        for result, output in zip(results, outputs, strict=True)
    ]


def _distinct_keys(
    features: list[Feature], keys: list[Keys | None], distinct: Distinct
) -> Keys | None:
    counts = [arguments[0].numel() for _, arguments in features]
    named = with_nulls([*zip(keys, counts, strict=True)])
    return None if named is None else named.of_groups(distinct.places, len(distinct.ids))


def _not_padding(group: Group, distinct: Distinct) -> NDArray[np.bool_] | None:
    paddings = [each.rows.table.config["padding_id"] for each in group.readings]
    if paddings.count(None) == len(paddings):
        return None
    return not_padding_in_group(distinct.ids, distinct.lengths, paddings)


def _computed_by_torch(features: list[Feature], distinct: Distinct, rows: Tensor) -> list[Tensor]:
    sizes = [arguments[0].numel() for _, arguments in features]
    padding, outputs = features[0][0]._padding_among(distinct.ids), []
    for (module, (input, *rest)), places in zip(
        features, torch.from_numpy(distinct.places).to(rows.device).split(sizes), strict=True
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
