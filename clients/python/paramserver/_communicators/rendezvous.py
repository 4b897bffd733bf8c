"""The workers of a job meet for a checkpoint, which the lowest-numbered one, the leader, saves.

1. The leader posts a `state` with a new attempt id, and keeps changing it as a heartbeat.
2. Each other worker answers that id, so an answer left by a crashed job never counts.
3. The leader saves, adds the outcome to the state, and drops the mailbox once all have seen it.

They poll, and use no barrier: the job's own would count a round, and any would time out in a save.
"""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

from .._session import Session
from ..protocol import errors
from ..protocol.errors import BarrierTimeout, Conflict, Error, NotFound
from ..protocol.wire import Message
from .mailbox import Mailbox
from .team import Team

Save = Callable[[dict[int, Message]], Awaitable[Message]]

_FIRST_POLL_SECONDS, _POLL_SECONDS, _HEARTBEAT_SECONDS = 0.002, 0.25, 1.0
_LAST_READ_SECONDS = 5.0  # for which the leader waits to drop the mailbox


class Rendezvous:
    def __init__(self, session: Session[Any], team: Team, name: str, timeout: float) -> None:
        self._session, self._team, self._name, self._timeout = session, team, name, timeout
        self._worker = session.worker or 0
        self._mailbox = Mailbox(session, name)

    async def attend(self, answer: Message, save: Save) -> Message:
        """Every worker gets what `save` makes of all their answers, or the error that it raises."""
        state: Message = {}
        answered, heard_at = None, time.monotonic()
        for pause in self._pauses():
            # In this order: a leader that has since left has posted its outcome before.
            members = await self._members()
            if members == [self._worker] and answered is None:
                return await self._save_alone(answer, save)
            before, state = state, await self._mailbox.read("state")
            if "outcome" in state and state["attempt"] == answered:
                with suppress(Error):
                    await self._mailbox.send(f"seen.{answered}.{self._worker}", {})
                return _result_of(state["outcome"])
            if members[0] == self._worker:
                return await self._lead(answer, save)
            if state and "outcome" not in state and state["attempt"] != answered:
                answered = state["attempt"]
                with suppress(NotFound):
                    await self._mailbox.send(f"answer.{answered}.{self._worker}", answer)
            if state != before:
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self._timeout:
                break
            await self._session.sender().io.sleep(pause)
        detail = (
            f"checkpoint {self._name!r}: worker {members[0]}, who saves it, was not heard from "
            f"for {self._timeout:g} s. If it stopped during the save, the checkpoint may yet appear"
        )
        raise _timed_out(detail, members[:1])

    async def _save_alone(self, answer: Message, save: Save) -> Message:
        async with self._heartbeat(None):
            return await save({self._worker: answer})

    async def _lead(self, answer: Message, save: Save) -> Message:
        attempt, others = secrets.token_hex(8), dict[int, Message]()
        await self._mailbox.create()
        try:
            await self._mailbox.send("state", {"attempt": attempt})
            async with self._heartbeat(attempt):
                await self._gather(attempt, others)
                result = await save({self._worker: answer} | others)
        except Error as error:
            await self._announce(attempt, {"error": as_message(error)}, others)
            raise
        except BaseException:
            stopped = Error(f"checkpoint {self._name!r}: worker {self._worker} was interrupted")
            await self._announce(attempt, {"error": as_message(stopped)}, others)
            raise
        await self._announce(attempt, {"result": result}, others)
        return result

    async def _gather(self, attempt: str, answers: dict[int, Message]) -> None:
        deadline = time.monotonic() + self._timeout
        for pause in self._pauses():
            names, members = await self._mailbox.names(), await self._members()
            for worker in set(members) - answers.keys():
                if (name := f"answer.{attempt}.{worker}") in names:
                    answers[worker] = await self._mailbox.read(name)
            if not (missing := sorted(set(members) - {self._worker, *answers})):
                return
            if time.monotonic() > deadline:
                detail = (
                    f"checkpoint {self._name!r} was not saved: workers {missing} did not call "
                    f"`checkpoint` with this name within {self._timeout:g} s"
                )
                raise _timed_out(detail, missing)
            await self._session.sender().io.sleep(pause)

    async def _announce(self, attempt: str, outcome: Message, workers: Collection[int]) -> None:
        """If a worker is slow to read the outcome, the mailbox stays for it."""
        with suppress(Error):  # The others then time out, and this one has its outcome.
            await self._mailbox.send("state", {"attempt": attempt, "outcome": outcome})
            deadline = time.monotonic() + min(_LAST_READ_SECONDS, self._timeout / 2)
            for pause in self._pauses():
                if {f"seen.{attempt}.{each}" for each in workers} <= await self._mailbox.names():
                    return await self._mailbox.drop()
                if time.monotonic() > deadline:
                    return
                await self._session.sender().io.sleep(pause)

    @asynccontextmanager
    async def _heartbeat(self, attempt: str | None) -> AsyncIterator[None]:
        mode, stop, stopped = self._session.mode, Future[None](), Future[None]()

        async def beat() -> None:
            try:
                for number in count():
                    with suppress(TimeoutError):
                        await mode.wait(stop, min(_HEARTBEAT_SECONDS, self._shortest / 4))
                        return
                    with suppress(Error):
                        if attempt is not None:
                            await self._mailbox.send("state", {"attempt": attempt, "beat": number})
                        await self._team.keep_alive()
            finally:
                stopped.set_result(None)

        self._beating = mode.spawn(beat())  # asyncio keeps no reference to a task.
        try:
            yield
        finally:
            stop.set_result(None)
            await mode.wait(stopped)

    async def _members(self) -> list[int]:
        members = await self._team.members()
        if self._worker not in members:
            raise Conflict(
                f"checkpoint {self._name!r}: worker {self._worker} is no longer in the run. It "
                "was dropped at a timeout, or the run has ended",
                {"code": "not_member", "status": 409},
            )
        return members

    @property
    def _shortest(self) -> float:
        return min(self._timeout, self._team.timeout)

    def _pauses(self) -> Iterator[float]:
        """Short against the timeouts, so that the workers reach their next round together."""
        pause = _FIRST_POLL_SECONDS
        while True:
            yield pause
            pause = min(1.5 * pause, _POLL_SECONDS, self._shortest / 10)


def as_message(error: Error) -> Message:
    return {"type": type(error).__name__, "detail": error.detail, "problem": error.problem}


def as_error(message: Message, prefix: str = "") -> Error:
    kinds: dict[str, type[Error]] = {
        name: kind
        for name, kind in vars(errors).items()
        if isinstance(kind, type) and issubclass(kind, Error)
    }
    return kinds.get(message["type"], Error)(prefix + message["detail"], message["problem"])


def _result_of(outcome: Message) -> Message:
    if "error" in outcome:
        raise as_error(outcome["error"])
    return dict(outcome["result"])


def _timed_out(detail: str, missing: list[int]) -> BarrierTimeout:
    return BarrierTimeout(detail, {"code": "barrier_timeout", "status": 409, "missing": missing})
