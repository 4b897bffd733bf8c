"""Resizes a cluster among 1 to 4 servers while trainers check every sum, and kills at every stage.

Each ten resizes have a new cluster, since dense tables never spread again once one server has them.
At its end, the sync job is run again on one plain server, which must end with the same bits.

The test suite runs a few resizes. For more: python -m tests.faults.resize --resizes 50
"""

import argparse
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import httpx

from .. import forking
from ..helpers import Server
from . import failover_trainers as shared
from . import resize_trainers as trainers
from . import resize_traps as traps
from .failover_hosts import TOKEN
from .resize_trainers import Trainer

_MOST, _RESIZES_A_CLUSTER, _FIRST_SIZES, _PATIENCE = 4, 10, [3, 2, 4, 3, 1], 300
_ENV = {"PARAMSERVER_TOKEN": TOKEN}


class Run:
    """One cluster, from its first server to its last check."""

    def __init__(self, folder, size, seed, report, without_take_over=False):
        self._folder, self._seed, self._chance, self._report = (
            folder,
            seed,
            random.Random(seed),
            report,
        )
        self.checkpoints, self._trainers, self._command = folder / "checkpoints", [], None
        self._http = httpx.Client(headers=trainers.AUTHORIZED, timeout=60)
        for name in ("armed", "fired"):
            (folder / name).mkdir(parents=True)
        flags = {"checkpoint_dir": self.checkpoints, "snapshot_after": "8MB", "token": TOKEN}
        self._servers = [Server(data_dir=folder / f"data{n}", **flags) for n in range(_MOST + 1)]
        self._members, self._running = self._servers[:size], []
        self._member_urls = [server.url for server in self._members]
        self.urls = self._member_urls[:1]
        for rank, server in enumerate(self._servers):
            server.forks = True
            server.prepare = partial(traps.install, folder, server.url, without_take_over)
            if rank >= size:
                server.flags["spare"] = True
            elif size > 1:
                server.flags |= {"rank": rank, "peers": ",".join(self._member_urls)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()
        for server in self._running:
            server.kill()
        if self._command:
            self._command.kill()

    def begin(self):
        self._start(self._members)
        url, seed, workers = self.urls[0], self._seed, range(shared.WORKERS)
        self._operator = shared.Operator(self, seed)
        self._jobs = [
            [Trainer(train, url, seed, worker) for worker in workers]
            for train in (shared.in_sync_mode, trainers.with_adam)
        ]
        self._undivided = Trainer(trainers.undivided, url, seed)
        self._trainers = [
            *(worker for job in self._jobs for worker in job),
            *(Trainer(train, url, seed) for train in (shared.in_batches, shared.in_async_mode)),
            *(Trainer(trainers.of_every_kind, url, seed, direct) for direct in (True, False)),
            Trainer(trainers.without_keys, self._member_urls, seed),
            self._undivided,
        ]
        self._stop = threading.Event()
        self._trainers.append(Trainer(lambda *_: self._operator.work(self._stop)))
        for trainer in self._trainers:
            trainer.start()
        self._wait_for_training()

    def choose(self, number):
        """The next list of servers. It has only one towards the end of the ten."""
        chance, (lead, *others) = self._chance, self._members
        free = chance.sample(
            rest := [s for s in self._servers if s not in self._members], len(rest)
        )
        kept = chance.sample(others, len(others))
        if number == _RESIZES_A_CLUSTER - 3 and others:
            return "shrink", [lead]
        ways = []
        if len(self._members) < _MOST:
            more = chance.randint(1, _MOST - len(self._members))
            ways += [("grow", [lead, *others, *free[:more]])] * 2
        if others:
            ways += [("replace", [lead, free[0], *kept[1:]])] * 2
        if len(others) > 1:
            ways += [("shrink", [lead, *kept[chance.randrange(1, len(kept)) :]])] * 2
            ways += [("reorder", [lead, *others[1:], others[0]])]
        return chance.choice(ways)

    def resize(self, target, armed):
        """Gives the traps that fired."""
        self._start([server for server in target if server not in self._running])
        for trap in armed:
            (self._folder / "armed" / str(trap)).touch()
        operated = threading.Event()
        self._operator.ask(
            self._chance.choice(["save", "save", "load"]), threading.Event(), operated
        )
        urls = [server.url for server in target]
        self._run_command(urls)
        for path in (self._folder / "armed").iterdir():
            path.unlink()
        fired = [trap for trap in armed if (self._folder / "fired" / str(trap)).exists()]
        for trap in fired:
            (self._folder / "fired" / str(trap)).unlink()
        self._members, self._member_urls[:] = target, urls
        self._wait("all are up", self._are_up)
        for server in [server for server in self._running if server not in target]:
            self._retire(server)
        if self._chance.random() < 0.3:  # Its flags are still those of its first start.
            self._kill(restarted := self._chance.choice(target))
            self._start([restarted])
            self._report["restarts with old flags"] += 1
        self._wait("the operator is done", operated.is_set)
        self._wait_for_training()
        for rank, server in enumerate(target):
            info = self._http.get(f"{server.url}/v1/info").json()
            assert (info["rank"], info["peers"]) == (rank, urls), info
        return fired

    def end(self):
        for trainer in self._trainers:
            job = next((job for job in self._jobs if trainer in job), None)
            if job is None:
                trainer.limit.value = 0
            elif trainer is job[0]:  # Workers are never more than a round apart, and end together.
                last = max(worker.steps.value for worker in job) + 3
                for worker in job:
                    worker.limit.value = last
        self._stop.set()
        self._wait_for_end()
        self._operator.check_all()
        self._report["steps of trainers"] += sum(each.steps.value for each in self._trainers)
        self._report["checkpoints"] += len(self._operator.saved)
        self._report["loads"] += self._operator.loads
        self._report["sync rounds with Adam"] += self._jobs[1][0].steps.value
        plain = Server(token=TOKEN, log_level="warning")
        plain.forks = True
        with plain:
            self._trainers = [
                Trainer(each.train, plain.url, *each.arguments[1:], limit=each.steps.value)
                for each in (*self._jobs[1], self._undivided)
            ]
            for trainer in self._trainers:
                trainer.start()
            self._wait_for_end()
            found, expected = trainers.learnt(self.urls[0]), trainers.learnt(plain.url)
        differing = {
            name: (found[name], own) for name, own in expected.items() if found[name] != own
        }
        assert expected
        assert not differing, f"other bits than on a plain server: {differing}"
        for log in self._folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), f"{log} has a traceback"

    def _run_command(self, urls):
        """Again and again until it succeeds. It may fail only if a process was killed."""
        prepare = partial(traps.announce, self._folder, traps.COMMAND)
        while True:
            kills = len(list((self._folder / "fired").iterdir()))
            self._wait("all are up", self._are_up)
            asked = self._chance.choice([url for url in self._member_urls if url in urls])
            arguments = ["resize", ",".join(urls), "--url", asked]
            self._command = forking.Forked(arguments, os.environ | _ENV, prepare=prepare)
            self._wait("the command ends", lambda: self._command.poll() is not None)
            (self._folder / f"{traps.COMMAND}.pid").unlink(missing_ok=True)
            with self._command as command:
                self._command = None
            if command.returncode == 0:
                return
            assert len(list((self._folder / "fired").iterdir())) > kills, "the command failed"
            self._report["commands run again"] += 1

    def _retire(self, server):
        """It may come back with its data and its old flags, or as a new spare."""
        self._kill(server)
        if self._chance.random() < 0.5:
            shutil.rmtree(server.flags["data_dir"])
            server.flags = {k: v for k, v in server.flags.items() if k not in ("rank", "peers")}
            server.flags["spare"] = True

    def _kill(self, server):
        (self._folder / f"{traps.name_of(server.url)}.pid").unlink(missing_ok=True)
        self._running.remove(server)
        server.kill()

    def _start(self, servers):
        for server in servers:
            server.launch()
            self._running.append(server)
        self._wait("all are up", self._are_up)

    def _are_up(self):
        return all(self._is_ready(server) for server in self._running)

    def _is_ready(self, server):
        try:
            return self._http.get(f"{server.url}/readyz").is_success
        except httpx.TransportError:
            return False

    def _wait_for_training(self):
        for trainer, steps in [(each, each.steps.value) for each in self._trainers[:-1]]:
            self._wait(f"{trainer.name} goes on", lambda t=trainer, s=steps: t.steps.value > s)

    def _wait_for_end(self):
        self._wait("the trainers end", lambda: not any(t.is_alive() for t in self._trainers))
        self._tend()

    def _wait(self, what, condition):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            self._tend()
            assert time.monotonic() < deadline, f"never true: {what}"
            time.sleep(0.1)

    def _tend(self):
        """Raise what a trainer has found, and start again each server that a trap has killed."""
        for trainer in self._trainers:
            if trainer.error is not None:
                raise AssertionError(f"{trainer.name} failed") from trainer.error
        for server in self._running:
            if (code := server.process.poll()) is not None:
                assert code == -signal.SIGKILL, f"{server.url} ended by itself"
                with server.process:
                    server.launch()


def _drawn(waiting, count, chance):
    """So many of each kind of step. Those that have not fired yet come first."""
    shuffled = sorted(chance.sample(traps.ALL, len(traps.ALL)), key=lambda t: t not in waiting)
    drawn = []
    for kind in dict.fromkeys(trap.kind for trap in traps.ALL):
        own = [trap for trap in shuffled if trap.kind == kind]
        most = count * (3 if kind == "dense" else 1)  # Few resizes have such a step.
        drawn += [trap for trap in own[:most] if trap in waiting or chance.random() < 0.1]
    return drawn


def run(folder, resizes, seed, traps_a_kind=2, without_take_over=False):
    report, waiting, chance = Counter(), set(traps.ALL), random.Random(seed)
    for life in range(math.ceil(resizes / _RESIZES_A_CLUSTER)):
        size = _FIRST_SIZES[life % len(_FIRST_SIZES)]
        with Run(
            folder / str(life), size, 1000 * seed + life, report, without_take_over
        ) as cluster:
            cluster.begin()
            for number in range(min(_RESIZES_A_CLUSTER, resizes - report["resizes"])):
                way, target = cluster.choose(number)
                fired = cluster.resize(target, _drawn(waiting, traps_a_kind, chance))
                waiting -= set(fired)
                report.update({"resizes": 1, way: 1, "kills": len(fired)})
                said = f"{report['resizes']}: {way}, to {len(target)}"
                print(time.strftime("%H:%M:%S"), said, *fired, file=sys.stderr, flush=True)
            cluster.end()
    report[f"of the {len(traps.ALL)} traps, fired"] = len(traps.ALL) - len(waiting)
    return dict(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resizes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--traps", type=int, default=2, help="In a resize, for each kind of step.")
    parser.add_argument(
        "--without-take-over", action="store_true", help="Leave retry records behind: it must fail."
    )
    options = parser.parse_args()
    forking.preload(traps.__name__, trainers.__name__)
    shared.PAUSE = 0.25  # There are ten trainers, and servers need the cores to start again.
    folder, began = Path(tempfile.mkdtemp(prefix="resize-")), time.monotonic()
    try:
        report = run(
            folder, options.resizes, options.seed, options.traps, options.without_take_over
        )
    except Exception:
        traceback.print_exc()
        sys.exit(f"failed; the logs are in {folder}")
    shutil.rmtree(folder)
    print(f"every sum is exact, after {time.monotonic() - began:.0f} s:", report)


if __name__ == "__main__":
    main()
