"""What is known of a request while it is being answered."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from paramserver.protocol.wire import Buffer

# Keys in the ASGI scope.
CONTEXT = "paramserver.context"
HOOKS = "paramserver.hooks"


class TransferProgress(NamedTuple):
    is_upload: bool
    position: int  # in bytes, from no particular start


class Connection(Protocol):
    def progress(self) -> TransferProgress | None:
        """How far the caller has got, if the server is waiting for it to send or to read."""

    def cut_off(self) -> None:
        """End the connection, and let go of its buffers."""

    def upgrade(self, name: str, protocol: asyncio.BaseProtocol) -> None:
        """Answer 101, and hand the connection over."""


class ConnectionHooks:
    """What `ArrayProtocol` offers a request beyond ASGI."""

    room: memoryview | None = None  # Once this is set, the rest of the body is read into it.
    filled = 0  # the bytes that were read into it
    respond: Callable[[int, bytes, Sequence[Buffer]], bool] | None = None
    connection: Connection | None = None


class RequestContext:
    """A request's headers, the means to read its body, and what is known of it so far."""

    route = "other"  # for metrics
    may_write = False
    # The lead's instructions keep a cluster in step, so no limit on callers may hold them up.
    is_control = False
    entered = False
    reserved = size = 0

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.receive = receive
        self.hooks: ConnectionHooks = scope.get("state", {}).get(HOOKS) or ConnectionHooks()

    def read_again(self, body: Buffer) -> None:
        """Have the next reader get the body that was read already."""

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        self.receive, self.hooks.filled = receive, 0

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope[CONTEXT]
        return context
