"""No state of numba's cache stops a start, or changes a result."""

import os
import shutil
import subprocess
import sys

import pytest

from ..helpers import ROOT

# The real module with one small kernel beside it, since the server's take seconds to compile.
HELPER = "from .compiled import inlined\n@inlined\ndef step(x):\n    return x + {}\n"
KERNEL = """from .compiled import i64, kernel
from .helper import step
@kernel(i64)
def run(x):
    return step(x)
"""
START = "from rows.small import run; print(run(40), sum(run.stats.cache_hits.values()))"
COMPILED, LOADED = "42 0\n", "42 1\n"


@pytest.fixture
def start(tmp_path):
    (package := tmp_path / "rows").mkdir()
    for name in ("compiled.py", "kernel_cache.py"):
        shutil.copy(ROOT / "app" / "tables" / "rows" / name, package)
    (package / "helper.py").write_text(HELPER.format(2))
    (package / "small.py").write_text(KERNEL)

    def start(first="pass", **variables):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-B", "-c", f"{first}; {START}"]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)

    return start


def flipped(content):
    at = max(content.find(b"\x7fELF"), 0) + 70  # In a data file, that is machine code.
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = [
    ("nbi", lambda content: b""),
    ("nbi", flipped),
    ("nbc", lambda content: content[: len(content) // 2]),
    ("nbc", lambda content: bytes(len(content))),
    ("nbc", flipped),
]


def test_damaged_files_are_compiled_again(start, tmp_path):
    """Each damage has a kernel of its own, beside one that stays whole."""
    names = [f"copy{number}" for number in range(len(DAMAGES))]
    for name in names:
        (tmp_path / "rows" / f"{name}.py").write_text(KERNEL)
    copies = "; ".join(START.replace("small", name) for name in names)
    assert start(copies).stdout == COMPILED * 6
    for name, (suffix, damage) in zip(names, DAMAGES, strict=True):
        (file,) = tmp_path.glob(f"cache/*/{name}.*.{suffix}")
        file.write_bytes(damage(file.read_bytes()))
    done = start(copies)
    assert (done.stdout, done.stderr) == (COMPILED * 5 + LOADED, "")
    assert start(copies).stdout == LOADED * 6


def test_an_upgrade_of_an_inlined_helper_is_noticed(start, tmp_path):
    assert start().stdout == COMPILED
    (tmp_path / "rows" / "helper.py").write_text(HELPER.format(3))
    assert start().stdout == "43 0\n"


def test_a_cache_that_cannot_be_written_costs_only_a_warning(start, tmp_path):
    full = start("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")
    # Not even root can make a directory where a file is.
    (file := tmp_path / "rows" / "__pycache__").touch()
    nowhere = start(NUMBA_CACHE_DIR=str(file), XDG_CACHE_HOME=str(file), HOME=str(file))
    for done in (full, nowhere):
        assert done.stdout == COMPILED, done.stderr
        assert done.stderr.count("NUMBA_CACHE_DIR") == 1
