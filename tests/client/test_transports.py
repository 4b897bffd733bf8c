"""What the blocking and the async transport must both get right."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.transport import ArrayTransport, AsyncArrayTransport
from paramserver.transport.processes import free_port

from ..helpers import SUM, ZEROS, lossy

OK = b"HTTP/1.1 200 OK\r\n"
LARGE = bytes(range(256)) * 1000
HINT = b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n\r\n"


def reply(body):
    return OK + b"content-length: %d\r\n\r\n" % len(body) + body


def blocking(request):
    with ArrayTransport() as transport:
        return transport.handle_request(request).read()


def awaiting(request):
    async def ask():
        async with AsyncArrayTransport() as transport:
            return (await transport.handle_async_request(request)).read()

    return asyncio.run(ask())


@pytest.fixture(params=[blocking, awaiting])
def get(request):
    def get(port, seconds=20):
        extensions = {"timeout": {"connect": 20, "read": seconds}}
        return request.param(
            httpx.Request("GET", f"http://127.0.0.1:{port}", extensions=extensions)
        )

    return get


@contextmanager
def answering(*pieces):
    """The port of a server that sends these one by one, and hangs up."""

    def answer():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer)).start()
        yield listener.getsockname()[1]
        thread.join()


@pytest.mark.parametrize(
    ("pieces", "body"),
    [
        ([OK, b"Content-Le", b"ngth: 5\r\n\r", b"\nab", b"cde"], b"abcde"),
        ([OK + b"content-length: 256000\r\n\r\n" + LARGE[:9000], LARGE[9000:]], LARGE),
        ([OK + b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n", b"1\r\nc\r\n0\r\n\r\n"], b"abc"),
        ([OK + b"content-length: 0\r\n\r\n"], b""),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", HINT, HINT + reply(b"abc")], b"abc"),
        ([b"HTTP/1.1 103 Early Hints\r\ncontent-length: 0\r\n\r\n", OK + b"\r\nabc"], b"abc"),
        ([b"HTTP/1.0 200 OK\r\n\r\n" + LARGE[:9000], LARGE[9000:]], LARGE),
        ([OK + CHUNKED + b"2\r\nab\r\n0\r\nx-sum: 1\r\n", b"\r\n"], b"ab"),
        ([b"HTTP/1.1 204 No Content\r\n\r\n"], b""),
        ([b"HTTP/1.1 304 Not Modified\r\ncontent-length: 256000\r\n\r\n"], b""),
        ([OK + b"connection: upgrade\r\nupgrade: h2\r\ncontent-length: 1\r\n\r\na"], b"a"),
    ],
    ids=[
        "dribbled",
        "large",
        "chunked",
        "empty",
        "interim",
        "interim-length",
        "closed",
        "trailer",
        "204",
        "304",
        "offer",
    ],
)
def test_a_reply_is_read_however_it_arrives(get, pieces, body):
    with answering(*pieces) as port:
        assert get(port) == body


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        OK,
        reply(b"whole")[:-1],
        reply(LARGE)[:-1],
        b"SSH-2.0\r\n",
        HINT,
        OK + CHUNKED + b"2\r\nab\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
    ],
    ids=["nothing", "head", "short", "large", "ssh", "interim", "chunked", "switched"],
)
def test_a_broken_reply_is_an_error(get, sent):
    with answering(sent) as port, pytest.raises(httpx.ReadError):
        get(port)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("first", "with_it", "later"),
    [
        (b"1", reply(b"stray"), b""),
        (b"1", b"HTTP/1.1 2", b""),
        (b"1", b"nonsense", b""),
        (b"1", b"", reply(b"stray")),
        (LARGE, reply(b"stray"), b""),
    ],
    ids=["reply", "start", "nonsense", "while-idle", "after-large"],
)
def test_stray_bytes_are_no_calls_answer(is_async, first, with_it, later):
    def answer():
        with listener.accept()[0] as spoiled:
            spoiled.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            spoiled.recv(4096)
            spoiled.sendall(reply(first) + with_it)
            between.wait()
            if later:
                spoiled.sendall(later)
            between.wait()
            with listener.accept()[0] as fresh:
                fresh.recv(4096)
                fresh.sendall(reply(b"2"))

    async def ask_twice(request):
        with ArrayTransport() as plain:
            async with AsyncArrayTransport() as transport:

                async def ask():
                    if is_async:
                        return (await transport.handle_async_request(request)).read()
                    return plain.handle_request(request).read()

                before = await ask()
                between.wait()  # This blocks the loop, which so has no chance to see the bytes.
                between.wait()
                return [before, await ask()]

    between = threading.Barrier(2, timeout=20)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        request = httpx.Request("GET", url, extensions={"timeout": {"connect": 20, "read": 20}})
        assert asyncio.run(ask_twice(request)) == [first, b"2"]


def test_nobody_there_and_nobody_answering(get):
    with pytest.raises(httpx.ConnectError):
        get(free_port())
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(httpx.ReadTimeout):
        get(silent.getsockname()[1], seconds=0.1)


def test_tasks_get_their_own_replies_beside_cancelled_calls(url, name):
    async def pull(table, id_):
        for turns in range(8):
            abandoned = asyncio.ensure_future(table.pull([999] * 3))
            for _ in range(turns):
                await asyncio.sleep(0)
            abandoned.cancel()
            with suppress(asyncio.CancelledError):
                await abandoned
            assert (await table.pull([id_])).tolist() == [[id_]]

    async def main():
        async with ps.AsyncClient(url) as client:
            table = await client.sparse_table(name, dim=1, optimizer=SUM)
            await table.assign(range(1000), np.arange(1000)[:, None])
            await asyncio.gather(*(pull(table, id_) for id_ in range(30)))

    asyncio.run(main())


def test_async_writes_count_once_when_replies_are_lost(url, name):
    async def main(url):
        async with ps.AsyncClient(url) as client:
            table = await client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
            await asyncio.gather(*(table.push([1], [[1]]) for _ in range(40)))
            return await table.pull(1)

    random = np.random.default_rng(0)
    with lossy(url, lambda: random.random() < 0.3) as proxy:
        assert asyncio.run(main(proxy.url)) == [40]
    assert proxy.dropped > 0


def test_an_async_client_goes_on_after_a_refusal_that_came_before_its_body_had_left():
    async def main(url):
        async with ps.AsyncClient(url, token="read") as reader:
            table = await reader.table("w")
            for _ in range(2):
                with pytest.raises(ps.Unauthorized):
                    await table.push(np.ones(4_000_000, np.float32))
            return await table.pull()

    with ps.local(token="full", read_token="read") as client:
        client.dense_table("w", size=4_000_000, optimizer=SUM).assign(np.arange(4_000_000))
        assert (asyncio.run(main(client.url)) == np.arange(4_000_000)).all()


def test_https_does_not_go_over_a_plain_connection_to_the_same_port(url):
    extensions = {"timeout": {"connect": 20, "read": 20}}
    plain, secure = (
        httpx.Request("GET", f"{each}/healthz", extensions=extensions)
        for each in (url, url.replace("http", "https"))
    )

    async def ask():
        async with AsyncArrayTransport() as transport:
            await transport.handle_async_request(plain)
            with pytest.raises(httpx.ConnectError):
                await transport.handle_async_request(secure)

    asyncio.run(ask())
    with ArrayTransport() as transport:
        transport.handle_request(plain)
        with pytest.raises(httpx.ConnectError):
            transport.handle_request(secure)
