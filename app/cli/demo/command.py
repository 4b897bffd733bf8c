"""The demo from start to end."""

import math
import multiprocessing
from contextlib import AbstractContextManager
from enum import StrEnum
from multiprocessing.connection import wait
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.progress import Progress

import paramserver as ps

from ..failure import Failure
from ..remote import Token, exists
from .model import BATCH_SIZE, TABLE_CONFIG, Examples, Recommender
from .ratings import generate
from .reader import read_ratings
from .trainer import TRAINERS, train


class Mode(StrEnum):
    ASYNC = "async"
    HALF_ASYNC = "half-async"
    SYNC = "sync"
    GEO = "geo"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"


_FILE_HELP = (
    "User, item, rating and optionally time, separated by spaces, tab, comma, ';' or '::', "
    "with or without a header, gzipped or not. Without it, data is generated."
)
_URL_HELP = "Train on this running server, instead of starting one. The tables stay there."


def demo(
    file: Annotated[Path | None, typer.Argument(help=_FILE_HELP, show_default=False)] = None,
    mode: Annotated[Mode, typer.Option(help="How the trainers keep in step.")] = Mode.ASYNC,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training data.")] = 12,
    servers: Annotated[int, typer.Option(min=1, max=64, help="Spread the model over so many.")] = 1,
    precision: Annotated[Precision, typer.Option(help="Of what travels.")] = Precision.FLOAT32,
    dtype: Annotated[Dtype, typer.Option(help="How the server stores weights.")] = Dtype.FLOAT32,
    # Not from PARAMSERVER_URL, which may name a server that a real job is using.
    url: Annotated[str | None, typer.Option(help=_URL_HELP, show_default=False)] = None,
    token: Token = None,
) -> None:
    """Start a server and two trainer processes, and train a recommender."""
    if url is not None and servers != 1:
        raise Failure("--servers says how many to start, so it does not go with --url")
    ratings = generate() if file is None else read_ratings(file)
    training, test = ratings.split()
    typer.echo(
        f"{'No file given, so generated' if file is None else 'Read'} {len(ratings):,} ratings "
        f"by {len(np.unique(ratings.users)):,} users of {len(np.unique(ratings.items)):,} items; "
        f"testing on {'a random' if ratings.times is None else 'the latest'} fifth."
    )
    recommender = Recommender(training)
    token = "" if url is None else token or ""
    with _started(servers) if url is None else ps.Client(url, token=token) as client:
        for name in ("users", "items"):
            if exists(client, name):
                raise Failure(f"{url} already has a table {name!r}, which the demo would train")
        typer.echo(f"{TRAINERS} trainers are training in {mode} mode through {client.url}")
        reach = {"url": client.url, "token": token, "precision": precision.value}
        config = TABLE_CONFIG | {"dtype": dtype.value}
        _run_trainers(reach, config, mode, recommender.examples, epochs)
        predictions = recommender.predict(client, test)
        if dtype is not Dtype.FLOAT32:
            typer.echo(f"The weights were stored as {client.table('users').config['dtype']}.")
    error, baseline = _rmse(predictions, test.values), _rmse(recommender.mean, test.values)
    typer.echo(f"test RMSE {error:.3f} (baseline {baseline:.3f})")


def _started(servers: int) -> AbstractContextManager[ps.Client]:
    starting = "a server" if servers == 1 else f"{servers} servers"
    typer.echo(f"Starting {starting}. The first start compiles a few kernels, and takes longer.")
    return ps.local(servers=servers)


def _run_trainers(
    reach: dict[str, Any], config: dict[str, Any], mode: Mode, examples: Examples, epochs: int
) -> None:
    steps = epochs * math.ceil(len(examples.targets) / TRAINERS / BATCH_SIZE)
    spawn = multiprocessing.get_context("spawn")
    done = spawn.RawArray("q", TRAINERS)
    shares = [examples.take(slice(worker, None, TRAINERS)) for worker in range(TRAINERS)]
    trainers = [
        spawn.Process(target=train, args=(reach, config, worker, mode, share, steps, done))
        for worker, share in enumerate(shares)
    ]
    try:
        for trainer in trainers:
            trainer.start()
        with Progress() as progress:
            bars = [progress.add_task(f"trainer {n}", total=steps) for n in range(TRAINERS)]
            running = True
            while running:
                running = _any_running(trainers)
                for bar, count in zip(bars, done, strict=True):
                    progress.update(bar, completed=count)
    finally:
        for trainer in filter(lambda trainer: trainer.is_alive(), trainers):
            trainer.terminate()
            trainer.join()


def _any_running(trainers: list[Any]) -> bool:
    """Waits a moment, and raises if a trainer has failed."""
    wait([trainer.sentinel for trainer in trainers if trainer.is_alive()], timeout=0.1)
    statuses = [trainer.exitcode for trainer in trainers]
    for worker, status in enumerate(statuses):
        if status:
            raise Failure(f"trainer {worker} failed with exit status {status}")
    return None in statuses


def _rmse(predictions: Any, values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - values))))
