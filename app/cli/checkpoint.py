"""`paramserver checkpoint`."""

from collections.abc import Mapping
from typing import Annotated, Any

import orjson
import typer
from rich.filesize import decimal

import paramserver as ps

from .failure import Failure
from .remote import DEFAULT_URL, Token, Url, working

checkpoint = typer.Typer(no_args_is_help=True, help="Save, list, load and verify checkpoints.")


def _line(entry: Mapping[str, Any]) -> str:
    if "error" in entry:
        return f"{entry['name']}  damaged: {entry['error']}"
    kind = f"delta on {entry['base']}" if entry["base"] else "full"
    meta = "" if entry["meta"] is None else f"  {orjson.dumps(entry['meta']).decode()}"
    contents = f"{len(entry['tables'])} tables, {decimal(entry['bytes'])}"
    return f"{entry['name']}  {entry['created'][:19]}Z  {kind}, {contents}{meta}"


@checkpoint.command()
def save(
    name: str,
    base: Annotated[str | None, typer.Option(help="Save only what changed since this.")] = None,
    meta: Annotated[str, typer.Option(help="JSON to keep with it.")] = "null",
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Save every table."""
    try:
        parsed = orjson.loads(meta)
    except orjson.JSONDecodeError as error:
        raise Failure(f"""--meta is not JSON, such as '{{"epoch": 3}}': {error}""") from None
    with ps.Client(url, token=token) as client, working("Saving"):
        saved = client.save_checkpoint(name, base=base, meta=parsed)
    typer.echo(f"saved {_line(saved)}")


@checkpoint.command("list")
def list_all(url: Url = DEFAULT_URL, token: Token = None) -> None:
    """List the checkpoints, oldest first."""
    with ps.Client(url, token=token) as client:
        typer.echo("\n".join(map(_line, client.checkpoints())) or "there are no checkpoints")


@checkpoint.command()
def load(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Replace the saved tables with their saved state."""
    with ps.Client(url, token=token) as client, working("Loading"):
        meta = client.load_checkpoint(name)
    typer.echo(f"loaded {name}, with meta {orjson.dumps(meta).decode()}")


@checkpoint.command()
def verify(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Read all that a load would, and name any file that is damaged or missing."""
    with ps.Client(url, token=token) as client, working("Verifying"):
        verified = client.verify_checkpoint(name)
    typer.echo(f"sound: {_line(verified)}")


@checkpoint.command()
def delete(name: str, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Remove a checkpoint that no other builds on."""
    with ps.Client(url, token=token) as client:
        client.delete_checkpoint(name)
    typer.echo(f"deleted {name}")
