"""Sending and waiting: with blocking calls, or on an event loop.

`Blocking` never suspends, so a coroutine that uses only it runs to its end with no event loop.
"""

import asyncio
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, TypeVar, cast

import httpx

from ..protocol import wire
from . import ArrayTransport, AsyncArrayTransport, Pieces

T = TypeVar("T")
SendResult = tuple[httpx.Response, wire.Buffer] | httpx.TransportError


class Blocking:
    def __init__(self, transport: httpx.BaseTransport | None, ca: str | Path | None) -> None:
        self._transport = transport or ArrayTransport(ca)

    @staticmethod
    def drive(work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        raise RuntimeError("a blocking call tried to suspend")

    @classmethod
    def spawn(cls, work: Coroutine[Any, Any, None]) -> object:
        thread = threading.Thread(target=cls.drive, args=[work], name="paramserver")
        thread.start()
        return thread

    @staticmethod
    async def wait(future: Future[T], timeout: float | None = None) -> T:
        return future.result(timeout)

    async def send(self, requests: Sequence[httpx.Request]) -> list[SendResult]:
        """Have all of them in flight at once."""
        if isinstance(self._transport, ArrayTransport):
            return _overlapped(self._transport, requests)
        if len(requests) == 1:
            return [self._send(requests[0])]
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._send, requests))

    def _send(self, request: httpx.Request) -> SendResult:
        try:
            with closing(self._transport.handle_request(request)) as response:
                return response, _own(response.read())
        except httpx.TransportError as error:
            return error

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._transport.close()


class Awaiting:
    def __init__(self, transport: httpx.AsyncBaseTransport | None, ca: str | Path | None) -> None:
        self._transport = transport or AsyncArrayTransport(ca)

    @staticmethod
    def drive(work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return work

    @staticmethod
    def spawn(work: Coroutine[Any, Any, None]) -> object:
        return asyncio.create_task(work)

    @staticmethod
    async def wait(future: Future[T], timeout: float | None = None) -> T:
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(future)), timeout)

    async def send(self, requests: Sequence[httpx.Request]) -> list[SendResult]:
        if len(requests) == 1:
            return [await self._send(requests[0])]
        return await asyncio.gather(*map(self._send, requests))

    async def _send(self, request: httpx.Request) -> SendResult:
        try:
            response = await self._transport.handle_async_request(request)
            if isinstance(response.stream, Pieces):
                return response, response.stream.buffers[0]
            async with aclosing(response):
                return response, _own(await response.aread())
        except httpx.TransportError as error:
            return error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._transport.aclose()


def _overlapped(transport: ArrayTransport, requests: Sequence[httpx.Request]) -> list[SendResult]:
    """Send every request, then read every reply, which needs no threads."""
    exchanges = [transport.exchange(request) for request in requests]
    outcomes: dict[int, SendResult] = {}
    for _ in ("send", "read"):
        for n, exchange in enumerate(exchanges):
            try:
                if response := next(exchange, None):
                    outcomes[n] = response, cast(Pieces, response.stream).buffers[0]
            except httpx.TransportError as error:
                outcomes[n] = error
    return [outcomes[n] for n in range(len(requests))]


def _own(body: bytes) -> memoryview:
    """A writable copy, since callers change the arrays they pull."""
    return memoryview(bytearray(body))
