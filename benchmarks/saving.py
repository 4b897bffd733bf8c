"""What a save costs training: the longest write, throughput and memory, beside Valkey."""

import argparse
import json
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

from . import report
from .environments import ROOT, python_for

_STORES = {
    "paramserver": ("our_saves", "checkpoint"),
    "paramserver, `--data-dir`": ("our_saves", "logged"),
    "paramserver, a store of 50 MB/s": ("our_saves", "slow"),
    "Valkey, `BGSAVE`": ("valkey_saves", "bgsave"),
}
_HEADINGS = ["", "Longest write, ms", "Without a save", "Throughput", "Memory growth", "Save, s"]


def measure(module: str, variant: str, rows: int, rounds: int) -> list[list[str]]:
    with TemporaryDirectory() as folder:
        command = [str(python_for(module)), "-m", f"benchmarks.contenders.{module}"]
        arguments = [variant, str(rows), str(rounds), folder]
        output = subprocess.check_output([*command, *arguments], cwd=ROOT, text=True)
    return [_cells(json.loads(line)) for line in output.splitlines()]


def _cells(figures: dict[str, float]) -> list[str]:
    forms = {"longest": ".0f", "usual": ".0f", "share": ".0%", "growth": ".1%", "seconds": ".1f"}
    return [format(figures[name], form) for name, form in forms.items()]


def main() -> None:
    variants = [variant for _, variant in _STORES.values()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=14_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=variants, default=variants)
    options = parser.parse_args()
    if "bgsave" in options.only and not shutil.which("valkey-server"):
        sys.exit("valkey-server is not on the PATH; conda-forge and Debian have it")
    lines = []
    for name, (module, variant) in _STORES.items():
        if variant in options.only:
            rounds = measure(module, variant, options.rows, options.rounds)
            lines.append([name, *(", ".join(cells) for cells in zip(*rounds, strict=True))])
    print(f"On {report.machine()}:\n\n{report.table(_HEADINGS, lines)}")


if __name__ == "__main__":
    main()
