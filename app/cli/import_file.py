"""`paramserver import`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import paramserver as ps

from ..interchange import exports
from .failure import Failure
from .remote import DEFAULT_URL, Token, Url, dropped_on_failure, exists, upload, working

# The rest of a config describes the job that the table came from, and would lose rows here.
_CARRIED = ("optimizer", "initializer", "padding_id", "shapes")
_DELETIONS_A_REQUEST = 4096


def import_file(
    file: Annotated[Path, typer.Argument(help="A .safetensors, .npz or .parquet file.")],
    table: Annotated[str, typer.Option(help="The table to fill; it is created if need be.")],
    optimizer: Annotated[
        str | None, typer.Option(help="For a new table.", show_default="the file's, or sgd")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="For a new table.")] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Set a table's weights from a file of `ids` and `values`, such as `export` writes."""
    with working("Checking"):
        arrays, about = exports.read(file)
    values, is_sparse = arrays["values"], "ids" in arrays
    with ps.Client(url, token=token) as client:
        is_new = not exists(client, table)
        if is_new:
            config = _config(about.get("config", {}), optimizer, lr)
            create: Any = client.sparse_table if is_sparse else client.dense_table
            size = {"dim": values.shape[1]} if is_sparse else {"size": len(values)}
            target = create(table, **config, **size)
        else:
            target = client.table(table)
            _check_fit(file, target, values.shape, has_options=(optimizer, lr) != (None, None))
        deleted = arrays.get("deleted", ()) if is_sparse else ()
        with dropped_on_failure(target) if is_new else nullcontext():
            for start in range(0, len(deleted), _DELETIONS_A_REQUEST):
                target.delete(deleted[start : start + _DELETIONS_A_REQUEST])
            upload(target, arrays) if is_sparse else target.assign(values)
    deletions = f" and {len(deleted):,} deletions" if len(deleted) else ""
    typer.echo(
        f"imported {len(values):,} {'rows' if is_sparse else 'values'}{deletions} into "
        f"{'the new ' if is_new else ''}table {table!r}; the file holds no optimizer state"
    )


def _config(saved: dict[str, Any], optimizer: str | None, lr: float | None) -> dict[str, Any]:
    config = {name: saved[name] for name in _CARRIED if name in saved}
    if optimizer or "optimizer" not in config:
        config["optimizer"] = {"type": optimizer or "sgd"}
    if lr is not None:
        config["optimizer"]["lr"] = lr
    return config


def _check_fit(file: Path, target: Any, shape: tuple[int, ...], has_options: bool) -> None:
    if has_options:
        raise Failure(f"table {target.name!r} exists, and --optimizer and --lr are for new tables")
    config = target.config
    size = getattr(target, "dim" if len(shape) == 2 else "size", None)
    if size != shape[-1]:
        raise Failure(
            f"{file} has values in the shape {shape}, which do not fit the {config['kind']} table "
            f"{target.name!r} ({config.get('dim') or getattr(target, 'size', 'no')} wide); "
            "name another table"
        )
