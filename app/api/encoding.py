"""Request bodies to messages and messages to responses, in JSON or safetensors."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paramserver.protocol import wire
from paramserver.protocol.text_keys import Keys
from paramserver.protocol.wire import JSON, SAFETENSORS, Buffer, Message

from ..tables.refusals import Refusal, invalid, quoted
from .context import ConnectionHooks, RequestContext

# The one float32 whose shortest decimal, read as a double and narrowed, gives another float32.
_ROUNDS_TWICE = np.uint32(0x15AE43FD).view(np.float32)


_MAX_HEADER_SIZE = 4 << 20
_PRECISION = re.compile(r"safetensors\s*;\s*precision=(b?float16)\b")
_LARGE_REPLY = 1 << 20
_TLS_SLICE = 256 << 10


def request_type(request: RequestContext) -> str:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type in (JSON, SAFETENSORS):
        return media_type
    headers = request.headers
    if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
        return JSON
    raise Refusal(
        "unsupported_media_type",
        f"the body's type is {quoted(media_type) if media_type else 'not given'}; add the header "
        f"'Content-Type: {JSON}', or 'Content-Type: {SAFETENSORS}' for binary",
    )


def reply_type(request: RequestContext, sent: str) -> str:
    """The encoding that `Accept` prefers, or else the request's."""
    if "accept" not in request.headers:
        return sent
    qualities = {}
    for choice in request.headers["accept"].lower().replace(" ", "").split(","):
        media_type, _, quality = choice.partition(";q=")
        try:
            qualities[media_type.partition(";")[0]] = float(quality or 1)
        except ValueError:
            continue
    anything = qualities.get("*/*", 0.0) / 2
    return max((sent, JSON, SAFETENSORS), key=lambda offer: qualities.get(offer, anything))


def reply_precision(request: RequestContext) -> str | None:
    match = _PRECISION.search(request.headers.get("accept", ""))
    return match[1] if match else None


def decode(body: Buffer, media_type: str, check_json: Callable[[bytes], None]) -> Message:
    if len(body) == 0 and media_type == JSON:
        return {}
    try:
        if media_type == SAFETENSORS:
            return wire.decode(body, _MAX_HEADER_SIZE, check_json)
        check_json(text := bytes(body))
        # This parser keeps integers exact, and lets NaN through to be refused by position.
        message = pydantic_core.from_json(text, allow_inf_nan=True, cache_strings="keys")
    except ValueError as error:
        encoding = "JSON" if media_type == JSON else "a safetensors document"
        raise Refusal("malformed_body", f"the body is not {encoding}: {error}") from None
    if not isinstance(message, dict):
        raise invalid(f"the body must be a JSON object, not {quoted(message)}")
    return message


def encode(message: Message, media_type: str) -> list[Buffer]:
    if media_type == SAFETENSORS:
        return wire.encode(message)
    return [orjson.dumps(_for_json(message), option=orjson.OPT_SERIALIZE_NUMPY)]


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_for_json(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value.tolist() if isinstance(value, Keys) else value
    if value.dtype == np.uint64:  # ids, which JavaScript would round as numbers
        return list(map(str, value.tolist()))
    if value.size == 0 or value.ndim == 0:
        return value.tolist()
    if value.dtype == np.float32 and (np.abs(value) == _ROUNDS_TWICE).any():
        return value.astype(np.float64)
    return np.ascontiguousarray(value)


class PiecesResponse(Response):
    """A response whose body is sent from several buffers, without joining them."""

    def __init__(self, pieces: Sequence[Buffer], media_type: str, status_code: int = 200) -> None:
        self.status_code = status_code
        self.background = None
        self.size = sum(map(len, pieces))
        self._pieces, self._media_type = pieces, media_type.encode()

    def send_at_once(self, hooks: ConnectionHooks) -> bool:
        """In one system call, past ASGI. Returns whether that could be done."""
        if hooks.respond is None or self.size > _LARGE_REPLY:
            return False
        headers = b"content-type: %s\r\ncontent-length: %d\r\n\r\n" % (self._media_type, self.size)
        return hooks.respond(self.status_code, headers, self._pieces)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", self._media_type), (b"content-length", b"%d" % self.size)]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        # TLS would take a whole piece at once, and keep an encrypted copy that nothing counts.
        for piece in _sliced(self._pieces) if scope.get("scheme") == "https" else self._pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        # This waits for a slow reader, so that the bytes still count as in flight.
        await send({"type": "http.response.body"})


def _sliced(pieces: Sequence[Buffer]) -> Iterator[Buffer]:
    for piece in pieces:
        for start in range(0, len(piece), _TLS_SLICE):
            yield memoryview(piece)[start : start + _TLS_SLICE]
