"""`paramserver serve`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from .failure import Failure

if TYPE_CHECKING:
    from ..settings import Settings


def _flag(help: str, default: str | bool = False, metavar: str | None = None) -> Any:
    return typer.Option(help=help, show_default=default, metavar=metavar)


def serve(
    context: typer.Context,
    host: Annotated[str | None, _flag("The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[
        int | None, _flag("The port; 0 takes a free one.", "8000, or its own in --peers")
    ] = None,
    token: Annotated[str | None, _flag("Require this bearer token.")] = None,
    data_dir: Annotated[
        str | None, _flag("Log every write here, and recover from here.", metavar="DIR")
    ] = None,
    fsync: Annotated[
        str | None,
        _flag(
            "Force the log to disk within a second, or before replying.",
            "interval",
            "interval|always",
        ),
    ] = None,
    snapshot_after: Annotated[
        str | None, _flag("Replace the log by a snapshot at this size.", "1GiB", "BYTES")
    ] = None,
    checkpoint_dir: Annotated[
        str | None, _flag("A directory or an fsspec URL.", "in the data directory", "DIR")
    ] = None,
    keep_checkpoints: Annotated[
        int | None, _flag("Keep only the latest N, and their bases.", "all", "N")
    ] = None,
    restore: Annotated[
        str | None,
        _flag("Start from this checkpoint if the data directory is empty.", metavar="NAME"),
    ] = None,
    max_body_size: Annotated[str | None, _flag("The largest request.", "256MiB", "BYTES")] = None,
    max_reply_size: Annotated[str | None, _flag("The largest reply.", "256MiB", "BYTES")] = None,
    peers: Annotated[
        str | None, _flag("Every server of a cluster, in order of rank.", metavar="URL,URL")
    ] = None,
    rank: Annotated[int | None, _flag("This server's place in --peers, from 0.")] = None,
    until_stdin_closes: Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)] = False,
) -> None:
    """Run a server. Each flag is also a variable: --max-body-size is PARAMSERVER_MAX_BODY_SIZE."""
    flags = {name: value for name, value in context.params.items() if value is not None}
    del flags["until_stdin_closes"]
    settings = _settings(flags)

    from .server import run

    run(settings, until_stdin_closes)


def _settings(flags: dict[str, Any]) -> "Settings":
    from pydantic import ValidationError

    from ..settings import Settings

    try:
        return Settings(**flags)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        for name in map(str, fault["loc"][:1]):
            source = (
                f"--{name.replace('_', '-')}" if name in flags else f"PARAMSERVER_{name.upper()}"
            )
            reason = f"{source}: {reason}"
        raise Failure(reason) from None
