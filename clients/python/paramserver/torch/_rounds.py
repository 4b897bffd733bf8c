"""Edits of dense weights in sync mode, which wait on the server for their round to close.

Applied at once, a quick worker's edit could reach a slow worker's pull for the round before, and
that worker would then make it a second time.
"""

from dataclasses import replace
from typing import Any, cast

from .._communicators import Communicator
from .._communicators.stepwise import Stepwise
from .._tables.base import Operation
from .._tables.dense import DenseTable
from ..protocol.wire import Message
from ..transport.io import Blocking


class _RoundTable(DenseTable[Any]):
    async def _before_send(self, op: Operation[Any]) -> None:
        """An edit names its worker and its round, as a push does. The two share their fields."""
        await super()._before_send(replace(op, name="push_dense") if "round" in op.fields else op)


def has_other_workers(relay: Communicator[Any]) -> bool:
    config = relay._barrier_config if isinstance(relay, Stepwise) else None
    return config is not None and config.get("workers") != 1


def open_table(relay: Communicator[Any], name: str, config: Message) -> DenseTable[Any]:
    relay._check()
    return cast(DenseTable[Any], Blocking.drive(relay._open(_RoundTable, name, "dense", config)))


def queue_for_round(relay: Communicator[Any], table: DenseTable[Any], op: Operation[Any]) -> None:
    assert isinstance(relay, Stepwise)
    op.fields["round"] = None  # It is known when the edit is sent.
    Blocking.drive(relay._push(table, op))
    with relay._lock:  # Like a gradient, it is sent again after a rejoin.
        relay._sent += [item for item in relay._pushes if item.op is op]
