"""Blocking waits that end early when a watch says so, as after a failover."""

import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import httpx

from .messages import HttpRequest

A = TypeVar("A")
T = TypeVar("T")
Watch = Callable[[], bool]  # whether to give up

WATCH_SECONDS = 0.05  # how often a watch is asked


def drive(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


def watch_of(request: HttpRequest) -> Watch | None:
    should_abandon = request.should_abandon
    return None if should_abandon is None else lambda: drive(should_abandon())


def watched(call: Callable[[A], T], argument: A, seconds: float, watch: Watch | None) -> T:
    """Call a socket's method. With a watch, the socket's own timeout must be `WATCH_SECONDS`."""
    if watch is None:
        return call(argument)
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call(argument)
        except TimeoutError as error:
            # With a number, it is the system that has given the connection up.
            if error.errno is not None or time.monotonic() >= deadline or watch():
                raise


def in_thread(work: Callable[[], T], watch: Watch | None, discard: Callable[[T], object]) -> T:
    """For work that cannot be done in slices. `discard` gets a result that comes too late."""
    if watch is None:
        return work()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="paramserver", daemon=True).start()
    try:
        while not wait([future], WATCH_SECONDS).done:
            if watch():
                raise httpx.ReadTimeout("timed out")
    except BaseException:
        future.add_done_callback(lambda late: late.exception() or discard(late.result()))
        raise
    return future.result()
