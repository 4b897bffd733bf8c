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

GOAL_HEADINGS = ("Measure", "Figure", "Goal", "Met")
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


def goal(measure: str, figure: float, bound: float | None, is_least: bool = False) -> list[str]:
    """A row under `GOAL_HEADINGS`."""
    if bound is None:
        return [measure, f"{figure:.3g}", "", ""]
    is_met = figure >= bound if is_least else figure <= bound
    wanted = f"{'at least' if is_least else 'at most'} {bound:g}"
    return [measure, f"{figure:.3g}", wanted, "yes" if is_met else "**no**"]


def goals(times: Times, sizes: Times, growth: Growth, rates: dict[int, float], start: float) -> str:
    ours, rows = times[BATCH], []

    def add(measure: str, figure: float, bound: float, is_least: bool) -> None:
        rows.append(goal(measure, figure, bound, is_least))

    for name, least in [(BATCH, 5), (SEPARATE, 3)]:
        for w in "SL":
            ratio = _fastest(times, w, _PEERS) / times[name][w]
            add(f"{w}, {name.lower()}: times as fast as the fastest peer", ratio, least, True)
    add(
        "D: times as fast as the fastest peer on TCP",
        _fastest(times, "D", _PEERS[:2]) / ours["D"],
        2,
        True,
    )
    add("D: times as long as the bare socket", ours["D"] / times[BARE]["D"], 2, False)
    add("T: times as long as Paddle", ours["T"] / times[PADDLE]["T"], 1, False)
    for count, size in growth.bytes_a_row.items():
        add(f"Resident bytes a row, at {count // 10**6}M rows", size, 165, False)
    add(
        "S on 10M rows: times as long as on 1M",
        sizes[BATCH]["10M rows"] / sizes[BATCH]["S"],
        1.3,
        False,
    )
    add("32 clients: share of the best throughput", rates[32] / max(rates.values()), 0.9, True)
    add("Longest step while growing to 20M rows, in ms", growth.longest_ms, 100, False)
    add("Start to ready, in s", start, 3, False)
    return table(GOAL_HEADINGS, rows)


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
