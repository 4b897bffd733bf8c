"""The server's settings. Each is a flag of `paramserver serve`, and a PARAMSERVER_ variable."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from .. import resources
from .access import Access, is_loopback
from .cluster import MAX_SERVERS, Cluster, checked_peers
from .flags import flag
from .following import Following
from .limits import Limits
from .storage import Storage

__all__ = [
    "GROUPS",
    "MAX_SERVERS",
    "Following",
    "Limits",
    "Logging",
    "Settings",
    "checked_peers",
    "is_loopback",
]


class Logging(BaseModel):
    log_format: Literal["text", "json"] = flag("text", "For the lines on stderr.")
    log_level: Literal["info", "warning", "error"] = flag("info", "The least that is logged.")


GROUPS: list[type[BaseModel]] = [Access, Storage, Cluster, Following, Limits, Logging]


class Settings(BaseSettings, Access, Storage, Cluster, Following, Limits, Logging):
    model_config = SettingsConfigDict(
        env_prefix="PARAMSERVER_",
        env_ignore_empty=True,
        hide_input_in_errors=True,
        populate_by_name=True,
    )

    @model_validator(mode="after")
    def _has_its_place(self) -> Self:
        if self.spare_if_unlisted and self.peers and self.given_rank >= len(self.peers):
            self.spare, self.peers, self.rank, self.restore = True, [], None, None
        if self.rank is None and [len(copies) for copies in self.layout.copies] == [2]:
            self.rank = 0
        if bool(self.peers) != (self.rank is not None):
            raise ValueError("give --peers and --rank together")
        if self.rank is not None and self.rank >= len(self.peers):
            raise ValueError(f"--rank must be from 0 to {len(self.peers) - 1}, as in --peers")
        if self.spare and (self.rank == 0 or self.restore):
            raise ValueError(
                "a --spare cannot be rank 0 or --restore; a resize gives it its tables"
            )
        self._check_pair()
        if self.own_url and "port" not in self.model_fields_set:
            self.port = urlsplit(self.own_url).port or self.port
        return self

    def _check_pair(self) -> None:
        if not self.is_paired:
            if self.copy_ or (self.coordinator and "+http" not in "".join(self.peers)):
                raise ValueError("--copy and --coordinator need this rank's --peers as URL+URL")
        elif self.copy_ is None:
            raise ValueError("this rank has two URLs in --peers, so give --copy 0 or --copy 1")
        elif self.coordinator is None:
            raise ValueError(
                "a rank with a standby needs --coordinator: an etcd URL such as "
                "http://etcd:2379/my-job, kubernetes, or for copies on one machine a directory"
            )
        elif self.data_dir is None:
            raise ValueError("a rank with a standby needs a --data-dir for each copy")

    @model_validator(mode="after")
    def _fits_its_memory(self) -> Self:
        self._fit_sizes(resources.usable_memory() // self.servers_on_its_host)
        return self

    @model_validator(mode="after")
    def _flags_have_their_directories(self) -> Self:
        if self.fsync == "always" and self.data_dir is None:
            raise ValueError("--fsync needs --data-dir, without which nothing is logged")
        place = "that all servers share" if self.has_peers else "or --data-dir"
        if (self.restore or self.keep_checkpoints) and self.checkpoint_location is None:
            raise ValueError(f"--restore and --keep-checkpoints need a --checkpoint-dir {place}")
        if self.checkpoint_every and self.checkpoint_location is None:
            raise ValueError(f"--checkpoint-every needs a --checkpoint-dir {place}")
        if self.full_every and not (self.checkpoint_every or self.keep_checkpoints):
            raise ValueError("--full-every needs --checkpoint-every or --keep-checkpoints")
        self.max_json_size = min(self.max_json_size, self.max_body_size)
        return self

    @property
    def has_peers(self) -> bool:
        return self.share.servers > 1 or self.is_paired or self.spare

    @property
    def checkpoint_location(self) -> str | None:
        if self.checkpoint_dir or self.data_dir is None or self.has_peers:
            return self.checkpoint_dir
        return str(self.data_dir / "checkpoints")
