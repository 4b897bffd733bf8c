"""What HTTP allows a caller to send, and requires of the answer. Byte by byte, on real sockets."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from http.client import parse_headers

import httpx
import numpy as np
import pytest

from paramserver.app.api.context import RequestContext
from paramserver.app.api.limiter import RequestLimiter
from paramserver.app.settings import Limits
from paramserver.app.tables.refusals import Refusal

from ..helpers import BINARY, SUM, ZEROS, document, until

OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


@contextmanager
def connected(url):
    address = httpx.URL(url)
    with (
        socket.create_connection((address.host, address.port), 20) as connection,
        connection.makefile("rb") as replies,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection.sendall, replies


def read(replies, has_body=True):
    status, headers = int(replies.readline().split()[1]), parse_headers(replies)
    return status, headers, replies.read(int(headers.get("content-length", 0)) * has_body)


def push(name, size, value, extra=OFFER, chunked=False, trailer=b""):
    """The head and the body."""
    body = document({"grads": np.full(size, value, np.float32)})
    framing = f"Content-Length: {len(body)}"
    if chunked:
        framing = "Transfer-Encoding: chunked"
        body = b"%x\r\n%s\r\n0\r\n%s\r\n" % (len(body), body, trailer)
    head = f"POST /v1/tables/{name}/push_dense HTTP/1.1\r\nHost: localhost\r\n{extra}"
    return f"{head}Content-Type: {BINARY['content-type']}\r\n{framing}\r\n\r\n".encode(), body


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(client, url, name, size, chunked):
    table = client.dense_table(name, size=size, optimizer=SUM, initializer=ZEROS)
    with connected(url) as (send, replies):
        for value, extra in [
            (1, ""),
            (2, OFFER),
            (4, "Connection: upgrade\r\nUpgrade: websocket\r\n"),
        ]:
            send(b"".join(push(name, size, value, extra, chunked)))
            assert read(replies)[0] == 200

        head, body = push(name, size, 8, f"{OFFER}Expect: 100-continue\r\n", chunked)
        for byte in head:
            send(bytes([byte]))
        assert read(replies)[0] == 100
        send(body)
        assert read(replies)[0] == 200

        probe = f"GET /healthz HTTP/1.1\r\nHost: localhost\r\n{OFFER}\r\n".encode()
        first, second = (b"".join(push(name, size, value, chunked=chunked)) for value in (16, 32))
        send(first + probe + second)
        assert [b"epoch" in read(replies)[2] for _ in range(3)] == [True, False, True]

        send(b"".join(push(name, size, 64, f"{OFFER}Connection: close\r\n", chunked)) + b"more")
        assert (read(replies)[0], replies.read()) == (200, b"")
    assert (table.pull() == 127).all()


def test_a_trailer_is_no_header(client, url, name):
    table = client.dense_table(name, size=1, optimizer=SUM, initializer=ZEROS)
    with connected(url) as (send, replies):
        for _ in range(2):
            send(b"".join(push(name, 1, 1, "", True, b"Idempotency-Key: trailer:1\r\n")))
            assert read(replies)[0] == 200
    assert table.pull() == [2]


@pytest.mark.parametrize("chunks", [[0], [99_999], [50_000, 0], [50_000, 10], [50_000, 50_001]])
def test_under_any_asgi_server_a_body_of_another_length_is_refused(chunks):
    events = [{"type": "http.request", "body": b"x" * size, "more_body": True} for size in chunks]
    events[-1]["more_body"] = False

    async def receive():
        return events.pop(0)

    request = RequestContext({"headers": [(b"content-length", b"100000")]}, receive)
    with pytest.raises(Refusal, match=f"{sum(chunks):,} bytes of the body arrived"):
        asyncio.run(RequestLimiter(Limits()).read_body(request, BINARY["content-type"]))


@pytest.mark.parametrize(
    ("request_line", "status", "code"),
    [
        ("CONNECT localhost:1 HTTP/1.1", 400, "malformed_request"),
        ("CONNECT /v1/info HTTP/1.1", 400, "malformed_request"),
        ("PRI * HTTP/2.0\r\n\r\nSM", 400, "malformed_request"),
        ("GET /\xe9 HTTP/1.1", 400, "malformed_request"),
        ("GET / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2", 400, "malformed_request"),
        ("OPTIONS * HTTP/1.1", 404, "not_found"),
        ("TRACE /v1/info HTTP/1.1", 405, "method_not_allowed"),
        ("GET http://localhost/v1/tables/absent HTTP/1.1", 404, "table_not_found"),
        ("GET /v1/tables/absent HTTP/1.0", 404, "table_not_found"),
    ],
)
def test_odd_requests_get_a_dated_problem(url, request_line, status, code):
    with connected(url) as (send, replies):
        send(f"{request_line}\r\nHost: localhost\r\n\r\n".encode())
        answered, headers, body = read(replies)
    assert (answered, json.loads(body)["code"], len(headers.get_all("date"))) == (status, code, 1)


def test_head_is_get_without_the_body(client, url, http, name):
    client.tensor_table(name)
    paths = ["/", "/docs", "/openapi.json", "/healthz", "/readyz", "/v1/info", "/dashboard/main.js"]
    with connected(url) as (send, replies):
        for path in [*paths, f"/v1/tables/{name}", "/v1/tables/absent"]:
            send(f"HEAD {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            (status, headers, _), got = read(replies, has_body=False), http.get(path)
            assert (status, int(headers["content-length"])) == (got.status_code, len(got.content))
    assert http.head("/metrics").status_code == http.head("/v1/tables").status_code == 200
    assert http.put(f"/v1/tables/{name}").headers["allow"] == "DELETE, GET, HEAD, PATCH"


def date_of(response):
    [date] = response.headers.get_list("date")
    return parsedate_to_datetime(date).timestamp()


def test_every_reply_has_the_date_of_its_sending(client, url, http, name):
    client.dense_table(name, size=500_000, optimizer=SUM)
    pull = f"/v1/tables/{name}/pull_dense"
    for response in (http.get("/healthz"), http.post(pull, json={"count": 1}), http.post(pull)):
        assert abs(date_of(response) - time.time()) < 60

    barrier = client.barrier(f"{name}.round", workers=2)
    with ThreadPoolExecutor() as pool:
        arrival = {"json": {"worker": 0, "round": 0}, "headers": {"connection": "close"}}
        waiting = pool.submit(http.post, f"/v1/tables/{barrier.name}/barrier", **arrival)
        until(lambda: barrier.stats()["awaited"] == [1])
        arrived = date_of(http.get("/healthz"))
        until(lambda: date_of(http.get("/healthz")) > arrived)
        barrier.leave(1)
        assert date_of(waiting.result()) > arrived
