"""Finding a token, and making a header of it."""

import os
from pathlib import Path

from ..protocol.errors import InvalidInput


def read_token(file: str | Path, named_by: str) -> str:
    try:
        return Path(file).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise InvalidInput(f"{named_by}: cannot read {file}: {reason}") from None


def credentials(token: str | None) -> list[tuple[bytes, bytes]]:
    """Without `token`, it is the environment's."""
    token = (_from_environment() if token is None else token).strip()
    if not token.isprintable():
        raise InvalidInput("the token has a line break or another control character in it")
    return [(b"authorization", f"Bearer {token}".encode())] if token else []


def _from_environment() -> str:
    token, file = os.environ.get("PARAMSERVER_TOKEN", ""), os.environ.get("PARAMSERVER_TOKEN_FILE")
    return read_token(file, "PARAMSERVER_TOKEN_FILE") if file and not token else token
