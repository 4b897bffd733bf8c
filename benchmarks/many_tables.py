"""A step of many tables, beside FBGEMM. With all of its rows, it writes docs/many-tables.md."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import report, speed
from .environments import ROOT
from .speed import (
    BATCH,
    COLLECTION,
    CPU_ON_1,
    CPU_ON_4,
    EARLIER,
    FBGEMM,
    MANY,
    ONE,
    PLAIN,
    RELEASE,
    SYNC,
    Times,
)
from .workloads import WORKLOADS

_ROUNDS = 8
_PAGE = """# Many tables

`python -m benchmarks.many_tables --rounds {rounds}` wrote this page, on {machine}.
[Performance](performance.md#many-tables) explains it. Each figure is one median step over another,
so lower is better.

## Ratios

{ratios}

## Times

{times}
"""

Run = tuple[str, str]  # a contender, and a workload


class Ratio(NamedTuple):
    measure: str
    ours: Run
    other: Run


def _ratio(measure: str, workload: str, ours: str, other: str) -> Ratio:
    return Ratio(measure, (ours, workload), (other, workload))


_BAGS = "M with bags"
ROWS = {
    "torch": [
        _ratio("M through `EmbeddingCollection`, over FBGEMM", "M", COLLECTION, FBGEMM),
        _ratio(f"M through `EmbeddingCollection`, over `{PLAIN}`", "M", COLLECTION, PLAIN),
    ],
    "empty": [
        Ratio("M from empty tables, over FBGEMM", (COLLECTION, "M from empty"), (FBGEMM, "M"))
    ],
    "bags": [_ratio("M with 13 bags of 20 ids, over FBGEMM", _BAGS, COLLECTION, FBGEMM)],
    "sync": [_ratio("M in sync mode with one worker, over half-async", "M", SYNC, COLLECTION)],
    "batch": [_ratio(f"M through `{MANY}`, over the same ids in one table", "M", MANY, ONE)],
    "200": [_ratio("200 tables, over the same ids in one table", "200 tables", MANY, ONE)],
    "cluster": [_ratio("The client's CPU for M on 4 servers, over 1", "M", CPU_ON_4, CPU_ON_1)],
    **{name: [_ratio(f"{name}, over commit {{commit}}", name, BATCH, EARLIER)] for name in "SLDT"},
}


def _plan(rows: Sequence[str]) -> dict[str, list[str]]:
    plan = defaultdict(list)
    for ratio in (ratio for row in rows for ratio in ROWS[row]):
        for contender, workload in (ratio.ours, ratio.other):
            plan[contender].append(workload)
    return plan


def _ratios(times: Times, rows: Sequence[str], commit: str) -> str:
    def figure(ratio: Ratio) -> float:
        ours, other = (times[name][workload] for name, workload in (ratio.ours, ratio.other))
        return ours / other

    chosen = (ratio for row in rows for ratio in ROWS[row])
    return report.figures({each.measure.format(commit=commit): figure(each) for each in chosen})


def _times(times: Times) -> str:
    tables = []
    for names in [name for name in times if name not in (BATCH, EARLIER)], [BATCH, EARLIER]:
        workloads = [w for w in WORKLOADS if any(w in times.get(name, ()) for name in names)]
        tables += [report.steps(times, names, workloads, [])] if workloads else []
    return "\n\n".join(tables)


def run(
    out: Path, rows: Sequence[str] = tuple(ROWS), rounds: int = _ROUNDS, commit: str = RELEASE
) -> None:
    times = speed.measure(_plan(rows), rounds, commit)
    ratios, machine = _ratios(times, rows, commit), report.machine()
    page = _PAGE.format(rounds=rounds, machine=machine, ratios=ratios, times=_times(times))
    is_whole = set(rows) == set(ROWS) and commit == RELEASE
    if is_whole:
        (out / "many-tables.md").write_text(page)
    print(page if is_whole else page[page.index("## Ratios") :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    parser.add_argument("--commit", default=RELEASE, help="What S, L, D and T are compared with.")
    parser.add_argument("--out", type=Path, default=ROOT / "docs")
    options = parser.parse_args()
    speed.prepare(list(_plan(options.rows)))
    run(options.out, options.rows, options.rounds, options.commit)


if __name__ == "__main__":
    main()
