"""What a sparse table's methods return."""

from operator import itemgetter
from typing import NamedTuple, TypeVar

from ..protocol.arrays import Floats, Ids
from ..protocol.wire import Message


class _PageFields(NamedTuple):
    ids: Ids
    values: Floats
    cursor: str | None


class Page(_PageFields):
    """One page of `SparseTable.scan`. It unpacks as `ids, values, cursor`.

    Attributes:
        ids: The ids on this page.
        values: A row of weights for each id.
        cursor: What to pass to `scan` for the next page. It is None after the last.
        keys: Each row's text key, or None for a row that has none. The whole attribute is None if
            the table does not keep keys.
    """

    keys: list[str | None] | None = None


class _ChangesFields(NamedTuple):
    ids: Ids
    values: Floats
    deleted: Ids
    cursor: str
    more: bool


class Changes(_ChangesFields):
    """What `SparseTable.changes` returns. Apply `deleted` first, then `ids` and `values`.

    Attributes:
        ids: The ids whose rows were written.
        values: The present row of each.
        deleted: The ids whose rows were removed.
        cursor: What to pass to the next call.
        more: Whether more changes can be read at once.
        keys: As a `Page` has them, for `ids`. It is not among the fields that unpack.
    """

    keys: list[str | None] | None = None


PageT = TypeVar("PageT", Page, Changes)


def read_page(kind: type[PageT], reply: Message) -> PageT:
    page = kind(*itemgetter(*kind._fields)(reply))
    if "keys" in reply:
        page.keys = reply["keys"].tolist()
    return page


class Deleted(int):
    """How many rows `delete` removed.

    Attributes:
        checkpoints: After a purge, the names of those that may still hold the rows. Otherwise None.
    """

    checkpoints: list[str] | None = None


def read_deleted(reply: Message) -> Deleted:
    count = Deleted(reply["deleted"])
    count.checkpoints = reply.get("checkpoints")
    return count
