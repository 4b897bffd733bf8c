"""Strikes two ranks with standbys, at seeded moments, while trainers and probes check every answer.

The two ranks have their faults at the same time. After each, the pair must come back in step, with
equal digests, and every trainer must go on. It needs etcd, ip and nft.

The test suite runs a few faults. For more: python -m tests.faults.failover --faults 300
"""

import argparse
import multiprocessing
import random
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

from numpy.testing import assert_array_equal

from .. import forking
from ..helpers import SUM, ZEROS
from . import failover_trainers as trainers
from .failover_faults import FAULTS, Scene
from .failover_hosts import FORKING, Hosts, ask, isolate
from .failover_probes import TABLE, Probes
from .failover_without import PATCHES

RANKS, _PATIENCE = 2, 60
_BY_NAME = {function.__name__: function for function in FAULTS}


class Run:
    def __init__(self, hosts, seed, journal):
        self.hosts, self._seed, self._journal = hosts, seed, journal
        self.report, self._failures, self._counting = Counter(), [], threading.Lock()
        # Outages of etcd and loads reach both ranks, and a standby needs etcd after a load.
        self.alone = threading.Lock()
        self.probes = [Probes(hosts, pair) for pair in hosts.pairs]
        with trainers.connect(hosts.urls) as client:
            client.sparse_table(TABLE, dim=1, optimizer=SUM, initializer=ZEROS)
        self.operator = trainers.Operator(hosts, seed)
        context, urls = multiprocessing.get_context("forkserver"), hosts.urls
        self._workers = [
            trainers.Trainer(context, trainers.in_sync_mode, urls[-1 - worker], seed, worker)
            for worker in range(trainers.WORKERS)
        ]
        self._trainers = [
            trainers.Trainer(context, trainers.in_batches, urls, seed),
            trainers.Trainer(context, trainers.in_async_mode, urls[::-1], seed),
            *self._workers,
        ]

    def through(self, faults):
        stop, probes = threading.Event(), []
        for trainer in self._trainers:
            trainer.process.start()
        for copy in self.hosts.copies:
            own = self.probes[copy.rank]
            probes += [self._thread(own.write, copy, stop), self._thread(own.read, copy, stop)]
        operator, numbered = self._thread(self.operator.work, stop), iter(enumerate(faults))
        self._join([self._thread(self._strike, rank, numbered) for rank in range(RANKS)], None)
        stop.set()
        self._join([operator, *probes], _PATIENCE)
        self._finish()

    def count(self, what, amount=1):
        with self._counting:
            self.report[what] += amount

    def wait(self, what, condition, seconds=_PATIENCE):
        """Gives the condition's value. It ends early if anything else has gone wrong."""
        began = time.monotonic()
        while not (value := condition()):
            self._check()
            assert not seconds or time.monotonic() < began + seconds, f"never true: {what}"
            time.sleep(0.02)
        return value

    def settle(self, rank):
        """Wait until the pair is in step, compare the copies, and give the primary."""
        pair = self.hosts.pairs[rank]

        def compared():
            if (primary := pair.primary()) is None:
                return None
            status, reply = ask(primary.host, "/v1/digests", seconds=30)
            if status != 200:
                return None
            first, second = reply["copies"]
            assert TABLE in first
            assert first == second, f"the copies of rank {rank} differ: {reply}"
            return primary

        return self.wait(f"rank {rank} is in step", compared)

    def _strike(self, rank, numbered):
        self.wait_for_training()
        for number, fault in numbered:
            primary = self.wait(f"rank {rank} is in step", self.hosts.pairs[rank].primary)
            began = time.monotonic()
            self._note(f"{number} begins: {fault.__name__}, with {primary.name} as primary")
            fault(Scene(self, primary, random.Random(f"{self._seed} {number}")))
            undone = time.monotonic()
            self.count("the primary changed", self.settle(rank) is not primary)
            settled = time.monotonic()
            self.wait_for_training()
            self.count("faults")
            self._note(
                f"{number} ends: {fault.__name__} took {undone - began:.1f} s, then "
                f"{settled - undone:.1f} to be in step, {time.monotonic() - settled:.1f} to train"
            )

    def wait_for_training(self):
        for trainer, steps in [(each, each.steps.value) for each in self._trainers]:
            self.wait(f"{trainer.name} goes on", lambda t=trainer, s=steps: t.steps.value > s)

    def _finish(self):
        # The workers are never more than a round apart, and must end after the same one.
        last = max(worker.steps.value for worker in self._workers) + 10
        for trainer in self._trainers:
            trainer.limit.value = last if trainer in self._workers else 0
        self.wait("the trainers end", lambda: all(each == 0 for each in self._statuses()))
        self.operator.check_all()
        with trainers.connect(self.hosts.urls) as client:
            for probes in self.probes:
                counts = client.table(TABLE).pull(probes.ids)[:, 0]
                assert_array_equal(counts, probes.acknowledged, "stale or lost: the probes' rows")
                self.count("writes by probes", sum(probes.acknowledged))
                self.count("reads by probes", sum(probes.reads))
        for rank in range(RANKS):
            self.settle(rank)
        for copy in self.hosts.copies:
            assert "Traceback" not in copy.log.read_text(), f"{copy.log} has a traceback"
        self.count("async steps", sum(trainer.steps.value for trainer in self._trainers[:2]))
        self.count("sync rounds", last)
        self.count("checkpoints", len(self.operator.saved))
        self.count("loads", self.operator.loads)

    def _statuses(self):
        with FORKING:
            return [trainer.process.exitcode for trainer in self._trainers]

    def _check(self):
        if self._failures:
            error, trace = self._failures[0]
            raise error.with_traceback(trace)
        self.hosts.check_alive()
        for trainer, status in zip(self._trainers, self._statuses(), strict=True):
            assert not status, f"{trainer.name} failed"

    def _thread(self, function, *arguments):
        def guarded():
            try:
                function(*arguments)
            except BaseException as error:
                self._failures.append((error, error.__traceback__))

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _join(self, threads, seconds):
        self.wait("the threads end", lambda: not any(t.is_alive() for t in threads), seconds)
        self._check()

    def _note(self, text):
        print(time.strftime("%H:%M:%S"), text, file=self._journal, flush=True)


def choose(count, seed, names):
    """Every kind comes up once before any is drawn by its weight."""
    chance = random.Random(seed)
    if names:
        return [_BY_NAME[names[n % len(names)]] for n in range(count)]
    drawn = chance.choices(list(FAULTS), list(FAULTS.values()), k=count)
    return (chance.sample(list(FAULTS), len(FAULTS)) + drawn)[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=_BY_NAME, help="These faults, in turn.")
    parser.add_argument("--without", choices=PATCHES, help="Break the servers: the run must fail.")
    parser.add_argument("--keep", action="store_true", help="Keep the logs of a good run too.")
    options = parser.parse_args()
    isolate()
    forking.preload("tests.faults.failover_faults", trainers.__name__)
    folder, began = Path(tempfile.mkdtemp(prefix="failover-")), time.monotonic()
    hosts = Hosts(folder, RANKS, PATCHES.get(options.without), snapshot_after="5MB")
    try:
        with hosts, (folder / "faults.log").open("w") as journal:
            try:
                run = Run(hosts, options.seed, journal)
                run.through(choose(options.faults, options.seed, options.only))
            except Exception:
                for copy in hosts.copies:
                    print(copy.name, copy.info().get("pair"), file=journal)
                print("etcd", hosts.etcd.records(), file=journal)
                raise
    except Exception:
        traceback.print_exc()
        sys.exit(f"failed; the logs are in {folder}")
    print(f"every sum is exact, after {time.monotonic() - began:.0f} s:", dict(run.report))
    if options.keep:
        print(f"the logs are in {folder}")
    else:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
