"""A client's calls for saving and loading checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from . import _copies
from ._modes import Closing, Mode, call
from ._session import Session
from ._tables.catalog import path_of
from ._types import CheckpointInfo, Checkpointing, DamagedCheckpoint
from .protocol.errors import InvalidInput
from .protocol.wire import Message
from .transport.sender import CHECKPOINT_SECONDS


class CheckpointCalls(Closing[Mode]):
    _session: Session[Mode]

    @call
    async def save_checkpoint(
        self,
        name: str,
        *,
        base: str | None = None,
        meta: Any = None,
        tables: Sequence[str] | None = None,
        pin: bool = False,
    ) -> CheckpointInfo:
        """Save tables, with their optimizer state, as of one instant. Training goes on meanwhile.

        The server writes the files, so it needs `--checkpoint-dir` or `--data-dir`. The checkpoint
        appears whole or not at all.

        Args:
            name: The checkpoint's name.
            base: An earlier checkpoint. Only what has changed since then is saved, unless
                `--keep-checkpoints` calls for a whole one.
            meta: Any JSON up to 1 MiB, such as your place in the data. A load returns it.
            tables: Names, or patterns such as `"ads.*"`. The barriers and global steps that they
                name go along. The default is every table.
            pin: Whether to keep `--keep-checkpoints` from ever deleting it.

        Raises:
            Conflict: A checkpoint has this name already.
            NotFound: An entry of `tables` matches no table.

        Example:
            ```python
            client.save_checkpoint("monday", meta={"line": 120_000})
            assert client.load_checkpoint("monday") == {"line": 120_000}
            ```
        """
        for copy in _copies.alive():
            copy.before_save(self._session.url)
        fields = {"name": name, "base": base, "meta": meta} | _used(tables=_listed(tables), pin=pin)
        return cast(
            CheckpointInfo, await self._checkpoint_request("POST", "/v1/checkpoints", fields)
        )

    @call
    async def load_checkpoint(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        weights_only: bool = False,
    ) -> Any:
        """Put a checkpoint's tables back as they were saved. Other tables are left alone.

        Handles that are in use go on working, after an `EpochWarning`.

        Args:
            name: The checkpoint's name.
            tables: Names or patterns of the saved tables to load. The barriers and global steps
                that they name go along, except those that a table which is not loaded names too.
            rename: New names, by the saved ones. It does not choose tables: give `tables` too,
                unless the others are to be loaded under their own names.
            weights_only: Whether the optimizers' state starts afresh.

        Returns:
            The `meta` that the checkpoint was saved with.

        Raises:
            NotFound: There is no such checkpoint, or no such table in it.

        Example:
            ```python
            client.sparse_table("users", dim=4, optimizer={"type": "adam"})
            client.save_checkpoint("friday")
            client.load_checkpoint("friday", tables=["users"], rename={"users": "users_v2"})
            ```
        """
        new_names = dict(rename) if rename else None
        options = _used(tables=_listed(tables), rename=new_names, weights_only=weights_only)
        # An older server would ignore them, and replace every table.
        if options and "load_options" not in await self._session.features():
            raise InvalidInput(f"this server is too old for {', '.join(options)}; upgrade it")
        path = f"{path_of('checkpoints', name)}/load"
        loaded = await self._checkpoint_request("POST", path, options or None)
        memberships = self._session.memberships
        for table in memberships.keys() & loaded["tables"]:
            if memberships[table].run is None or memberships[table].left:
                del memberships[table]  # Its round changed. A communicator joins again by itself.
        for copy in _copies.alive():
            copy.after_load(self._session.url)
        return loaded["meta"]

    @call
    async def pin_checkpoint(self, name: str, pin: bool = True) -> CheckpointInfo:
        """Keep `--keep-checkpoints` from deleting a checkpoint, or with `pin=False` allow it again.

        Raises:
            NotFound: There is no such checkpoint.
        """
        path = path_of("checkpoints", name)
        return cast(CheckpointInfo, await self._checkpoint_request("PATCH", path, {"pin": pin}))

    @call
    async def checkpointing(self) -> Checkpointing:
        """Ask how far a save or a load has got, and whether `--checkpoint-every` works."""
        return cast(Checkpointing, await self._session.request("GET", "/v1/checkpointing"))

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


def _listed(tables: Sequence[str] | None) -> list[str] | None:
    if isinstance(tables, str):
        raise InvalidInput(f"tables must be a list, such as [{tables!r}]")
    return None if tables is None else list(tables)


def _used(**fields: Any) -> Message:
    """Older servers do not know these fields, and so are sent only those that ask for something."""
    return {
        name: value for name, value in fields.items() if value is not None and value is not False
    }
