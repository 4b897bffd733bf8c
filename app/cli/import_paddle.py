"""`paramserver import-paddle`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import paramserver as ps

from ..interchange import paddle
from ..interchange.spill import spill_file
from .failure import Failure
from .remote import (
    DEFAULT_URL,
    Storage,
    StorageMemory,
    Token,
    Url,
    dropped_on_failure,
    exists,
    progress,
    storage_of,
    upload,
)


def import_paddle(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The table's folder, or its parent.")
    ],
    table: Annotated[str, typer.Option(help="The table to create.")],
    dim: Annotated[int, typer.Option(min=1, help="Weights in a row, without show and click.")],
    rule: Annotated[paddle.Rule, typer.Option(help="The optimizer that Paddle trained it with.")],
    lr: Annotated[
        float | None, typer.Option(help="The files record none.", show_default="Paddle's default")
    ] = None,
    storage: Storage = None,
    storage_memory: StorageMemory = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Create a sparse table from one that PaddlePaddle saved."""
    files = paddle.find_table(folder, dim, rule)
    optimizer = rule.optimizer() | ({} if lr is None else {"lr": lr})
    config: dict[str, Any] = {"dim": dim, "optimizer": optimizer}
    if where := storage_of(storage, storage_memory):
        config["storage"] = where
    with ps.Client(url, token=token) as client, spill_file() as gathered:
        if exists(client, table):
            raise Failure(f"there is a table {table!r} already; drop it, or use another name")
        # Every line is read before the table is made, so that a bad one leaves nothing behind.
        with progress() as bars:
            for file in bars.track(files, description="Reading"):
                for chunk in paddle.read_rows(file, files[file]):
                    gathered.append(**chunk)
        paddle.check_confirmed(files)
        target = client.sparse_table(table, **config)
        with dropped_on_failure(target):
            upload(target, gathered.arrays())
        rows = target.stats()["rows"]

    source = "Paddle's default; give --lr" if lr is None else "as given"
    typer.echo(f"imported {rows:,} rows from {len(files)} files into table {table!r}")
    typer.echo(f"optimizer: {optimizer['type']}, with lr {optimizer['lr']:g} ({source})")
    if rule is not paddle.Rule.SGD:
        typer.echo(next(iter(files.values())).caveat or "The optimizer's state was carried over.")
    typer.echo("Counts, ages, shows and clicks were not imported.")
