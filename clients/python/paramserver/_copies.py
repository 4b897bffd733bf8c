"""Copies of tables in this process, such as a model's weights, which calls must keep in step."""

import os
import weakref
from collections.abc import Iterable
from typing import Protocol


class Copy(Protocol):
    def before_flush(self, owner: object) -> None:
        """This communicator is about to flush or close, or this session to close."""

    def before_save(self, url: str) -> None:
        """This server is about to save a checkpoint."""

    def before_read(self, url: str, name: str, targets: Iterable[object]) -> None:
        """This table is about to be read into these tensors."""

    def after_read(self, url: str, name: str, targets: Iterable[object]) -> None:
        """These tensors now have this table's values."""

    def after_load(self, url: str) -> None:
        """This server has loaded a checkpoint."""


# By id. Unlike a WeakSet, it can be listed while another thread adds to it.
_copies: weakref.WeakValueDictionary[int, Copy] = weakref.WeakValueDictionary()


def add(copy: Copy) -> None:
    _copies[id(copy)] = copy


def discard(copy: Copy) -> None:
    _copies.pop(id(copy), None)


def alive() -> list[Copy]:
    return [copy for reference in _copies.valuerefs() if (copy := reference()) is not None]


def before_flush(owner: object) -> None:
    for copy in alive():
        copy.before_flush(owner)


if hasattr(os, "register_at_fork"):  # The parent sends its own edits.
    os.register_at_fork(after_in_child=_copies.clear)
