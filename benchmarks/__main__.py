"""The whole benchmark, beside the peers. It writes its pages and chart to docs/."""

import argparse
import statistics
import time
from pathlib import Path

import paramserver as ps

from . import crowd, growth, many_tables, report, speed
from .environments import ROOT
from .speed import ASYNC, BARE, BATCH, CONTENDERS, LOGGED, ONE_TABLE, PADDLE, PIPELINED, RAY, TORCH

_HEAD = """# Benchmark

`python -m benchmarks --rounds {rounds}` wrote this page, on {machine}.
[Performance](performance.md) explains it. In brackets: how many times as fast as the fastest peer
of that table.

![A chart of the tables below](benchmark.svg)
"""
_SHAPES = ["Zipf", "dim 64", "dim 128"]
_SIZES = ["S", "10M rows", "50M rows", "new ids"]


def _start_seconds() -> float:
    start = time.perf_counter()
    with ps.local():
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=ROOT / "docs")
    options = parser.parse_args()
    speed.prepare(list(CONTENDERS))

    pipelined = [ASYNC, ASYNC + LOGGED, PIPELINED]
    confirmed = [name for name in ONE_TABLE if name not in pipelined]
    plan = dict.fromkeys(confirmed, "SLDT") | dict.fromkeys(pipelined, "SLD")
    times = speed.measure(
        {name: list(workloads) for name, workloads in plan.items()}, options.rounds
    )
    shapes = speed.measure(dict.fromkeys([BATCH, TORCH, BARE], _SHAPES), options.rounds)
    sizes = speed.measure({BATCH: _SIZES}, options.rounds)
    grown, rates = growth.measure(), crowd.measure(options.rounds)
    start = statistics.median(_start_seconds() for _ in range(5))

    sections = {
        "Summary": report.summary(times, sizes, grown, rates, start),
        "Each push confirmed": report.steps(times, confirmed, "SLDT", [PADDLE, TORCH, RAY]),
        "Pipelined": report.steps(times, pipelined, "SLD", [PIPELINED]),
        "Other shapes of S": report.steps(shapes, list(shapes), _SHAPES, [TORCH]),
        "Table sizes": report.steps(sizes, [BATCH], _SIZES, []),
        "Clients": report.table(
            ["Processes", *rates], [["Steps of S a second", *map(round, rates.values())]]
        ),
    }
    page = _HEAD.format(rounds=options.rounds, machine=report.machine())
    page += "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    (options.out / "benchmark.md").write_text(page)
    report.chart(times, options.out / "benchmark.svg")
    print(page)
    many_tables.run(options.out)


if __name__ == "__main__":
    main()
