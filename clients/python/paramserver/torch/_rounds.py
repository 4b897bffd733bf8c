"""Edits of dense weights in sync mode, which wait on the server for their round to close.

Applied at once, a quick worker's edit could reach a slow worker's pull for the round before, and
that worker would then make it a second time.
"""

from typing import Any, cast

from .._communicators import Communicator
from .._communicators.stepwise import Stepwise
from .._tables.dense import DenseTable
from .._tables.operation import Operation
from ..protocol.wire import Message
from ..transport.io import Blocking


def has_other_workers(communicator: Communicator[Any]) -> bool:
    config = communicator._barrier_config if isinstance(communicator, Stepwise) else None
    return config is not None and config.get("workers") != 1


def open_table(communicator: Communicator[Any], name: str, config: Message) -> DenseTable[Any]:
    communicator._check()
    table = Blocking.drive(communicator._open(DenseTable, name, "dense", config))
    return cast(DenseTable[Any], table)


def queue_for_round(
    communicator: Communicator[Any], table: DenseTable[Any], op: Operation[Any]
) -> None:
    op.fields["round"] = None  # It is known when the edit is sent.
    Blocking.drive(communicator._push(table, op))
