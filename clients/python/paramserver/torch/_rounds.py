"""Edits of dense weights in sync mode, which wait on the server for their round to close.

Applied at once, a quick worker's edit could reach a slow worker's pull for the round before, and
that worker would then make it a second time.
"""

from typing import Any, cast

from .._communicators import Communicator
from .._communicators.stepwise import Stepwise
from .._tables.base import Operation
from .._tables.dense import DenseTable
from ..protocol.wire import Message
from ..transport.io import Blocking


def has_other_workers(relay: Communicator[Any]) -> bool:
    config = relay._barrier_config if isinstance(relay, Stepwise) else None
    return config is not None and config.get("workers") != 1


def open_table(relay: Communicator[Any], name: str, config: Message) -> DenseTable[Any]:
    relay._check()
    return cast(DenseTable[Any], Blocking.drive(relay._open(DenseTable, name, "dense", config)))


def queue_for_round(relay: Communicator[Any], table: DenseTable[Any], op: Operation[Any]) -> None:
    op.fields["round"] = None  # It is known when the edit is sent.
    Blocking.drive(relay._push(table, op))
