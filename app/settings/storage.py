"""The data directory, and checkpoints."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from .flags import Size, flag

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Storage(BaseModel):
    data_dir: Path | None = flag(None, "Log every write here, and recover from here.")
    fsync: Literal["interval", "always"] = flag(
        "interval", "Force the log to disk within a second, or before replying."
    )
    snapshot_after: Size = flag("1GiB", "Replace the log by a snapshot at this size.")
    checkpoint_dir: str | None = flag(None, "A directory or an fsspec URL; else in --data-dir.")
    keep_checkpoints: int | None = flag(None, "Keep only so many, and their bases.", ge=1)
    checkpoint_every: float | None = flag(
        None, "Save a checkpoint this often: 30s, 10m, 1h, 1d.", ge=0.01, le=366 * 86_400
    )
    full_every: int | None = flag(
        None, "Make every nth of those whole, not a delta; else 24, or fewer to suit pruning.", ge=1
    )
    restore: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = flag(
        None, "Start from this checkpoint if the data directory is empty."
    )

    @field_validator("checkpoint_every", mode="before")
    @classmethod
    def _in_seconds(cls, duration: Any) -> Any:
        if not isinstance(duration, str):
            return duration
        if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", duration)):
            raise ValueError("give a number and a unit, such as 30s, 10m, 1h or 1d")
        return float(match[1]) * _SECONDS[match[2] or "s"]

    @field_validator("data_dir")
    @classmethod
    def _on_this_machine(cls, path: Path | None) -> Path | None:
        if path is not None and re.match(r"\w\w+:/", path.as_posix()):
            raise ValueError("give a local directory; only --checkpoint-dir takes a URL")
        return path and path.expanduser()
