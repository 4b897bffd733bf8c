"""`paramserver export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import paramserver as ps

from ..interchange import exports, imports
from ..interchange.spill import SpillFile, spill_file
from ..interchange.weights import Choice, Weights
from .failure import Failure
from .import_file import REFERENCES
from .remote import DEFAULT_URL, Token, Url, progress, working

_PAGE_VALUES = 1 << 21


def export(
    file: Annotated[Path, typer.Argument(help="Ends in .safetensors, .npz or .parquet.")],
    table: Annotated[str, typer.Option(help="The table to export.")],
    since: Annotated[
        Path | None, typer.Option(help="An earlier export: write only what changed after it.")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Write a table's ids and weights to a file that any program can read."""
    exports.check_format(file)
    if not file.parent.is_dir():
        raise Failure(f"{file.parent} is not a folder")
    cursor = None if since is None else _cursor_of(since, file)
    with ps.Client(url, token=token) as client, spill_file(file.parent) as gathered:
        source = client.table(table)
        about: dict[str, Any] = {"config": source.config, "references": _references(client, source)}
        if isinstance(source, ps.SparseTable):
            about["cursor"] = _download(source, cursor, gathered)
            arrays = gathered.arrays()
        elif isinstance(source, ps.DenseTable) and since is None:
            arrays = {"values": source.pull()}
        else:
            raise Failure(
                f"{table!r} is a {source.config['kind']} table; export takes a sparse one, "
                "or a dense one without --since"
            )
        with working("Writing"):
            exports.write(file, Weights(arrays, about))
        counted = f"{len(arrays['values']):,} {'rows' if 'ids' in arrays else 'values'}"
        deletions = f" and {len(arrays['deleted']):,} deletions" if since else ""
    typer.echo(f"wrote {counted}{deletions} to {file}")


def _references(client: ps.Client, table: ps.Table[Any]) -> dict[str, Any]:
    """The configs of the tables that this one names, and of those that they name."""
    configs: dict[str, Any] = {}
    for name in filter(None, map(table.config.get, REFERENCES)):
        other = client.table(str(name))
        configs |= {other.name: other.config} | _references(client, other)
    return configs


def _cursor_of(earlier: Path, target: Path) -> str:
    weights = imports.read(earlier, Choice(), ps.hash_ids)
    cursor = weights.about.get("cursor")
    if not isinstance(cursor, str):
        raise Failure(f"{earlier} is not an export of a sparse table, so --since cannot use it")
    if target.exists() and target.samefile(earlier) and "deleted" not in weights.arrays:
        # Not refused, since a script may keep one file for each round of changes.
        typer.echo(f"Warning: {earlier} held the whole table, and now gets only changes.", err=True)
    return cursor


def _download(table: Any, cursor: str | None, gathered: SpillFile) -> str:
    """Gather what changed since the cursor, or everything. Returns the next cursor."""
    is_delta, more = cursor is not None, True
    with progress() as bars:
        bar = bars.add_task("Reading", total=None if is_delta else table.stats()["rows"])
        while more:
            try:
                ids, values, deleted, cursor, more = table.changes(
                    cursor, _PAGE_VALUES // table.dim
                )
            except ps.Conflict as error:
                raise Failure(f"{error}: export the whole table, without --since") from None
            gathered.append(ids=ids, values=values, **({"deleted": deleted} if is_delta else {}))
            bars.advance(bar, len(ids))
    return str(cursor)
