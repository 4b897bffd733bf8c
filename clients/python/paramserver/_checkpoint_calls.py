"""A client's calls for saving and loading checkpoints."""

from typing import Any, cast

from . import _copies
from ._modes import Closing, Mode, call
from ._session import Session
from ._tables.base import path_of
from ._types import CheckpointInfo, DamagedCheckpoint
from .protocol.wire import Message
from .transport.sender import CHECKPOINT_SECONDS


class CheckpointCalls(Closing[Mode]):
    _session: Session[Mode]

    @call
    async def save_checkpoint(
        self, name: str, *, base: str | None = None, meta: Any = None
    ) -> CheckpointInfo:
        """Save every table, with its optimizer state, as of one instant.

        The server writes the files, so it needs `--checkpoint-dir` or `--data-dir`. The checkpoint
        appears whole or not at all.

        Args:
            name: The checkpoint's name.
            base: An earlier checkpoint. Only what has changed since then is saved.
            meta: Any JSON up to 1 MiB, such as your place in the data. A load returns it.

        Raises:
            Conflict: A checkpoint has this name already.

        Example:
            ```python
            client.save_checkpoint("monday", meta={"line": 120_000})
            assert client.load_checkpoint("monday") == {"line": 120_000}
            ```
        """
        for copy in _copies.alive():
            copy.before_save(self._session.url)
        fields = {"name": name, "base": base, "meta": meta}
        return cast(
            CheckpointInfo, await self._checkpoint_request("POST", "/v1/checkpoints", fields)
        )

    @call
    async def load_checkpoint(self, name: str) -> Any:
        """Put a checkpoint's tables back as they were saved. Other tables are left alone.

        Handles that are in use go on working, after an `EpochWarning`.

        Returns:
            The `meta` that the checkpoint was saved with.

        Raises:
            NotFound: There is no such checkpoint.
        """
        loaded = await self._checkpoint_request("POST", f"{path_of('checkpoints', name)}/load")
        memberships = self._session.memberships
        for table in memberships.keys() & loaded["tables"]:
            if memberships[table].run is None or memberships[table].left:
                del memberships[table]  # Its round changed. A communicator joins again by itself.
        for copy in _copies.alive():
            copy.after_load(self._session.url)
        return loaded["meta"]

    @call
    async def verify_checkpoint(self, name: str) -> CheckpointInfo:
        """Have the server read and check all of a checkpoint, without loading it.

        Raises:
            NotFound: There is no such checkpoint.
            Error: One of its files is damaged or missing.
        """
        path = f"{path_of('checkpoints', name)}/verify"
        return cast(CheckpointInfo, await self._checkpoint_request("POST", path))

    @call
    async def delete_checkpoint(self, name: str) -> None:
        """Remove a checkpoint and its files.

        Raises:
            NotFound: There is no such checkpoint.
            Conflict: Another checkpoint has this one as its `base`.
        """
        await self._checkpoint_request("DELETE", path_of("checkpoints", name))

    @call
    async def checkpoints(self) -> list[CheckpointInfo | DamagedCheckpoint]:
        """List the checkpoints, oldest first. One that cannot be read has an `error`."""
        return list((await self._session.request("GET", "/v1/checkpoints"))["checkpoints"])

    async def _checkpoint_request(
        self, method: str, path: str, fields: Message | None = None
    ) -> Message:
        return await self._session.request(
            method, path, fields, writes=True, extra_seconds=CHECKPOINT_SECONDS
        )
