"""What the commands that call a running server share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

import paramserver as ps

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(envvar="PARAMSERVER_URL", help="The server.")]
Token = Annotated[
    str | None, typer.Option(envvar="PARAMSERVER_TOKEN", show_default=False, help="Its token.")
]

_CHUNK_VALUES = 1 << 21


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
    except BaseException:
        with suppress(ps.Error):
            table.drop()
        raise


def upload(table: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Set the rows `ids` to `values`, and to `state` if there is one."""
    count, step = len(arrays["ids"]), max(1, _CHUNK_VALUES // table.dim)
    with progress() as bars:
        for start in bars.track(range(0, count, step), description="Sending"):
            names = arrays.keys() & {"ids", "values", "state"}
            table.assign(**{name: arrays[name][start : start + step] for name in names})
