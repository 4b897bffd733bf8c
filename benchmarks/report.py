"""The benchmark's page and chart."""

import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil
from matplotlib import rc_context
from matplotlib.figure import Figure

from .growth import Growth
from .speed import ASYNC, BARE, BATCH, PADDLE, PIPELINED, RAY, SEPARATE, TORCH, Times

_PEERS = (PADDLE, TORCH, RAY)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} {model} cores, {memory:.0f} GiB, CPython {platform.python_version()}"


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def steps(
    times: Times, names: Sequence[str], workloads: Sequence[str], peers: Sequence[str]
) -> str:
    """Milliseconds, and for ours how many times as fast that is as the fastest of `peers`."""

    def cell(name: str, workload: str) -> str:
        ms, best = times[name].get(workload), _fastest(times, workload, peers)
        is_ours = name not in (*_PEERS, PIPELINED, BARE)
        return (
            "" if ms is None else f"{ms:.3g}" + (f" ({best / ms:.1f})" if best and is_ours else "")
        )

    return table(["ms a step", *workloads], ([n, *(cell(n, w) for w in workloads)] for n in names))


def _fastest(times: Times, workload: str, peers: Sequence[str]) -> float:
    return min((times[peer][workload] for peer in peers if workload in times[peer]), default=0)


def figures(by_measure: dict[str, float]) -> str:
    return table(["Measure", "Figure"], ([name, f"{x:.3g}"] for name, x in by_measure.items()))


def summary(
    times: Times, sizes: Times, growth: Growth, rates: dict[int, float], start: float
) -> str:
    """The figures that the tables of times do not show."""
    ours, by_size = times[BATCH], sizes[BATCH]
    return figures(
        {
            "D: times as fast as the fastest peer on TCP": (
                _fastest(times, "D", _PEERS[:2]) / ours["D"]
            ),
            "D: times as long as the bare socket": ours["D"] / times[BARE]["D"],
            **{
                f"Resident bytes a row, at {count // 10**6}M rows": size
                for count, size in growth.bytes_a_row.items()
            },
            "S on 10M rows: times as long as on 1M": by_size["10M rows"] / by_size["S"],
            "32 clients: share of the best throughput": rates[32] / max(rates.values()),
            "Longest step while growing to 20M rows, in ms": growth.longest_ms,
            "Start to ready, in s": start,
        }
    )


def chart(times: Times, path: Path) -> None:
    names = [BATCH, SEPARATE, *_PEERS, BARE, ASYNC, PIPELINED]
    labels = [f"paramserver: {n.lower()}" if n in (BATCH, SEPARATE, ASYNC) else n for n in names]
    colors = ["#1f66d0" if label.startswith("paramserver") else "#9aa4b2" for label in labels]
    titles = {"S": "S: 4,096 ids", "L": "L: 65,536 ids", "D": "D: 4M floats", "T": "T: one id"}
    figure = Figure((11, 3), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, 4, sharey=True), titles.items(), strict=True
    ):
        values = [times[name].get(workload, 0) for name in names]
        bars = axes.barh(labels, values, color=colors)
        axes.bar_label(bars, [f"{ms:.3g}" if ms else "" for ms in values], padding=3)
        axes.axhline(len(names) - 2.5, color="#9aa4b2", linestyle=":")
        axes.set(
            title=title, xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.5, -0.5)
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Milliseconds a step. Below the line, pushes are not waited for.", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paramserver"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else {})
