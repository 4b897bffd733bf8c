"""Finding a token, making a header of it, and keeping it out of files."""

import os
import secrets
import sys
import traceback
from pathlib import Path

from ..protocol.errors import InvalidInput

Credentials = list[tuple[bytes, bytes]]

# These pickle an object to copy it or to hand it to another process, not to store it.
_CARRIERS = (
    "copy",
    "multiprocessing",
    "cloudpickle",
    "ray",
    "joblib.externals",
    "distributed",
    "torch.distributed.distributed_c10d",
    "torch.distributed.rpc",
)
_left_out: dict[str, Credentials] = {}  # by the reference that a pickle holds instead


def read_token(file: str | Path, named_by: str) -> str:
    try:
        return Path(file).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise InvalidInput(f"{named_by}: cannot read {file}: {reason}") from None


def credentials(token: str | None) -> Credentials:
    """Without `token`, it is the environment's."""
    token = (_from_environment() if token is None else token).strip()
    if not token.isprintable():
        raise InvalidInput("the token has a line break or another control character in it")
    return [(b"authorization", f"Bearer {token}".encode())] if token else []


def for_pickle(held: Credentials) -> Credentials | str:
    """The credentials, or if the pickle may be stored, a reference that only this process knows."""
    if not held or is_carried():
        return held
    reference = next((key for key, each in list(_left_out.items()) if each == held), None)
    reference = reference or secrets.token_hex(8)
    _left_out[reference] = held
    return reference


def from_pickle(saved: Credentials | str) -> Credentials:
    """Another process takes the environment's token for one that was left out."""
    return (_left_out.get(saved) or credentials(None)) if isinstance(saved, str) else saved


def is_carried() -> bool:
    """`__getstate__` is not told who pickles, so this looks at its callers."""
    modules = [f"{f.f_globals.get('__name__')}." for f, _ in traceback.walk_stack(sys._getframe())]
    if "torch.serialization." in modules:
        return False
    caller = next((name for name in modules if not name.startswith("paramserver.")), "")
    return any(caller.startswith(f"{carrier}.") for carrier in _CARRIERS)


def _from_environment() -> str:
    token, file = os.environ.get("PARAMSERVER_TOKEN", ""), os.environ.get("PARAMSERVER_TOKEN_FILE")
    return read_token(file, "PARAMSERVER_TOKEN_FILE") if file and not token else token
