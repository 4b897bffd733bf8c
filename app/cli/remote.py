"""What the commands that call a running server share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

import paramserver as ps

from ..interchange.keys import Key, can_be_kept
from ..interchange.weights import as_numbers
from .failure import Failure

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[
    str,
    typer.Option(envvar="PARAMSERVER_URL", help="The server, or several joined by commas."),
]
Token = Annotated[
    str | None, typer.Option(envvar="PARAMSERVER_TOKEN", show_default=False, help="Its token.")
]
Dtype = Annotated[
    str | None,
    typer.Option(help="How the new table stores rows: float32, bfloat16, float16 or int8."),
]
Storage = Annotated[
    str | None, typer.Option(help="Where the new table keeps its rows: memory or disk.")
]
StorageMemory = Annotated[
    str | None,
    typer.Option(help="With --storage disk: each server's memory for rows, such as 1GiB."),
]

_CHUNK_VALUES = 1 << 21


def storage_of(kind: str | None, memory: str | None) -> dict[str, str] | None:
    if memory is not None and kind != "disk":
        raise Failure("--storage-memory is for a table on disk; add --storage disk")
    return None if kind is None else {"type": kind} | ({"memory": memory} if memory else {})


def progress() -> Progress:
    """Bars on stderr, which go away when they are done."""
    return Progress(console=Console(stderr=True), transient=True)


@contextmanager
def working(description: str) -> Iterator[None]:
    with progress() as bars:
        bars.add_task(description, total=None)
        yield


def exists(client: ps.Client, name: str) -> bool:
    try:
        client.table(name)
    except ps.NotFound:
        return False
    return True


@contextmanager
def dropped_on_failure(table: ps.Table[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        outcome = "was dropped again"
        try:
            table.drop()
        except ps.Error:
            outcome = "could not be dropped, and may be partly filled"
        if isinstance(error, Failure):
            raise Failure(f"{error}\nThe new table {table.name!r} {outcome}.") from None
        raise


def upload(
    table: Any, arrays: Mapping[str, NDArray[Any]], keys: Sequence[Key] | None = None
) -> None:
    """Set the rows `ids` to `values`, and to `state` if there is one."""
    count, step = len(arrays["ids"]), max(1, _CHUNK_VALUES // table.dim)
    with progress() as bars:
        for start in bars.track(range(0, count, step), description="Sending"):
            names = arrays.keys() & {"ids", "values", "state"}
            chunk = {name: as_numbers(arrays[name][start : start + step]) for name in names}
            texts = keys and [k if can_be_kept(k) else None for k in keys[start : start + step]]
            try:
                table.assign(**chunk, keys=texts)
            except (ps.Error, KeyboardInterrupt) as error:
                raise Failure(
                    f"stopped after {start:,} of {count:,} rows, while sending the next "
                    f"{len(chunk['ids']):,}: {str(error) or 'interrupted'}"
                ) from None
