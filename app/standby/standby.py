"""Being standby: logging and applying what the primary sends."""

import asyncio
import logging
import re
import shutil
import time
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

import orjson

from paramserver.protocol import wire
from paramserver.protocol.wire import Buffer, Message

from ..engine import Service
from ..engine.pacing import pause_for_cut
from ..engine.replay import replay
from ..storage import manifest
from ..storage.folder import Folder
from ..tables.barrier import BarrierTable
from ..tables.refusals import Refusal
from . import builds
from .coordinators.base import Unreachable
from .digesting import start_digests
from .inbox import Inbox
from .link import LEASE_SECONDS, TICK_SECONDS, Frame, Link
from .record import Record, Register

logger = logging.getLogger("paramserver")

_SILENT_SECONDS = 2.0
_CLOCK_DRIFT = 1.05
_MOST_QUEUED = 32 << 20  # the bytes of records that are acknowledged, and wait for their shards
_MOST_A_SYNC = 256  # records that share one fsync
_INCOMING = ".incoming"
_FILE = re.compile(rf"([0-9]+) ({manifest.PART_NAME}|{re.escape(manifest.NAME)})\n".encode())


class Standby:
    def __init__(self, service: Service, register: Register, directory: Path) -> None:
        self._service, self._engine, self._register = service, service.engine, register
        self._incoming = directory / _INCOMING
        self.link = Link(self._receive, self._wake)
        self.is_listed = False  # as far as the primary has said
        self.was_asked = False  # whether the primary resigned on purpose
        self.lease_until = 0.0
        self._inbox = Inbox(directory)
        self._news = asyncio.Event()
        self._ping = self._logged = self._queued = 0
        self._unsynced: int | None = None  # the first SYNC that is still to be done
        self._whole_snapshots: set[int] = set()
        self._has_state = False
        self._answering: set[asyncio.Task[None]] = set()
        self._writing: set[asyncio.Task[None]] = set()

    @property
    def has_lost_primary(self) -> bool:
        return self.link.is_closed or self.link.silence > _SILENT_SECONDS

    def lag_seconds(self) -> float | None:
        if not self._has_state:
            return None
        silence = self.link.silence if self.link.silence > LEASE_SECONDS else 0.0
        return round(self._inbox.waited_seconds() + silence, 3)

    async def run(self) -> None:
        """Until the link closes. What is left in the inbox then was never acknowledged."""
        ticking = None
        try:
            await asyncio.to_thread(shutil.rmtree, self._incoming, ignore_errors=True)
            hello = {"id": self._register.identity.id, "build": builds.own()}
            self.link.send(Frame.HELLO, 0, [orjson.dumps(hello)])
            ticking = asyncio.create_task(self._tick())
            while not self.link.is_closed:
                if not self._inbox:
                    await self._wait()
                    continue
                await self._apply(*self._inbox.take())
                await self._sync_if_due()
                if self._inbox:
                    await asyncio.sleep(0)  # for heartbeats
        finally:
            self.link.close()
            self._inbox.close()
            if ticking is not None:
                ticking.cancel()
            if self._writing:
                await asyncio.wait(self._writing)
            await asyncio.to_thread(shutil.rmtree, self._incoming, ignore_errors=True)

    def _receive(self, kind: Frame, number: int, payload: Buffer) -> None:
        if kind is Frame.PING:
            self._ping = number
            self.lease_until = time.monotonic() + LEASE_SECONDS * _CLOCK_DRIFT
            self.link.send(Frame.PONG, number)
        elif kind is Frame.FILE:
            self._writing.add(task := self._answer(number, self._write_file(payload)))
            task.add_done_callback(self._writing.discard)
        elif kind is Frame.RESIGN:
            self.was_asked, self.lease_until = bool(number), 0.0
            self.link.close()
        else:
            self._inbox.put(kind, number, payload)
            self._wake()

    async def _apply(self, kind: Frame, number: int, payload: Buffer) -> None:
        if kind is Frame.RECORD:
            commit = await replay(
                self._engine, wire.decode(payload), partial(self._log, number, payload)
            )
            if not commit.done.done():
                await self._limit_queue(commit.done, len(payload))
        elif kind is Frame.SYNC:
            self._logged, self._unsynced = number, self._unsynced or number
        elif kind is Frame.SNAPSHOT:
            await self._take_snapshot(number)
        elif kind is Frame.NOTE:
            self._take_note(orjson.loads(payload))
        elif payload == b"digests":
            async with await pause_for_cut(self._engine) as pause:
                self._answer(number, start_digests(self._engine, pause))
        elif payload == b"erase":
            self._answer(number, self._service.erase_history())
        else:
            self._answer(number, self._register.read())

    def _log(self, number: int, payload: Buffer) -> None:
        self._engine.log_writer.write([payload])
        self._acknowledge(number)

    def _acknowledge(self, number: int) -> None:
        self._logged = number
        if self._unsynced is None:
            self.link.send(Frame.ACK, number)

    async def _sync_if_due(self) -> None:
        if self._unsynced and (not self._inbox or self._logged > self._unsynced + _MOST_A_SYNC):
            await self._engine.log_writer.sync_here()
            self._unsynced = None
            self._acknowledge(self._logged)

    async def _limit_queue(self, done: asyncio.Future[list[Message]], size: int) -> None:
        def leave(_: object) -> None:
            self._queued -= size

        self._queued += size
        done.add_done_callback(leave)
        if self._queued > _MOST_QUEUED and self._queued > size:
            await self._engine.scheduler.drain()

    async def _take_snapshot(self, number: int) -> None:
        while number not in self._whole_snapshots:
            if self.link.is_closed:
                return
            await self._wait()
        await self._service.follow_from(self._incoming / str(number))
        self._has_state = True
        self._acknowledge(number)

    def _take_note(self, note: Message) -> None:
        record = self._register.latest = Record.model_validate(note["record"])
        self.is_listed = self._register.is_listed(record)
        # The lead forgets a decision once all servers have followed it, and logs nothing for that.
        for name, number in note["followed"].items():
            if isinstance(table := self._engine.catalog.tables.get(name), BarrierTable):
                table.unsent[:] = [each for each in table.unsent if each.number > number]

    async def _write_file(self, payload: Buffer) -> None:
        if (head := _FILE.match(payload)) is None:
            raise OSError("that is not a snapshot's file")
        snapshot, name = int(head[1]), bytes(head[2]).decode()
        folder = Folder.at(self._incoming / str(snapshot))
        await asyncio.to_thread(folder.write, name, payload[head.end() :])
        if name == manifest.NAME:
            self._whole_snapshots.add(snapshot)
            self._wake()

    def _answer(self, number: int, work: Awaitable[object]) -> asyncio.Task[None]:
        async def answer() -> None:
            try:
                outcome = await work
            except (Refusal, Unreachable, OSError) as error:
                logger.warning("the standby could not do what its primary asked: %s", error)
                outcome = {"error": str(error)}
            message = outcome if isinstance(outcome, dict) else {}
            self.link.send(Frame.ANSWER, number, [orjson.dumps(message)])

        self._answering.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._answering.discard)
        return task

    async def _tick(self) -> None:
        """It speaks unasked too, since pings may be waiting behind a large record."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.link.tick()
            if time.monotonic() > self.lease_until:
                self.link.send(Frame.PONG, self._ping)

    async def _wait(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _wake(self) -> None:
        self._news.set()
