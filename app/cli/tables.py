"""`paramserver tables` and `paramserver inspect`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import orjson
import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

import paramserver as ps

from .failure import Failure
from .remote import DEFAULT_URL, Token, Url

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def tables(as_json: AsJson = False, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """List the tables, the largest first."""
    with ps.Client(url, token=token) as client:
        found = sorted(client.describe(), key=_size, reverse=True)
        info = client.info()
    if as_json:
        _print_json({"tables": found})
        return
    if info.get("role") == "replica":
        typer.echo(f"a replica of {info['follows']}, up to {info['lag_seconds']:.1f} s behind")
    if found:
        _print_rows(map(_summary, found), "name", "kind", "rows", "memory", "writes", "about")
    else:
        typer.echo("there are no tables")


def inspect(
    context: typer.Context,
    table: str,
    id: Annotated[
        str | None, typer.Argument(help="Put a negative one after --.", show_default=False)
    ] = None,
    key: Annotated[str | None, typer.Option(help="A text key, in place of ID.")] = None,
    namespace: Annotated[
        str, typer.Option(help="The one that --key was hashed in.", show_default="the table's")
    ] = "",
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Show a table's config, stats and hot ids, or all that it keeps for one id."""
    if id is not None and (key is not None or not re.fullmatch(r"-?[0-9]{1,20}", id)):
        raise Failure("give either an integer ID, or for a text key --key")
    with ps.Client(url, token=token) as client:
        handle = client.table(table)
        if id is None and key is None:
            facts = {"config": handle.config, "stats": handle.stats()}
            is_trainable = isinstance(handle, ps.DenseTable | ps.SparseTable)
            facts |= {"activity": handle.activity()} if is_trainable else {}
        else:
            # An empty one that was given means no namespace.
            source = context.get_parameter_source("namespace")
            if source and source.name == "DEFAULT":
                namespace = handle.config.get("namespace", "")
            facts = _row(handle, int(ps.hash_ids(key or "", namespace)) if id is None else int(id))
    if as_json:
        _print_json(facts)
    else:
        _print_rows(_flattened(facts))


def _row(table: Any, id_: int) -> dict[str, Any]:
    if not isinstance(table, ps.SparseTable):
        raise Failure(f"{table.name!r} is a {table.config['kind']} table, which has no ids")
    found = table.inspect([id_])
    if len(found["ids"]) == 0:
        raise Failure(f"id {id_} has no row: it was never pushed, is not admitted yet, or is gone")
    row: dict[str, Any] = {"id": str(found.pop("ids")[0])}
    row |= {"key": found.pop("keys")[0]} if "keys" in found else {}
    return row | {name: each[0] for name, each in found.items()}


def _size(table: Mapping[str, Any]) -> int:
    return int(table["stats"]["bytes"] + table["stats"].get("disk_bytes", 0))


def _summary(table: Mapping[str, Any]) -> list[str]:
    config, stats = table["config"], table["stats"]
    about = [f"dim {config['dim']}"] if "dim" in config else []
    about += [config["dtype"]] if config.get("dtype", "float32") != "float32" else []
    about += ["keeps keys"] if config.get("keep_keys") else []
    about += [config["optimizer"]["type"], config["mode"]] if "mode" in config else []
    about += ["frozen"] if config.get("frozen") else []
    about += [f"{decimal(stats['disk_bytes'])} on disk"] if "disk_bytes" in stats else []
    about += [] if stats.get("hit_rate") is None else [f"hit rate {stats['hit_rate']:.1%}"]
    about += [f"step {stats['step']:,}"] if "step" in stats else []
    about += [f"round {stats['round']:,}"] if "round" in stats else []
    about += _problems(stats)
    sizes = [f"{stats['rows']:,}", decimal(stats["bytes"]), f"{stats['version']:,}"]
    return [config["name"], config["kind"], *sizes, ", ".join(about)]


def _problems(stats: Mapping[str, Any]) -> Iterator[str]:
    for rank, server in enumerate(stats.get("servers", ())):
        if server.get("missing"):
            yield f"lost on server {rank} ({server['url']})"
    if stats.get("waited_seconds"):
        yield f"waiting {stats['waited_seconds']:.0f} s for workers {stats['awaited']}"
    if timeouts := stats.get("timeouts"):
        yield f"timed out {'once' if timeouts == 1 else f'{timeouts} times'}"
    by_round: dict[int, list[Mapping[str, Any]]] = {}
    for each in stats.get("dropped", ()):
        by_round.setdefault(each["round"], []).append(each)
    for missed, dropped in sorted(by_round.items()):
        workers, ago = [each["worker"] for each in dropped], dropped[0]["seconds_ago"]
        yield f"dropped workers {workers} in round {missed:,} ({ago:.0f} s ago)"


def _flattened(facts: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif name in ("key", "namespace") and isinstance(value, str):
            yield [prefix + name, _escaped(value)]
        elif value is not None:
            yield [prefix + name, _json(value).strip('"').replace(",", ", ")]


def _escaped(text: str) -> str:
    """In quotes, with nothing that the terminal would act on, or cannot encode."""
    encoding = Console().encoding
    return repr(text).encode(encoding, "backslashreplace").decode(encoding)


def _print_rows(rows: Iterable[list[str]], *headings: str) -> None:
    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(cell, overflow="fold") for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)


def _json(value: Any, option: int = 0) -> str:
    return orjson.dumps(value, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY | option).decode()


def _print_json(value: Any) -> None:
    # JSON allows these control characters in a string, and a terminal may act on them.
    text = _json(value, orjson.OPT_INDENT_2)
    typer.echo(re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text))
