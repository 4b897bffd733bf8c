"""Callers that freeze give up their share of --max-in-flight. Those that are only slow keep it."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse, IncompleteRead

import httpx
import numpy as np
import pytest
import trustme

import paramserver as ps

from ..helpers import BINARY, SUM, ZEROS, Server, document, refused, until

SIZE = 6_000_000  # 24 MB, of which the kernel's buffers take only a part
# The kernel ends a frozen reader after three times --max-stall, and the gate after a quarter.
LIMITS = {"max_in_flight": "32MiB", "max_stall": 6}


class Site:
    def __init__(self, server, ca):
        self.port, self.tls = server.flags["port"], ca and ssl.create_default_context(cafile=ca)
        self.http = httpx.Client(base_url=server.url, verify=self.tls or True, trust_env=False)

    def begin(self, op, length, body=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", self.port))
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_hostname="127.0.0.1")
        head = f"POST /v1/tables/w/{op} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n"
        connection.sendall(f"{head}content-type: {BINARY['content-type']}\r\n\r\n".encode() + body)
        until(lambda: self.in_flight() >= 4 * SIZE)
        return connection

    def begin_pull(self):
        return self.begin("pull_dense", len(document({})), document({}))

    def pull(self):
        return self.http.post("/v1/tables/w/pull_dense", content=document({}), headers=BINARY)

    def is_served(self):
        """Tries for twice --max-stall, which is less than the kernel takes to end a reader."""
        deadline = time.monotonic() + 2 * LIMITS["max_stall"]
        while (status := self.pull().status_code) == 429 and time.monotonic() < deadline:
            time.sleep(0.1)
        return status == 200

    def in_flight(self):
        metrics = self.http.get("/metrics").text
        return float(metrics.split("\nparamserver_in_flight_bytes ")[1].split()[0])


@pytest.fixture(scope="module", params=["http", "https"])
def site(request, tmp_path_factory):
    flags, ca = {}, None
    if request.param == "https":
        folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
        authority.cert_pem.write_to_path(ca := folder / "ca.pem")
        flags["tls_cert"] = folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            flags["tls_cert"]
        )
    with Server(**LIMITS, **flags) as server, (site := Site(server, ca)).http:
        config = {
            "name": "w",
            "kind": "dense",
            "size": SIZE,
            "optimizer": SUM,
            "initializer": ZEROS,
        }
        site.http.post("/v1/tables", json=config).raise_for_status()
        yield site


@pytest.fixture(autouse=True)
def nothing_stays_reserved(request):
    site = request.getfixturevalue("site") if "site" in request.fixturenames else None
    yield
    until(lambda: site is None or site.in_flight() == 0)


def test_a_frozen_reader_gives_way(site):
    with site.begin_pull() as frozen, HTTPResponse(frozen) as response:
        assert site.is_served()
        response.begin()
        with pytest.raises((IncompleteRead, OSError)):
            response.read()


def test_a_frozen_reader_that_is_in_nobodys_way_is_left_alone(site):
    with site.begin_pull() as frozen, HTTPResponse(frozen) as response:
        time.sleep(LIMITS["max_stall"] / 2)
        assert site.in_flight() >= 4 * SIZE
        response.begin()
        assert len(response.read()) > 4 * SIZE


def test_a_slow_reader_keeps_its_room(site):
    with site.begin_pull() as slow, HTTPResponse(slow) as response:
        response.begin()
        for _ in range(30):  # In all, too little to let the server's process write again.
            response.read(32_768)
            refused(site.pull(), 429, "overloaded", "--max-in-flight")
            time.sleep(0.1)
        assert len(response.read()) > 4 * SIZE - 30 * 32_768


def test_a_trickling_upload_gives_way(site):
    """It is fast enough for --max-stall, and would take ten minutes."""
    with site.begin("push_dense", 4 * SIZE) as trickling, HTTPResponse(trickling) as response:
        for _ in range(100):
            with suppress(OSError):
                trickling.sendall(bytes(4096))
            if site.pull().status_code == 200:
                break
            time.sleep(0.1)
        else:
            pytest.fail("the upload kept its room")
        response.begin()
        assert json.load(response)["code"] == "upload_stalled"


def test_a_slow_upload_keeps_its_room(site):
    body = document({"grads": np.zeros(SIZE, np.float32)})
    with site.begin("push_dense", len(body)) as slow, HTTPResponse(slow) as response:
        for start in range(0, len(body), 800_000):
            refused(site.pull(), 429, "overloaded", "--max-in-flight")
            time.sleep(0.1)
            slow.sendall(body[start : start + 800_000])
        response.begin()
        assert response.status == 200


def test_waiting_at_a_barrier_keeps_no_large_request_out():
    with ps.local(max_in_flight="1MiB", worker=0) as client, ThreadPoolExecutor() as pool:
        barrier = client.barrier("round", workers=2)
        client.dense_table("w", size=1_000_000, optimizer=SUM)
        pool.submit(barrier.wait)
        until(lambda: barrier.stats()["awaited"] == [1])
        status = httpx.post(f"{client.url}/v1/tables/w/pull_dense", trust_env=False).status_code
        barrier.leave(1)
        assert status == 200
