"""The server's settings. Each is a flag of `paramserver serve`, and a PARAMSERVER_ variable."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import psutil
from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from paramserver._courier import check_url
from paramserver._layout import Share

MAX_SERVERS = 1024
Size = Annotated[ByteSize, Field(ge=1024)]

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PARAMSERVER_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    token: SecretStr | None = None
    data_dir: Path | None = None
    fsync: Literal["interval", "always"] = "interval"
    snapshot_after: Size = ByteSize(1 << 30)
    checkpoint_dir: str | None = None
    keep_checkpoints: int | None = Field(None, ge=1)
    restore: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    max_body_size: Size = ByteSize(256 << 20)
    max_reply_size: Size = ByteSize(256 << 20)
    peers: Annotated[list[str], NoDecode] = Field([], max_length=MAX_SERVERS)
    rank: int | None = Field(None, ge=0)

    @field_validator("peers", mode="before")
    @classmethod
    def _are_distinct_urls(cls, peers: Any) -> list[str]:
        listed = peers.replace(",", " ").split() if isinstance(peers, str) else peers
        urls = [url.rstrip("/") for url in listed]
        for url in urls:
            check_url(url)
            if urls.count(url) > 1:
                raise ValueError(f"{url} is there twice; list each server once")
        return urls

    @field_validator("token")
    @classmethod
    def _not_blank(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        # A token read from a file usually ends in a line break, which no header can carry.
        text = token.get_secret_value().strip()
        if not text:
            raise ValueError("it is empty; give a token, or leave the flag out")
        return SecretStr(text)

    @field_validator("data_dir")
    @classmethod
    def _on_this_machine(cls, path: Path | None) -> Path | None:
        if path is not None and re.match(r"\w\w+:/", path.as_posix()):
            raise ValueError("give a local directory; only --checkpoint-dir takes a URL")
        return path and path.expanduser()

    @model_validator(mode="after")
    def _has_its_place(self) -> Self:
        if bool(self.peers) != (self.rank is not None):
            raise ValueError("give --peers and --rank together")
        if self.rank is not None:
            if self.rank >= len(self.peers):
                raise ValueError(f"--rank must be from 0 to {len(self.peers) - 1}, as in --peers")
            if "port" not in self.model_fields_set:
                self.port = urlsplit(self.peers[self.rank]).port or self.port
        return self

    @model_validator(mode="after")
    def _flags_have_their_directories(self) -> Self:
        if self.fsync == "always" and self.data_dir is None:
            raise ValueError("--fsync needs --data-dir, without which nothing is logged")
        if (self.restore or self.keep_checkpoints) and self.checkpoint_location is None:
            place = (
                "a --checkpoint-dir that all servers share"
                if self.share.servers > 1
                else "--checkpoint-dir or --data-dir"
            )
            raise ValueError(f"--restore and --keep-checkpoints need {place}")
        return self

    @property
    def share(self) -> Share:
        return Share(self.rank or 0, len(self.peers) or 1)

    @property
    def checkpoint_location(self) -> str | None:
        if self.checkpoint_dir or self.data_dir is None or self.share.servers > 1:
            return self.checkpoint_dir
        return str(self.data_dir / "checkpoints")

    @property
    def limits(self) -> dict[str, int]:
        return {
            "max_body_size": self.max_body_size,
            # JSON takes ten times its size in memory, and a tenth of a second a megabyte.
            "max_json_size": min(self.max_body_size, 16 << 20),
            "max_reply_size": self.max_reply_size,
            "max_batch_ops": 1024,
        }


def usable_memory() -> int:
    """Most of the container's memory, or else of the machine's."""
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total * 4 // 5
