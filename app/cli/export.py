"""`paramserver export`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import paramserver as ps

from ..interchange import exports, imports
from ..interchange.keys import KeyWriter
from ..interchange.spill import SpillFile, spill_file
from ..interchange.weights import Choice, Weights
from .failure import Failure
from .import_file import REFERENCES
from .remote import DEFAULT_URL, Token, Url, progress, working

Config = Mapping[str, Any]

_PAGE_VALUES = 1 << 21
_PAGE_KEYS = 1 << 14  # A key can take far more bytes than its row.


def export(
    file: Annotated[
        Path, typer.Argument(help="Ends in .safetensors, .npz, .parquet, .vec or .txt.")
    ],
    table: Annotated[str, typer.Option(help="The table to export.")],
    since: Annotated[
        Path | None, typer.Option(help="An earlier export: write only what changed after it.")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A checkpoint's folder or URL to read, with no server."),
    ] = None,
) -> None:
    """Write a table's ids, keys and weights to a file that any program can read."""
    exports.check_format(file)
    if not file.parent.is_dir():
        raise Failure(f"{file.parent} is not a folder")
    if since is not None and checkpoint is not None:
        raise Failure("--since asks a server for its changes, so it cannot go with --checkpoint")
    cursor = None if since is None else _cursor_of(since, file)
    with spill_file(file.parent) as gathered:
        if checkpoint is None:
            with ps.Client(url, token=token) as client:
                weights = _from_server(client, table, cursor, gathered)
        else:
            weights = _from_checkpoint(checkpoint, table, gathered)
        with working("Writing"):
            exports.write(file, weights, gathered.release)
        arrays = weights.arrays
        counted = f"{len(arrays['values']):,} {'rows' if 'ids' in arrays else 'values'}"
        deletions = f" and {len(arrays['deleted']):,} deletions" if since else ""
    typer.echo(f"wrote {counted}{deletions} to {file}")


def _from_server(client: ps.Client, table: str, cursor: str | None, gathered: SpillFile) -> Weights:
    source = client.table(table)
    about = _about(source.config, lambda name: client.table(name).config)
    if client.info().get("role") == "replica" and source.config["kind"] != "geo":
        # A replica's is only a stand-in. A table made with it would add gradients to its weights.
        about["config"] = {name: v for name, v in source.config.items() if name != "optimizer"}
    if isinstance(source, ps.SparseTable):
        about["cursor"] = _download(source, cursor, gathered)
        return Weights(gathered.arrays(), about)
    if isinstance(source, ps.DenseTable) and cursor is None:
        return Weights({"values": source.pull()}, about)
    raise _wrong_kind(source.config)


def _from_checkpoint(location: str, table: str, gathered: SpillFile) -> Weights:
    from ..storage.weights import SavedWeights

    saved = SavedWeights(location)
    config = saved.config(table)
    with progress() as bars:
        bar = bars.add_task("Reading", total=saved.manifest.tables[table].rows)
        if config["kind"] == "dense":
            for start, values in saved.sections(table):
                gathered.put("values", start, values)
                bars.advance(bar, len(values))
        elif config["kind"] in ("sparse", "geo"):
            gathered.append(ids=np.empty(0, np.uint64), values=np.empty((0, config["dim"]), "f4"))
            with _gathering_keys(config, gathered) as add_keys:
                for ids, values, keys in saved.rows(table):
                    gathered.append(ids=ids, values=values)
                    add_keys(keys or [None] * len(ids))
                    bars.advance(bar, len(ids))
        else:
            raise _wrong_kind(config)
    return Weights(gathered.arrays(), _about(config, saved.config))


def _wrong_kind(config: Config) -> Failure:
    return Failure(
        f"{config['name']!r} is a {config['kind']} table; export takes a sparse one, "
        "or a dense one without --since"
    )


def _about(config: Config, config_of: Callable[[str], Config]) -> dict[str, Any]:
    return {"config": config, "references": _references(config, config_of)}


def _references(config: Config, config_of: Callable[[str], Config]) -> dict[str, Config]:
    """The configs of the tables that this one names, and of those that they name."""
    configs: dict[str, Config] = {}
    for name in filter(None, map(config.get, REFERENCES)):
        other = config_of(name)
        configs |= {name: other} | _references(other, config_of)
    return configs


def _cursor_of(earlier: Path, target: Path) -> str:
    weights = imports.read(earlier, Choice(), ps.hash_ids)
    cursor = weights.about.get("cursor")
    if not isinstance(cursor, str):
        raise Failure(
            f"{earlier} is not an export of a sparse table from a server, so --since cannot use it"
        )
    if target.exists() and target.samefile(earlier) and "deleted" not in weights.arrays:
        # Not refused, since a script may keep one file for each round of changes.
        typer.echo(f"Warning: {earlier} held the whole table, and now gets only changes.", err=True)
    return cursor


def _download(table: Any, cursor: str | None, gathered: SpillFile) -> str:
    """Gather what changed since the cursor, or everything. Returns the next cursor."""
    is_delta, more = cursor is not None, True
    limit = _PAGE_VALUES // table.dim
    limit = min(limit, _PAGE_KEYS) if table.config.get("keep_keys") else limit
    with progress() as bars, _gathering_keys(table.config, gathered) as add_keys:
        bar = bars.add_task("Reading", total=None if is_delta else table.stats()["rows"])
        while more:
            try:
                page = table.changes(cursor, limit)
            except ps.Conflict as error:
                remedy = (
                    "export the whole table, without --since" if is_delta else "export it again"
                )
                raise Failure(f"{error}: {remedy}") from None
            ids, values, deleted, cursor, more = page
            gathered.append(ids=ids, values=values, **({"deleted": deleted} if is_delta else {}))
            add_keys(page.keys or [None] * len(ids))
            bars.advance(bar, len(ids))
    return str(cursor)


@contextmanager
def _gathering_keys(
    config: Config, gathered: SpillFile
) -> Iterator[Callable[[Sequence[str | None]], None]]:
    if not config.get("keep_keys"):
        yield lambda keys: None
        return
    with closing(KeyWriter(gathered)) as writer:
        yield writer.append
