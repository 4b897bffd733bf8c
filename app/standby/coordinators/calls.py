"""JSON over HTTP, for etcd and Kubernetes."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import httpx
import orjson

from .base import TIMEOUT_SECONDS, Unreachable


class Reply(NamedTuple):
    status: int
    body: dict[str, Any]  # empty if it was no JSON object

    def refusal(self) -> Unreachable:
        return Unreachable(f"{self.body.get('message') or 'unexpected reply'} (HTTP {self.status})")


class Caller:
    def __init__(self, tls: ssl.SSLContext) -> None:
        # Unlike a client, a transport takes no proxy from the environment, and logs no requests.
        self._transport = httpx.AsyncHTTPTransport(verify=tls)

    async def call(
        self, method: str, url: str, headers: dict[str, str], body: object = None
    ) -> Reply:
        content = None if body is None else orjson.dumps(body)
        request = httpx.Request(method, url, headers=headers, content=content)
        response = await self._transport.handle_async_request(request)
        try:
            parsed = orjson.loads(await response.aread())
        except orjson.JSONDecodeError:
            parsed = None
        finally:
            await response.aclose()
        return Reply(response.status_code, parsed if isinstance(parsed, dict) else {})

    async def close(self) -> None:
        await self._transport.aclose()


@asynccontextmanager
async def answered_by(who: str) -> AsyncIterator[None]:
    """Limit the time, and turn every way of failing into an `Unreachable` that names `who`."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise Unreachable(f"{who}: no answer in {TIMEOUT_SECONDS:g} s") from None
    except (Unreachable, httpx.HTTPError, OSError) as error:
        raise Unreachable(f"{who}: {str(error) or 'the connection was lost'}") from None
    except (LookupError, TypeError, ValueError):
        raise Unreachable(f"{who}: unexpected reply") from None
