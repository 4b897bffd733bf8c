"""`paramserver checkpoint`."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import orjson
import typer
from rich.filesize import decimal

import paramserver as ps

from .failure import Failure
from .remote import DEFAULT_URL, Token, Url, progress

checkpoint = typer.Typer(no_args_is_help=True, help="Save, list, load and verify checkpoints.")

Tables = Annotated[
    list[str] | None,
    typer.Option("--tables", "--table", help="Only these: names or patterns, with commas between."),
]

_POLL_SECONDS = 0.25


@contextmanager
def _with_bar(client: ps.Client, action: str, name: str) -> Iterator[None]:
    """The bar follows the server that has got least far."""
    finished = threading.Event()

    def follow() -> None:
        while not finished.wait(_POLL_SECONDS):
            with suppress(ps.Error):  # The call itself reports what matters.
                running = client.checkpointing()["running"]
                if own := [e for e in running if (e["action"], e["name"]) == (action, name)]:
                    last = min(own, key=lambda e: e["bytes_done"] / (e["bytes_total"] or 1))
                    done, total = last["bytes_done"], last["bytes_total"]
                    amount = f", {decimal(done)}" if total else ""
                    bars.tasks[0].total = total  # `update` cannot make it unknown again.
                    bars.update(
                        task, completed=done, description=f"{name}: {last['stage']}{amount}"
                    )

    with progress() as bars:
        task = bars.add_task(f"{name}: waiting to {action}", total=None)
        if bars.console.is_terminal:
            threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _split(lists: list[str] | None) -> list[str] | None:
    return [name.strip() for each in lists for name in each.split(",")] if lists else None


def _line(entry: Mapping[str, Any]) -> str:
    if "error" in entry:
        return f"{entry['name']}  damaged: {entry['error']}"
    kind = f"delta on {entry['base']}" if entry["base"] else "full"
    meta = "" if entry["meta"] is None else f"  {orjson.dumps(entry['meta']).decode()}"
    contents = f"{len(entry['tables'])} tables, {decimal(entry['bytes'])}"
    contents += f", of {','.join(entry['selection'])}" if entry.get("selection") else ""
    contents += ", pinned" if entry.get("pinned") else ""
    return f"{entry['name']}  {entry['created'][:19]}Z  {kind}, {contents}{meta}"


@checkpoint.command()
def save(
    name: str,
    base: Annotated[str | None, typer.Option(help="Save only what changed since this.")] = None,
    meta: Annotated[str, typer.Option(help="JSON to keep with it.")] = "null",
    tables: Tables = None,
    pin: Annotated[bool, typer.Option("--pin", help="Never prune it.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Save every table, or some."""
    try:
        parsed = orjson.loads(meta)
    except orjson.JSONDecodeError as error:
        raise Failure(f"""--meta is not JSON, such as '{{"epoch": 3}}': {error}""") from None
    with ps.Client(url, token=token) as client, _with_bar(client, "save", name):
        saved = client.save_checkpoint(name, base=base, meta=parsed, tables=_split(tables), pin=pin)
    typer.echo(f"saved {_line(saved)}")


@checkpoint.command("list")
def list_all(url: Url = DEFAULT_URL, token: Token = None) -> None:
    """List the checkpoints, oldest first."""
    with ps.Client(url, token=token) as client:
        typer.echo("\n".join(map(_line, client.checkpoints())) or "there are no checkpoints")


@checkpoint.command()
def load(
    name: str,
    tables: Tables = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Load a table under a new name.")
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Start the optimizers' state afresh.")
    ] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Replace the saved tables with their saved state."""
    names: dict[str, str] = {}
    for pair in _split(rename) or ():
        old, _, new = pair.partition("=")
        if not (old and new) or old in names:
            raise Failure(f"--rename takes OLD=NEW, once for each table, not {pair!r}")
        names[old] = new
    with ps.Client(url, token=token) as client, _with_bar(client, "load", name):
        meta = client.load_checkpoint(
            name, tables=_split(tables), rename=names, weights_only=weights_only
        )
    typer.echo(f"loaded {name}, with meta {orjson.dumps(meta).decode()}")


@checkpoint.command()
def verify(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Read all that a load would, and name any file that is damaged or missing."""
    with ps.Client(url, token=token) as client, _with_bar(client, "verify", name):
        verified = client.verify_checkpoint(name)
    typer.echo(f"sound: {_line(verified)}")


@checkpoint.command()
def pin(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Keep --keep-checkpoints from deleting a checkpoint."""
    with ps.Client(url, token=token) as client:
        typer.echo(_line(client.pin_checkpoint(name)))


@checkpoint.command()
def unpin(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Let --keep-checkpoints delete it again."""
    with ps.Client(url, token=token) as client:
        typer.echo(_line(client.pin_checkpoint(name, pin=False)))


@checkpoint.command()
def delete(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Remove a checkpoint that no other builds on."""
    with ps.Client(url, token=token) as client:
        client.delete_checkpoint(name)
    typer.echo(f"deleted {name}")
