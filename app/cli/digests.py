"""`paramserver digests`."""

from typing import Annotated

import typer

import paramserver as ps
from paramserver.protocol.wire import Message

from .failure import Failure
from .pairs import Pairs
from .remote import DEFAULT_URL, Token, Url, working


def digests(
    rank: Annotated[
        int | None, typer.Option(min=0, help="Only this rank's.", show_default="all")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Check that each standby has the same tables as its primary, bit for bit."""
    failed = []
    with Pairs.at(url, token) as pairs:
        for each in pairs.chosen(rank):
            try:
                with working(f"Reading rank {each}"):
                    first, second = pairs.call(each, pairs.primary(each), "/v1/digests")["copies"]
                is_equal, outcome = first == second, compared(first, second)
            except (Failure, ps.Error) as error:
                is_equal, outcome = False, f"not compared: {error}"
            typer.echo(f"rank {each}: {outcome}")
            failed += [] if is_equal else [str(each)]
    if failed:
        raise Failure(f"the copies are not known to be equal for rank {', '.join(failed)}")


def compared(first: Message, second: Message) -> str:
    if differing := sorted(name for name in first | second if first.get(name) != second.get(name)):
        remedy = "restart the standby, and it copies the primary afresh"
        return f"the copies differ in {', '.join(differing)}; {remedy}"
    return f"the copies are equal, in {len(first)} table{'' if len(first) == 1 else 's'}"
