"""Request bodies to messages and messages to responses, in JSON or safetensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paramserver import _wire
from paramserver._wire import JSON, SAFETENSORS, Buffer, Message

from ..tables.refusals import Refusal, invalid, quoted

# The one float32 whose shortest decimal, read as a double and narrowed, gives another float32.
_ROUNDS_TWICE = np.uint32(0x15AE43FD).view(np.float32)


_MAX_HEADER_SIZE = 4 << 20
BODY_SINK = "paramserver.body_sink"


class BodySink:
    """`ArrayProtocol` reads the rest of a body into `room`, once that is set."""

    room: memoryview | None = None


class Incoming:
    """A request's headers, and the means to read its body."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.receive = receive
        self.sink: BodySink = scope.get("state", {}).get(BODY_SINK) or BodySink()


def request_type(request: Incoming) -> str:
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


def reply_type(request: Incoming, sent: str) -> str:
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


async def read_body(request: Incoming, media_type: str, limits: Mapping[str, int]) -> Buffer:
    """The body in one aligned buffer, so that its tensors can be used where they lie."""
    limit = limits["max_json_size" if media_type == JSON else "max_body_size"]
    declared = request.headers.get("content-length")
    if declared is not None and int(declared) > limit:
        raise _too_large(limit, limits)
    body = bytearray() if declared is None else _wire.allocate(int(declared))
    size, more = 0, True
    while more:
        event = await request.receive()
        if event["type"] == "http.disconnect":
            raise Refusal("malformed_body", "the connection closed before the body ended")
        chunk, more = event.get("body", b""), event.get("more_body", False)
        if size + len(chunk) > limit:
            raise _too_large(limit, limits)
        body[size : size + len(chunk)] = chunk
        size += len(chunk)
        if more and isinstance(body, memoryview) and size < len(body):
            request.sink.room = body[size:]
    return memoryview(body)


def _too_large(limit: int, limits: Mapping[str, int]) -> Refusal:
    is_json_limit = limit < limits["max_body_size"]
    remedy = f"use {SAFETENSORS}" if is_json_limit else "raise the server's --max-body-size"
    detail = f"the body is over the limit of {limit:,} bytes; send less at a time, or {remedy}"
    return Refusal("body_too_large", detail, limit=limit)


def decode(body: Buffer, media_type: str) -> Message:
    if len(body) == 0 and media_type == JSON:
        return {}
    try:
        if media_type == SAFETENSORS:
            return _wire.decode(body, _MAX_HEADER_SIZE)
        # This parser keeps integers exact, and lets NaN through to be refused by position.
        message = pydantic_core.from_json(bytes(body), allow_inf_nan=True, cache_strings="keys")
    except ValueError as error:
        encoding = "JSON" if media_type == JSON else "a safetensors document"
        raise Refusal("malformed_body", f"the body is not {encoding}: {error}") from None
    if not isinstance(message, dict):
        raise invalid(f"the body must be a JSON object, not {quoted(message)}")
    return message


def encode(message: Message, media_type: str) -> list[Buffer]:
    if media_type == SAFETENSORS:
        return _wire.encode(message)
    return [orjson.dumps(_for_json(message), option=orjson.OPT_SERIALIZE_NUMPY)]


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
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
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % sum(map(len, pieces))),
        ]
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": self.status_code}
        await send(start | {"headers": self.raw_headers})
        for number, piece in enumerate(self._pieces, 1):
            more = number < len(self._pieces)
            await send({"type": "http.response.body", "body": piece, "more_body": more})
