"""The `paramserver` command. Commands import the server late, so that `--help` is quick."""

from importlib.metadata import version
from typing import Annotated

import typer

import paramserver as ps

from ..storage import Damaged
from .checkpoint import checkpoint
from .cluster import cluster
from .copy import copy
from .demo import demo
from .digests import digests
from .export import export
from .failure import Failure
from .import_file import import_file
from .import_paddle import import_paddle
from .resize import resize
from .serve import serve
from .switchover import switchover
from .tables import inspect, tables

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cli.command()(serve)
cli.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(cluster)
cli.command()(demo)
cli.command()(tables)
cli.command()(inspect)
cli.command()(copy)
cli.add_typer(checkpoint, name="checkpoint")
cli.command()(resize)
cli.command()(switchover)
cli.command()(digests)
cli.command()(export)
cli.command("import")(import_file)
cli.command()(import_paddle)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paramserver {version('paramserver')}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A parameter server that speaks plain HTTP."""


def main() -> None:
    try:
        cli(prog_name="paramserver")
    except (Failure, Damaged, OSError, ps.Error) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
