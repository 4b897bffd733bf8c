"""One implementation for the blocking client and the async one.

Each call is written once, as a coroutine that reaches the network only through its `Mode`.
"""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from .transport.io import Awaiting, Blocking

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
Mode = TypeVar("Mode", Blocking, Awaiting)
Mode_co = TypeVar("Mode_co", covariant=True)


class HasMode(Protocol[Mode_co]):
    @property
    def _mode(self) -> type[Mode_co]: ...


class call(Generic[P, T_co]):
    """Makes a coroutine method block on a `Client`'s objects, and stay async on the others'."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T_co]]) -> None:
        @functools.wraps(method)
        def driven(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return owner._mode.drive(method(owner, *args, **kwargs))

        self._driven = driven

    @overload
    def __get__(self, owner: None, cls: type) -> Self: ...
    @overload
    def __get__(self, owner: HasMode[Blocking], cls: type) -> Callable[P, T_co]: ...
    @overload
    def __get__(
        self, owner: HasMode[Awaiting], cls: type
    ) -> Callable[P, Coroutine[Any, Any, T_co]]: ...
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
