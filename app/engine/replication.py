"""What an engine tells its standby."""

from collections.abc import Sequence

from paramserver.protocol.wire import Buffer


class Replication:
    """This is for a server that has no standby. `standby/primary.py` has the other kind."""

    term = 0  # rises whenever another process becomes primary

    def send(self, record: Sequence[Buffer], may_change: bool) -> None:
        """A record that was logged. `may_change` says that applying it may alter its buffers."""

    def sync(self) -> None:
        """Have the records so far forced to disk. `confirm` waits for that."""

    async def confirm(self) -> None:
        """Return once all state so far would survive a failover. Call it before any leaves."""

    def before_load(self) -> None:
        """Writes are paused, and tables are about to be replaced."""

    async def after_load(self) -> None:
        """Writes are still paused, and the tables hold what no record does."""

    async def erase_history(self) -> None:
        """Return once no file holds what has been deleted so far."""
