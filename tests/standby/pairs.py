"""Ranks with standbys, on loopback, with a directory as their coordinator."""

import shutil
from contextlib import contextmanager

import httpx

from ..helpers import Cluster, Server, until


def info(server):
    """None if it does not answer."""
    token = server.flags.get("token")
    try:
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return httpx.get(f"{server.url}/v1/info", headers=headers, timeout=1, verify=False).json()
    except httpx.TransportError:
        return None


def role(server):
    return (info(server) or {}).get("role")


def reason(server):
    found = info(server)
    return (found and found["pair"]["reason"]) or ""


def wipe(server):
    shutil.rmtree(server.flags["data_dir"])


class Pairs(Cluster):
    """`pairs.copies[rank][copy]` is a `Server`. Entering waits until all are in step."""

    def __init__(self, folder, ranks=1, **flags):
        self.coordinator, self.records = folder / "coordinator", folder / "records"
        self.records.mkdir(parents=True, exist_ok=True)
        self._point_coordinator_at(self.records)
        flags = {"coordinator": self.coordinator, "checkpoint_dir": folder / "checkpoints"} | flags
        self.copies = [
            [
                Server(rank=rank, copy=copy, data_dir=folder / f"rank{rank}-copy{copy}", **flags)
                for copy in (0, 1)
            ]
            for rank in range(ranks)
        ]
        self.servers = [server for both in self.copies for server in both]
        self.urls = [server.url for server in self.servers]
        self.peers = ",".join(f"{first.url}+{second.url}" for first, second in self.copies)
        for server in self.servers:
            server.flags["peers"] = self.peers

    def __enter__(self):
        super().__enter__()
        try:
            self.in_step()
        except BaseException:
            self.__exit__()
            raise
        return self

    def in_step(self):
        for server in self.servers:
            until(lambda server=server: (found := info(server)) and found["pair"]["in_sync"])

    def roles(self, rank=0):
        """The primary, then the standby."""
        first, second = self.copies[rank]
        return (first, second) if role(first) == "primary" else (second, first)

    def are_equal(self):
        self.in_step()
        replies = [httpx.get(f"{both[0].url}/v1/digests", timeout=60) for both in self.copies]
        return all(reply.raise_for_status().json()["equal"] for reply in replies)

    @contextmanager
    def coordinator_down(self):
        """A file in the directory's place fails every call."""
        self._point_coordinator_at(__file__)
        try:
            yield
        finally:
            self._point_coordinator_at(self.records)

    def _point_coordinator_at(self, path):
        (link := self.coordinator.with_name("link")).symlink_to(path)
        link.replace(self.coordinator)
