"""The server's settings. Each is a flag of `paramserver serve`, and a PARAMSERVER_ variable."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

Size = Annotated[ByteSize, Field(ge=1024)]

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PARAMSERVER_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    token: SecretStr | None = None
    max_body_size: Size = ByteSize(256 << 20)
    max_reply_size: Size = ByteSize(256 << 20)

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
