"""One core for the blocking client and the async one.

The core is written once, as coroutines that reach the network only through a `Mode`. `Blocking`
never suspends, so a coroutine that uses it runs to its end in a single step, with no event loop.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

import httpx

from . import _wire
from ._transport import ArrayTransport, AsyncArrayTransport, Pieces

P = ParamSpec("P")
T = TypeVar("T")
Outcome = tuple[httpx.Response, _wire.Buffer] | httpx.TransportError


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

    async def send(self, requests: Sequence[httpx.Request]) -> list[Outcome]:
        """Have all of them in flight at once."""
        if isinstance(self._transport, ArrayTransport):
            return _overlapped(self._transport, requests)
        if len(requests) == 1:
            return [self._send(requests[0])]
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._send, requests))

    def _send(self, request: httpx.Request) -> Outcome:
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

    async def send(self, requests: Sequence[httpx.Request]) -> list[Outcome]:
        if len(requests) == 1:
            return [await self._send(requests[0])]
        return await asyncio.gather(*map(self._send, requests))

    async def _send(self, request: httpx.Request) -> Outcome:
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


def _overlapped(transport: ArrayTransport, requests: Sequence[httpx.Request]) -> list[Outcome]:
    """Send every request, then read every reply, which needs no threads."""
    exchanges = [transport.exchange(request) for request in requests]
    outcomes: dict[int, Outcome] = {}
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


Mode = TypeVar("Mode", Blocking, Awaiting)
Mode_co = TypeVar("Mode_co", covariant=True)


class HasMode(Protocol[Mode_co]):
    @property
    def _mode(self) -> type[Mode_co]: ...


class call(Generic[P, T]):
    """Makes a coroutine method block on a `Client`'s objects, and stay async on the others'."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @functools.wraps(method)
        def driven(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return owner._mode.drive(method(owner, *args, **kwargs))

        self._driven = driven

    @overload
    def __get__(self, owner: None, cls: type) -> Self: ...
    @overload
    def __get__(self, owner: HasMode[Blocking], cls: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, owner: HasMode[Awaiting], cls: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: Any, cls: type) -> Any:
        return self._driven.__get__(owner, cls)


class Closing(Generic[Mode]):
    """A context manager for `with` on a `Client`'s objects, and `async with` on the others'."""

    _mode: type[Mode]

    async def _exit(self, failed: bool) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._mode is not Blocking:
            raise TypeError(f"an async {type(self).__name__} needs `async with`")
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        Blocking.drive(self._exit(failure is not None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self._exit(failure is not None)
