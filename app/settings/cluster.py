"""The server's place among its peers, and in its pair."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, field_validator
from pydantic_settings import NoDecode

from paramserver.protocol.layout import SPARE, Layout, Share, copies_in
from paramserver.transport.routes import check_url

from .access import is_loopback
from .flags import flag

MAX_SERVERS = 1024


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
    peers: Annotated[list[str], NoDecode] = flag(
        [],
        "Every server's URL, in order of rank, with commas between. URL+URL adds a standby.",
        max_length=MAX_SERVERS,
    )
    rank: int | None = flag(None, "This server's place in --peers, from 0.", ge=0)
    # `copy` would shadow a method of pydantic's.
    copy_: int | None = flag(
        None,
        "Which of its rank's two URLs this is: 0 or 1.",
        ge=0,
        le=1,
        validation_alias="PARAMSERVER_COPY",
    )
    spare: bool = flag(False, "Start empty and in no cluster, for `paramserver resize` to add.")
    spare_if_unlisted: bool = flag(
        False, "Be a spare if --rank is beyond --peers, as for pods added to a StatefulSet."
    )
    coordinator: str | None = flag(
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
