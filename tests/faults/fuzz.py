"""Coverage-guided fuzzing of the two binary decoders, and of the engine behind them.

uv run --group fuzz python -m tests.faults.fuzz wire -max_total_time=120    # or: log
"""

import asyncio
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

# numba cannot compile instrumented code.
COMPILED = [
    f"paramserver.app.tables.rows.{path.stem}"
    for path in Path(__file__).parents[2].glob("app/tables/rows/*.py")
]

with atheris.instrument_imports(include=["paramserver"], exclude=COMPILED):
    from paramserver.app.api import encoding
    from paramserver.app.api.limiter import RequestLimiter
    from paramserver.app.engine import Call, Engine
    from paramserver.app.engine.calls import from_record, parse_batch
    from paramserver.app.engine.catalog import Create
    from paramserver.app.settings import Settings
    from paramserver.app.storage import Damaged
    from paramserver.app.storage.log import Log
    from paramserver.app.tables.base import KINDS
    from paramserver.app.tables.operation import OPERATIONS
    from paramserver.app.tables.refusals import Refusal
    from paramserver.protocol import wire

SETTINGS = Settings(max_memory="64MiB", max_reply_size="1MiB")


def example_ops():
    for op, operation in OPERATIONS.items():
        entry = {"table": operation.example_table, "op": op}
        for name, value in operation.example.items():
            dtype = {"ids": np.uint64, "grads": np.float32, "values": np.float32}.get(name)
            entry[name] = np.array(value, dtype) if dtype and op != "send" else value
        yield entry
    bags = {"offsets": np.int64([0, 1, 2]), "weights": np.float32([1, 2]), "ids": np.uint64([1, 2])}
    yield {"table": "items", "op": "pull_sparse", **bags}
    yield {"table": "items", "op": "push_sparse", "grads": np.ones((2, 2), np.float32), **bags}


def wire(folder):
    """Any body is answered or refused."""
    loop, engine, limiter = asyncio.new_event_loop(), Engine(SETTINGS), RequestLimiter(SETTINGS)
    engine.ready = True
    for kind, config in KINDS.classes.items():
        for name, fields in config.examples.items():
            create = Create.parse({"config": {"name": name, "kind": kind, **fields}})
            loop.run_until_complete(engine.execute([Call(name, create)]))

    def attempt(body):
        with suppress(Refusal):
            calls = parse_batch(limiter.decode(body, wire.SAFETENSORS), SETTINGS)
            results, _ = loop.run_until_complete(engine.execute(calls, None, 100_000))
            for media_type in (wire.JSON, wire.SAFETENSORS):
                encoding.encode({"results": results}, media_type)

    return attempt, [b"".join(wire.encode({"ops": [entry]})) for entry in example_ops()]


def log(folder):
    """Any file gives some first records of the real log, or is called damaged."""
    path, entries = folder / "log", list(example_ops())[:6]
    path.touch()
    written = Log(path, salt=1)
    for number, entry in enumerate(entries):
        written.append({"ops": [entry], "key": ["client", number]})
    written.close()
    seeds = [path.read_bytes()]

    def attempt(content):
        path.write_bytes(content)
        opened = Log(path, salt=1)
        with suppress(Damaged):
            for number, record in enumerate(opened.read()):
                np.testing.assert_equal(
                    record, {"ops": [entries[number]], "key": ["client", number]}
                )
                from_record(record["ops"])
            assert seeds[0].startswith(path.read_bytes())
        opened.close()

    return attempt, seeds


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        (corpus := Path(name, "corpus")).mkdir()
        attempt, seeds = {"wire": wire, "log": log}[sys.argv[1]](Path(name))
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], str(corpus), "-seed=1", "-timeout=10", *sys.argv[2:]], attempt)
        atheris.Fuzz()
