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
from paramserver._local import free_port
from paramserver._transport import ArrayTransport, AsyncArrayTransport

from .helpers import SUM, ZEROS, lossy

OK = b"HTTP/1.1 200 OK\r\n"
LARGE = bytes(range(256)) * 1000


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
    ],
    ids=["dribbled", "large", "chunked", "empty"],
)
def test_a_reply_is_read_however_it_arrives(get, pieces, body):
    with answering(*pieces) as port:
        assert get(port) == body


@pytest.mark.parametrize("sent", [b"", OK, OK + b"content-length: 9\r\n\r\nshort", b"SSH-2.0\r\n"])
def test_a_broken_reply_is_an_error(get, sent):
    with answering(sent) as port, pytest.raises(httpx.ReadError):
        get(port)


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
