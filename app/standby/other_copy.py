"""Calling the other copy of this rank."""

from contextlib import suppress
from typing import NamedTuple

import httpx
import orjson

from paramserver.protocol.layout import Layout
from paramserver.protocol.wire import Buffer
from paramserver.transport.connections import Addresses
from paramserver.transport.io import Awaiting, SendResult
from paramserver.transport.messages import Headers, HttpRequest
from paramserver.transport.tokens import credentials

from ..settings import Settings
from .link import Link, LinkRefused

_CONNECT_SECONDS = 1.0


def path_to(settings: Settings, copy: int) -> str:
    """It names the pair, the rank and the copy, so that the wrong server refuses it."""
    pair = Layout(settings.layout.copies[settings.given_rank] if settings.peers else []).digest
    return f"/v1/pair/{pair}-{settings.given_rank}-{copy}"


class CopyState(NamedTuple):
    id: str
    precedence: list[int]  # If there is no record, the copy for which this is greater starts.
    lacks_record: bool  # It has asked its coordinator, and found none.


class OtherCopy:
    def __init__(self, settings: Settings) -> None:
        other = 0 if settings.copy_ else 1
        self.url = settings.layout.copies[settings.given_rank][other]
        self._base, self._path = httpx.URL(self.url), path_to(settings, other)
        self._credentials = credentials(settings.token_text)
        self._addresses = Addresses(settings.tls_ca)
        self._io = Awaiting(None, settings.tls_ca)

    async def connect(self, link: Link, job: str) -> None:
        url = httpx.URL(f"{self.url}{self._path}/link", params={"job": job})
        await link.connect(url, self._credentials, self._addresses)

    async def state(self) -> CopyState | None:
        """None if it does not answer. `LinkRefused` if the two were started with wrong flags."""
        target = f"{self._path}/state".encode()
        response = await self.send("GET", target, self._credentials, b"", _CONNECT_SECONDS)
        if isinstance(response, httpx.TransportError):
            return None
        if response.status in (401, 403):
            raise LinkRefused("it refuses this copy's token; give both the same --token")
        if response.status == 409:
            with suppress(ValueError, LookupError, TypeError):  # It may be some other program.
                raise LinkRefused(orjson.loads(response.body)["detail"])
        if response.status != 200:
            return None
        fields = orjson.loads(response.body)
        return CopyState(*(fields[name] for name in CopyState._fields))

    async def send(
        self, method: str, target: bytes, headers: Headers, body: Buffer, seconds: float
    ) -> SendResult:
        url, prefix = self._base, self._base.raw_path.rstrip(b"/")
        headers = [(b"host", url.netloc), (b"content-length", b"%d" % len(body)), *headers]
        request = HttpRequest(
            method, url, prefix + target, headers, [body], _CONNECT_SECONDS, seconds
        )
        return (await self._io.send([request]))[0]

    async def close(self) -> None:
        await self._io.close()
