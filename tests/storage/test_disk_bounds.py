"""What a table on disk takes: of the disk, of memory, and of reads and writes."""

import os
import signal
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import Server, until
from .row_files import (
    ROW_BYTES,
    damage,
    file_bytes,
    files,
    filled,
    generation,
    moved_bytes,
    ones,
    rows_for,
    snapshot,
)

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

COUNT = 80_000  # 20 MB, since files of a few MB are not worth keeping small
EVERY = np.arange(COUNT)


@pytest.fixture
def server(tmp_path):
    with Server(data_dir=tmp_path) as server:
        yield server


@pytest.fixture
def client(server):
    with ps.Client(server.url) as client:
        yield client


def test_files_stay_within_twice_the_rows_and_shrink_with_them(server, client):
    table, numbers, sums = filled(client, "items", COUNT), np.random.default_rng(0), 0 * EVERY
    snapshot(table)
    for _ in range(100):  # five times all rows
        table.push(ids := numbers.choice(COUNT, 4000, replace=False), ones(ids))
        sums[ids] += 1
        assert file_bytes(server) <= 2 * COUNT * ROW_BYTES
    assert table.delete(EVERY[EVERY % 10 > 0]) == COUNT * 9 // 10
    until(lambda: file_bytes(server) <= 2 * COUNT // 10 * ROW_BYTES)
    server.restart()
    assert_array_equal(table.pull(EVERY[::10]), rows_for(EVERY[::10]) + sums[::10, None])


def test_snapshots_and_restarts_leave_the_cold_rows_alone(server, client):
    idle = moved_bytes(server)
    table = filled(client, "items", COUNT)
    before = generation(server)
    table.update(shards=3)  # which a restart must not have to do again
    until(lambda: generation(server) > before and len(files(server)) == 3)
    before = moved_bytes(server)
    table.push([1], ones([1]))
    snapshot(table)
    # A snapshot has 20 bytes for a row, of 256.
    assert (moved_bytes(server) - before < COUNT * ROW_BYTES / 8).all()
    server.restart()
    assert (moved_bytes(server) - idle < COUNT * ROW_BYTES / 8).all()
    assert_array_equal(table.pull(EVERY[2:]), rows_for(EVERY[2:]))


def report_allocations(link):
    """What is allocated from the first SIGUSR1 on, since malloc would keep what is freed."""

    def report(*_):
        tracemalloc.start()
        link.with_name("next").symlink_to("{} {}".format(*tracemalloc.get_traced_memory()))
        link.with_name("next").replace(link)

    signal.signal(signal.SIGUSR1, report)


def test_memory_returns_after_a_request_larger_than_the_cache(tmp_path):
    def allocated():
        """Now, and at the most."""
        link.unlink(missing_ok=True)
        os.kill(server.process.pid, signal.SIGUSR1)
        until(lambda: client.info() and link.is_symlink())
        return [int(size) for size in str(link.readlink()).split()]

    server, link = Server(data_dir=tmp_path / "data"), tmp_path / "allocated"
    server.prepare = partial(report_allocations, link)
    with server, ps.Client(server.url) as client:
        table = filled(client, "items", COUNT)
        allocated()
        assert_array_equal(table.pull(EVERY), rows_for(EVERY))
        assert allocated()[1] > 2 * COUNT * ROW_BYTES  # the reply, and the rows in the cache
        until(lambda: allocated()[0] < COUNT * ROW_BYTES / 4)


def test_nothing_is_left_of_tables_that_are_gone(server, client):
    def count(kind):
        return len(list(Path(f"/proc/{server.process.pid}/{kind}").iterdir()))

    keeper = filled(client, "keeper", 1000, shards=1)
    client.save_checkpoint("warm")
    snapshot(keeper)
    before = count("fd"), count("task")
    endings = [
        lambda table: table.drop(),
        lambda table: table.clear(),
        lambda table: table.update(storage={"type": "memory"}),
        lambda table: (table.update(shards=3), table.copy("copy").drop(), table.drop()),
        lambda table: (client.save_checkpoint("c"), client.load_checkpoint("c"), table.drop()),
    ]
    for number, end in enumerate(endings):
        table = filled(client, f"items{number}", 3000)
        table.scan()
        table.prefetch(np.arange(3000))
        snapshot(table)
        if number < 2:  # A refusal's traceback must not keep the table.
            assert damage(server, 1500)
            with pytest.raises(ps.Error, match="damaged"):
                table.pull([1500])
        end(table)
        snapshot(keeper)
        assert len(files(server)) == 1
    until(lambda: (count("fd"), count("task")) == before)


def test_the_files_of_a_large_dropped_table_go_unasked(server, client):
    table = filled(client, "items", 30_000)
    snapshot(table)
    table.drop()
    until(lambda: not files(server))
