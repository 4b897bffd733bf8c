"""What a server remembers of changes that take several steps, so that a restart can end them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from paramserver.protocol.layout import Share

from ..tables.model import Model

Tag = Annotated[str, Field(pattern=r"^\w{1,64}$")]


class Placement(Model):
    """A cluster's servers and what each holds, once a resize has changed that."""

    peers: list[str]
    version: int
    runs: list[list[int]]
    holders: list[int]
    rank: int  # of this server
    target: list[str] | None = None  # the servers that an unfinished resize is heading for
    earlier: list[str] = []  # lists of peers, with commas, which servers' flags may still give

    @property
    def share(self) -> Share:
        return Share.placed(self.rank, len(self.peers), dict(self))


class Transaction(Model):
    """One server's part in a change that all servers make, or none does."""

    id: Tag
    action: Literal["calls", "save", "load"]
    tables: list[str] = []  # that it changes
    locks: list[str] = []  # the tables that cannot be used until it ends
    replaces: bool = False  # whether nothing of `tables` outlasts it
    key: str | None = None  # the retry key of the request
    calls: str = ""  # a message with `ops`, in base64
    checkpoint: str = ""
    base: str | None = None
    names: dict[str, str] | None = None  # that a load gives the tables, by the saved ones
    weights_only: bool = False
    restoring: bool = False  # whether the load is refused if a table has been written
    placement: Placement | None = None  # that holds after it, if it is a step of a resize


class Transactions(Model):
    """It is logged and snapshotted along with the tables."""

    cluster: Tag | None = None  # the identity of the cluster that this data belongs to
    open: Transaction | None = None
    decided: bool = False  # at the lead: whether the open one must now be committed everywhere
    last: Tag | None = None  # the latest that ended, whose messages may still be on their way
    mixed: list[str] = []  # tables that missed a change which the other servers made
    saves: list[str] = []  # checkpoints that were begun, and may have left files
    deleting: str | None = None  # the retry key and the name of the latest checkpoint to delete
    placement: Placement | None = None
    # For the open step of a resize: what came beside the tables' parts, by the rank that gave it.
    given: dict[str, Any] | None = None

    def updated(self, changes: dict[str, Any]) -> "Transactions":
        return self.parse(self.model_dump() | changes)
