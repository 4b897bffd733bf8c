"""`paramserver resize`."""

from typing import Annotated

import typer

from paramserver.transport import resizing
from paramserver.transport.routes import urls_in

from ..settings import checked_peers
from .failure import Failure
from .remote import DEFAULT_URL, Token, Url, progress

_LINES = 10  # of progress, where there is no terminal for a bar


def resize(
    peers: Annotated[
        str, typer.Argument(help="The new --peers. Rank 0 stays first, and new ones are spares.")
    ],
    timeout: Annotated[
        float | None,
        typer.Option(
            min=0, help="Fail once it is held up for so many seconds.", show_default="never"
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Add or remove servers while training goes on. If it is interrupted, run it again."""
    try:
        target = checked_peers(peers)
    except ValueError as error:
        raise Failure(str(error)) from None
    if not target:
        raise Failure("list the servers that the cluster is to have, with commas between")
    seen: dict[str, None] = {}
    most, shown, said = 0.0, 0, None
    with progress() as bars:
        bar = bars.add_task("Moving rows", total=1)
        for now in resizing.resize(urls_in(url), token, target, timeout):
            seen |= dict.fromkeys(now.peers)
            most = max(most, now.left)
            bars.update(bar, completed=(done := 1 - now.left / most if most else 0))
            if not bars.console.is_terminal and shown < (shown := int(done * _LINES)):
                bars.console.out(f"moved {done:.0%}")
            if said != (said := now.waits_for):
                bars.console.out(f"waiting: {said}" if said else "going on", highlight=False)
    typer.echo(f"the cluster has {len(target)} server{'s' * (len(target) > 1)}: {','.join(target)}")
    # A server that ran alone may have known itself by another URL.
    for entry in [each for each in list(seen)[1:] if each not in target]:
        typer.echo(f"{entry} has left, and may be stopped")
