"""Pairs that the chart or Compose describes, run as processes on loopback."""

import os
from contextlib import ExitStack

import paramserver as ps

from ..forking import Forked
from ..helpers import SUM, ZEROS, Server


class Copies(ExitStack):
    def __init__(self, described, folder):
        """`described` has each container's URL and variables. The lead's two come first."""
        super().__init__()
        self.servers = [Server() for _ in described]
        for number, (server, (_, own)) in enumerate(zip(self.servers, described, strict=True)):
            server.env = dict(os.environ) | own
            server.env.pop("NUMBA_CACHE_DIR", None)
            server.env["PARAMSERVER_DATA_DIR"] = str(folder / str(number))
            server.env["PARAMSERVER_CHECKPOINT_DIR"] = str(folder / "checkpoints")
            for (url, _), other in zip(described, self.servers, strict=True):
                assert url in own["PARAMSERVER_PEERS"]
                peers = server.env["PARAMSERVER_PEERS"]
                server.env["PARAMSERVER_PEERS"] = peers.replace(url, other.url)

    def lose_the_lead(self, token):
        for server in self.servers:
            server.process = Forked(server.arguments(), server.env)
            self.callback(server.kill)
        for server in self.servers:
            server.ready()
        with ps.Client(self.servers[1].url, token=token) as client:
            assert client.info()["role"] == "standby"
            table = client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
            table.push(range(30), [[1]] * 30)
            self.servers[0].kill()
            table.push(range(30), [[2]] * 30)
            assert table.pull(range(30)).tolist() == [[3]] * 30
