"""`paramserver switchover`."""

import time
from typing import Annotated

import typer

from .failure import Failure
from .pairs import Pairs, reasons
from .remote import DEFAULT_URL, Token, Url, working

_POLL_SECONDS = 0.1


def switchover(
    rank: Annotated[
        int | None, typer.Option(min=0, help="Whose copies. One pair alone needs none.")
    ] = None,
    to: Annotated[
        int | None,
        typer.Option(min=0, max=1, help="The copy to make primary.", show_default="the standby"),
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when the other copy is in step.")
    ] = False,
    timeout: Annotated[float, typer.Option(min=0, help="The most seconds for --wait.")] = 600,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Make a rank's standby its primary, while training goes on."""
    with Pairs.at(url, token) as pairs:
        rank, *others = pairs.chosen(rank)
        if others:
            raise Failure(f"give --rank, since several have a standby: {pairs.listed}")
        before, urls = pairs.primary(rank), pairs.urls[rank]
        to = 1 - before if to is None else to
        pairs.call(rank, before, "/v1/switchover", {"to": to})
        outcome = "was primary already" if to == before else "is now primary"
        typer.echo(f"rank {rank}: copy {to} ({urls[to]}) {outcome}")
        if wait:
            with working("Waiting for the standby"):
                _wait_until_in_step(pairs, rank, timeout)
            typer.echo(f"rank {rank}: copy {1 - to} ({urls[1 - to]}) is in step")


def _wait_until_in_step(pairs: Pairs, rank: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        copies = pairs.copies(rank)
        if all((copy.get("pair") or {}).get("in_sync") for copy in copies):
            return
        if time.monotonic() > deadline:
            raise Failure(f"rank {rank} is not in step after {timeout:g} s. {reasons(copies)}")
        time.sleep(_POLL_SECONDS)
