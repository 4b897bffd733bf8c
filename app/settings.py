"""The server's settings. Each is a flag of `paramserver serve`, and a PARAMSERVER_ variable."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from paramserver.protocol.layout import SPARE, Layout, Share, copies_in
from paramserver.transport.routes import address_of, urls_in
from paramserver.transport.sender import check_url
from paramserver.transport.tokens import read_token

from . import resources

MAX_SERVERS = 1024
Size = Annotated[ByteSize, Field(ge=1024)]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MIB = 1 << 20
# The interpreter, its libraries and its threads.
BASE_MEMORY = 256 * _MIB


def _flag(default: Any, help: str, **checks: Any) -> Any:
    return Field(default, description=help, validate_default=True, **checks)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access(BaseModel):
    host: str = _flag("127.0.0.1", "The address to listen on.")
    port: int = _flag(8000, "0 takes a free one. With --peers, its own there.", ge=0, le=65535)
    token: SecretStr | None = _flag(None, "Require this bearer token.")
    token_file: FilePath | None = _flag(None, "Read --token from this file.")
    read_token: SecretStr | None = _flag(None, "A second token, for pulls and stats only.")
    read_token_file: FilePath | None = _flag(None, "Read --read-token from this file.")
    insecure: bool = _flag(False, "Listen beyond loopback without a token.")
    tls_cert: FilePath | None = _flag(None, "Serve HTTPS with this PEM certificate chain.")
    tls_key: FilePath | None = _flag(None, "Its private key, if that is in another file.")
    tls_ca: FilePath | None = _flag(None, "Trust this CA when calling other servers.")

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        self.token = _token("--token", self.token, self.token_file)
        self.read_token = _token("--read-token", self.read_token, self.read_token_file)
        if self.read_token is not None and self.token in (None, self.read_token):
            raise ValueError("--read-token needs a different --token, or it would guard nothing")
        if self.token is None and not is_loopback(self.host) and not self.insecure:
            raise ValueError(
                f"on {self.host}, whoever reaches the port would have full access; "
                "give --token or --token-file, or else --insecure"
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self


def _token(flag: str, given: SecretStr | None, file: Path | None) -> SecretStr | None:
    if given is not None and file is not None:
        raise ValueError(f"give either {flag} or {flag}-file")
    if file is not None:
        given = SecretStr(read_token(file, f"{flag}-file"))
    if given is None:
        return None
    text = given.get_secret_value().strip()
    if not text or not text.isprintable():
        raise ValueError(f"{flag} must be one line of text, and not empty")
    return SecretStr(text)


class Storage(BaseModel):
    data_dir: Path | None = _flag(None, "Log every write here, and recover from here.")
    fsync: Literal["interval", "always"] = _flag(
        "interval", "Force the log to disk within a second, or before replying."
    )
    snapshot_after: Size = _flag("1GiB", "Replace the log by a snapshot at this size.")
    checkpoint_dir: str | None = _flag(None, "A directory or an fsspec URL; else in --data-dir.")
    keep_checkpoints: int | None = _flag(None, "Keep only so many, and their bases.", ge=1)
    checkpoint_every: float | None = _flag(
        None, "Save a checkpoint this often: 30s, 10m, 1h, 1d.", ge=0.01, le=366 * 86_400
    )
    full_every: int | None = _flag(
        None, "Make every nth of those whole, not a delta; else 24, or fewer to suit pruning.", ge=1
    )
    restore: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = _flag(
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


def checked_peers(peers: Any) -> list[str]:
    listed = peers.replace(",", " ").split() if isinstance(peers, str) else peers
    ranks = [[url.rstrip("/") for url in copies_in(entry)] for entry in listed]
    urls = [url for copies in ranks for url in copies]
    for url in urls:
        check_url(url)
        if urls.count(url) > 1:
            raise ValueError(f"{url} is there twice; list each server once")
        if "+" in urlsplit(url).netloc.rpartition("@")[2]:
            raise ValueError(f"{url} is no pair; write it like http://a:8000+http://b:8000")
    if any(len(copies) > 2 for copies in ranks):
        raise ValueError("a rank has one standby at most, so join two URLs and no more")
    return ["+".join(copies) for copies in ranks]


class Cluster(BaseModel):
    peers: Annotated[list[str], NoDecode] = _flag(
        [],
        "Every server's URL, in order of rank, with commas between. URL+URL adds a standby.",
        max_length=MAX_SERVERS,
    )
    rank: int | None = _flag(None, "This server's place in --peers, from 0.", ge=0)
    # `copy` would shadow a method of pydantic's.
    copy_: int | None = _flag(
        None,
        "Which of its rank's two URLs this is: 0 or 1.",
        ge=0,
        le=1,
        validation_alias="PARAMSERVER_COPY",
    )
    spare: bool = _flag(False, "Start empty and in no cluster, for `paramserver resize` to add.")
    spare_if_unlisted: bool = _flag(
        False, "Be a spare if --rank is beyond --peers, as for pods added to a StatefulSet."
    )
    coordinator: str | None = _flag(
        None, "What decides who is primary: an etcd URL with a prefix, kubernetes, or a directory."
    )

    @field_validator("peers", mode="before")
    @classmethod
    def _are_distinct_urls(cls, peers: Any) -> list[str]:
        return checked_peers(peers)

    @property
    def layout(self) -> Layout:
        return Layout(self.peers)

    @property
    def share(self) -> Share:
        """As the flags give it."""
        return Share(SPARE) if self.spare else Share(self.rank or 0, len(self.peers) or 1)

    @property
    def given_rank(self) -> int:
        """It names a pair's record, whatever rank a resize gives that pair."""
        return self.rank or 0

    @property
    def own_url(self) -> str | None:
        return None if self.rank is None else self.layout.copies[self.rank][self.copy_ or 0]

    @property
    def is_paired(self) -> bool:
        """Whether this server's rank has two copies."""
        return self.rank is not None and len(self.layout.copies[self.rank]) == 2

    @property
    def servers_on_its_host(self) -> int:
        hosts = [_host(url) for copies in self.layout.copies for url in copies]
        return hosts.count(_host(self.own_url)) if self.own_url else 1


def _host(url: str) -> str:
    name = urlsplit(url).hostname or ""
    return "localhost" if is_loopback(name) else name


class Following(BaseModel):
    follow: str | None = _flag(None, "Be a read-only replica of the server or cluster at this URL.")
    follow_tables: Annotated[list[str], NoDecode] = _flag(
        [], "Only the tables that match, such as 'item*'. Put commas between patterns."
    )
    follow_dtype: Literal["float32", "bfloat16", "float16", "int8"] | None = _flag(
        None, "Narrow sparse rows to this: bfloat16, float16 or int8."
    )
    follow_token: SecretStr | None = _flag(None, "The source's token. Its read token will do.")
    follow_token_file: FilePath | None = _flag(None, "Read --follow-token from this file.")

    @field_validator("follow")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if any("@" in urlsplit(each).netloc for each in urls_in(url)):  # All callers are shown it.
            raise ValueError("leave the password out of the URL, and give --follow-token")
        return address_of(url)

    @field_validator("follow_tables", mode="before")
    @classmethod
    def _are_patterns(cls, patterns: Any) -> Any:
        return patterns.replace(",", " ").split() if isinstance(patterns, str) else patterns

    @model_validator(mode="after")
    def _fits_a_replica(self) -> Self:
        given = [
            (name, f"--{name.rstrip('_').replace('_', '-')}")
            for name, field in type(self).model_fields.items()
            if name in self.model_fields_set and getattr(self, name) != field.default
        ]
        for name, flag in given:
            if self.follow is None and name in Following.model_fields:
                raise ValueError(f"{flag} needs --follow")
            if self.follow and name in Storage.model_fields | Cluster.model_fields:
                raise ValueError(
                    f"{flag} does not go with --follow: a replica is one server, and keeps no "
                    f"files. Leave it out, and unset PARAMSERVER_{name.rstrip('_').upper()}"
                )
        self.follow_token = _token("--follow-token", self.follow_token, self.follow_token_file)
        return self


_OR_LESS = "The default is lower if memory is short."


class Limits(BaseModel):
    """`Settings` lowers the sizes that are not given, to fit the memory that the server may use."""

    max_memory: Size = Field(
        default_factory=lambda: ByteSize(resources.usable_memory()),
        description="For the tables; else what fits, up to 80% of this server's share of memory.",
    )
    held_reserve: Size = Field(
        default_factory=lambda: ByteSize(64 * _MIB),
        description="How far held sync pushes may go past --max-memory; else about an eighth.",
    )
    max_body_size: Size = _flag("256MiB", f"The largest request. {_OR_LESS}")
    max_json_size: Size = _flag("16MiB", f"The largest JSON request. {_OR_LESS}")
    max_reply_size: Size = _flag("256MiB", f"The most that one request may read. {_OR_LESS}")
    max_header_size: Size = _flag("64KiB", "The most HTTP headers, with the URL.")
    max_nesting: int = _flag(32, "How deeply JSON may nest.", ge=8, le=128)
    max_batch_ops: int = _flag(1024, "The most operations in a batch.", ge=1)
    max_tables: int = _flag(10_000, "The most tables.", ge=1)
    max_dim: int = _flag(65_536, "The widest row.", ge=1, le=1 << 20)
    max_requests: int = _flag(20_000, "The most requests under way or waiting.", ge=1)
    max_in_flight: Size = _flag("1GiB", f"The most for their bodies and replies. {_OR_LESS}")
    max_clients: int = _flag(100_000, "The most clients whose retry keys are remembered.", ge=1)
    max_stall: float = _flag(20, "Seconds that an upload may stand still.", gt=0, le=86_400)


def _reserve_beside(max_memory: int) -> int:
    """An eighth, within bounds: a round's pushes do not grow or shrink with the tables."""
    return min(max(max_memory // 8, 64 * _MIB), max_memory, 4096 * _MIB)


def _reserve_within(room: int) -> int:
    """The same, given the room for both."""
    return min(max(-(-room // 9), 64 * _MIB), -(-room // 2), 4096 * _MIB)


class Logging(BaseModel):
    log_format: Literal["text", "json"] = _flag("text", "For the lines on stderr.")
    log_level: Literal["info", "warning", "error"] = _flag("info", "The least that is logged.")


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
        given = set(self.model_fields_set)

        def default(name: str, size: int) -> None:
            if name not in given:
                setattr(self, name, ByteSize(size))

        usable = resources.usable_memory() // self.servers_on_its_host
        spare = max(usable - BASE_MEMORY, 64 * _MIB)
        # A request that is alone always gets in, so each one must fit too. JSON grows tenfold.
        for name in ("max_in_flight", "max_body_size", "max_reply_size"):
            default(name, min(getattr(self, name), spare // 8))
        default("max_json_size", min(self.max_json_size, spare // 80))

        # Twice, for the copy that is made to merge or divide a request.
        room = spare - 2 * max(self.max_in_flight, min(spare // 8, self.max_body_size))
        reserve = self.held_reserve if "held_reserve" in given else _reserve_within(room)
        default("max_memory", max(min(usable * 4 // 5, room - reserve), spare // 8))
        default("held_reserve", _reserve_beside(self.max_memory))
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
