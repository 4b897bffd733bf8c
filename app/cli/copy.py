"""`paramserver copy`."""

from typing import Annotated, Any

import orjson
import typer

import paramserver as ps

from .failure import Failure
from .remote import DEFAULT_URL, Dtype, Token, Url, working

_EXAMPLE = '{"dim": 32, "optimizer": {"type": "adam"}}'


def copy(
    table: Annotated[str, typer.Argument(help="The table to copy.")],
    name: Annotated[str, typer.Argument(help="The new table's name.")],
    changes: Annotated[
        str, typer.Option(help=f"The fields in which it differs, as JSON: {_EXAMPLE}")
    ] = "{}",
    dtype: Dtype = None,
    keep_keys: Annotated[bool | None, typer.Option(help="Whether it keeps their keys.")] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Make a new table with a table's weights and optimizer state."""
    options = {"dtype": dtype, "keep_keys": keep_keys}
    fields = _parse(changes) | {
        field: value for field, value in options.items() if value is not None
    }
    with ps.Client(url, token=token) as client, working("Copying"):
        source = client.table(table)
        if not isinstance(source, ps.DenseTable | ps.SparseTable):
            raise Failure(f"{table!r} is a {source.config['kind']} table, which has no weights")
        count = source.copy(name, **fields).stats()["rows"]
    unit = "rows" if isinstance(source, ps.SparseTable) else "values"
    typer.echo(f"copied table {table!r} to {name!r}, which has {count:,} {unit}")


def _parse(changes: str) -> dict[str, Any]:
    try:
        fields = orjson.loads(changes)
    except orjson.JSONDecodeError as error:
        raise Failure(f"--changes is not JSON ({error}); write it like {_EXAMPLE}") from None
    if not isinstance(fields, dict) or "name" in fields:
        raise Failure(f"--changes must be an object with no name, such as {_EXAMPLE}")
    return fields
