"""`paramserver import`."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter

import paramserver as ps

from ..interchange import imports
from ..interchange.weights import Choice, Weights, as_numbers
from .failure import Failure
from .remote import (
    DEFAULT_URL,
    Dtype,
    Storage,
    StorageMemory,
    Token,
    Url,
    dropped_on_failure,
    exists,
    storage_of,
    upload,
    working,
)

_DELETIONS_A_REQUEST = 4096
# The fields that name another table, each with the fields that make no sense without it.
REFERENCES = {"barrier": ("mode", "reduce"), "global_step": ()}

_FILE_HELP = (
    "A .npy, .npz, .safetensors or .parquet file, a folder of Parquet parts, or word vectors "
    "from GloVe, word2vec or fastText."
)


def import_file(
    file: Annotated[Path, typer.Argument(help=_FILE_HELP)],
    table: Annotated[str, typer.Option(help="The table to fill; it is created if need be.")],
    tensor: Annotated[
        str | None, typer.Option(help="The weights, in a .safetensors or .npz file.")
    ] = None,
    id_tensor: Annotated[str | None, typer.Option(help="The ids, in such a file.")] = None,
    value_column: Annotated[
        list[str] | None,
        typer.Option(help="The weights, in Parquet or CSV. Repeat it, or give a pattern: 'dim_*'."),
    ] = None,
    id_column: Annotated[str | None, typer.Option(help="The ids, in Parquet.")] = None,
    key_column: Annotated[
        str | None, typer.Option(help="Text keys in place of ids: a column, or an array.")
    ] = None,
    row_numbers: Annotated[
        bool, typer.Option("--row-numbers", help="Use the row numbers, from 0, as the ids.")
    ] = False,
    optimizer: Annotated[
        str | None, typer.Option(help="For a new table.", show_default="the file's, or sgd")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="For a new table.")] = None,
    dtype: Dtype = None,
    keep_keys: Annotated[
        bool | None, typer.Option(help="For a new table.", show_default="if the file has keys")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(help="For a new table: the one that it hashes keys in.")
    ] = None,
    storage: Storage = None,
    storage_memory: StorageMemory = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Set a table's weights from an export, a matrix, a state dict, Parquet or word vectors."""
    choice = Choice(tensor, id_tensor, value_column or (), id_column, row_numbers, key_column)
    given = {
        "optimizer": optimizer,
        "lr": lr,
        "dtype": dtype,
        "keep_keys": keep_keys,
        "namespace": namespace,
        "storage": storage_of(storage, storage_memory),
    }
    options = {name: value for name, value in given.items() if value is not None}
    with working("Checking"):
        weights = imports.read(file, choice, ps.hash_ids)
    arrays = weights.arrays
    with ps.Client(url, token=token) as client:
        if is_new := not exists(client, table):
            config = _new_config(client, weights, options)
            weights = _hashed_for(config, file, weights)
            notes = [*weights.notes, *_create_and_fill(client, table, weights, config)]
        else:
            target = client.table(table)
            _check_fit(file, target, arrays["values"].shape, options)
            weights = _hashed_for(target.config, file, weights)
            try:
                notes = [*weights.notes, *_fill(target, weights)]
            except Failure as error:
                raise Failure(
                    f"{error}\nTable {table!r} keeps what was sent. It is safe to import again."
                ) from None
    deleted = len(arrays.get("deleted", ()))
    typer.echo(
        f"imported {len(arrays['values']):,} {'rows' if 'ids' in arrays else 'values'}"
        f"{f' and {deleted:,} deletions' if deleted else ''} into "
        f"{'the new ' if is_new else ''}table {table!r}; the file holds no optimizer state"
    )
    for note in notes:
        typer.echo(note)


def _new_config(client: ps.Client, weights: Weights, options: dict[str, Any]) -> dict[str, Any]:
    values, config = weights.arrays["values"], dict(weights.about.get("config", {}))
    if "optimizer" in options or not isinstance(config.get("optimizer"), dict):
        config["optimizer"] = {"type": options.get("optimizer", "sgd")}
    if "lr" in options:
        config["optimizer"] |= {"lr": options["lr"]}
    of_rows = {name: value for name, value in options.items() if name not in ("optimizer", "lr")}
    if "ids" not in weights.arrays:
        if of_rows:
            raise Failure(f"a flat array makes a dense table, which takes no {_flags(of_rows)}")
        return config | {"size": len(values)}
    if weights.keys is not None and "keys" in client.info().get("features", ()):
        config["keep_keys"] = True
    return config | of_rows | {"dim": values.shape[1]}


def _flags(options: dict[str, Any]) -> str:
    return " or ".join(f"--{name.replace('_', '-')}" for name in options)


def _hashed_for(config: Mapping[str, Any], file: Path, weights: Weights) -> Weights:
    namespace = config.get("namespace", "")
    return imports.in_namespace(file, weights, namespace, partial(ps.hash_ids, namespace=namespace))


def _create_and_fill(
    client: ps.Client, name: str, weights: Weights, config: dict[str, Any]
) -> list[str]:
    """Returns notes for the user. A failure drops every table that this created."""
    create: Any = client.geo_table if config.get("kind") == "geo" else client.sparse_table
    if "ids" not in weights.arrays:
        create = client.dense_table
    notes: list[str] = []
    if config.pop("frozen", False):
        notes.append("The exported table was frozen, and this one is not.")
    references = weights.about.get("references", {})

    def prepared(config: dict[str, Any]) -> dict[str, Any]:
        """The settings to create a table with, once the tables that it names exist."""
        left_out = ["name", "kind"]
        for kind, dependents in REFERENCES.items():
            if not (other := config.get(kind)) or exists(client, other):
                continue
            if saved := references.pop(other, None):
                made = getattr(client, kind)(other, **prepared(saved))
                created.enter_context(dropped_on_failure(made))
                notes.append(f"The {kind} table {other!r} was created too, and counts from 0.")
            else:
                fields = [kind, *dependents]
                left_out += fields
                notes.append(f"There is no table {other!r}, so left out: {', '.join(fields)}.")
        return {field: value for field, value in config.items() if field not in left_out}

    with ExitStack() as created:
        target = create(name, **prepared(config))
        created.enter_context(dropped_on_failure(target))
        return notes + _fill(target, weights)


def _fill(target: Any, weights: Weights) -> list[str]:
    """Returns notes for the user."""
    arrays = weights.arrays
    if "ids" not in arrays:
        try:
            target.assign(as_numbers(arrays["values"]))
        except ps.Error as error:  # which says how far it got
            raise Failure(str(error)) from None
        return []
    deleted, evicted_before = arrays.get("deleted", ()), target.stats()["evicted"]
    for start in range(0, len(deleted), _DELETIONS_A_REQUEST):
        try:
            target.delete(deleted[start : start + _DELETIONS_A_REQUEST])
        except (ps.Error, KeyboardInterrupt) as error:
            done = f"{start:,} of {len(deleted):,} deletions, before any row"
            raise Failure(f"stopped after {done}: {str(error) or 'interrupted'}") from None
    keeps_keys = target.config.get("keep_keys")
    upload(target, arrays, weights.keys if keeps_keys else None)
    notes = []
    if weights.keys and not keeps_keys:
        notes.append("The table has no `keep_keys`, so it holds only the keys' ids.")
    if evicted := target.stats()["evicted"] - evicted_before:
        notes.append(f"The table's `eviction` removed {evicted:,} rows meanwhile.")
    return notes


def _in_bytes(given: dict[str, str], own: dict[str, Any]) -> dict[str, Any]:
    """The storage that the flags ask for, as a table's config would give it."""
    with suppress(KeyError, ValueError):
        return own | given | {"memory": TypeAdapter(ByteSize).validate_python(given["memory"])}
    return own | given


def _check_fit(file: Path, target: Any, shape: tuple[int, ...], options: dict[str, Any]) -> None:
    """Options that the table already has are allowed, so that a command can be run again."""
    if options.keys() & {"optimizer", "lr"}:
        raise Failure(f"table {target.name!r} exists, and --optimizer and --lr are for new tables")
    own: dict[str, Any] = {"dtype": "float32", "keep_keys": False, "namespace": ""}
    own |= {"storage": {"type": "memory"}, **target.config}
    for name, value in options.items():
        if (_in_bytes(value, own[name]) if name == "storage" else value) != own[name]:
            raise Failure(
                f"table {target.name!r} exists with the {name} {own[name]!r}, and "
                f"{_flags({name: value})} is for new tables"
            )
    config = target.config
    size = getattr(target, "dim" if len(shape) == 2 else "size", None)
    if size != shape[-1]:
        raise Failure(
            f"{file} has values in the shape {shape}, which do not fit the {config['kind']} table "
            f"{target.name!r} ({config.get('dim') or getattr(target, 'size', 'no')} wide); "
            "name another table"
        )
