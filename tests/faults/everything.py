"""All features in one job, through kills and resizes, with the same bits as on one plain server.

Two torch workers train in sync mode, with one request for all tables. These have text keys, narrow
rows and rows on disk. Every rank has a standby, a timer saves checkpoints, and a replica follows.
The cluster goes from 2 ranks to 3 and back, and loses primaries and standbys meanwhile.

The test suite runs a short form. For more: python -m tests.faults.everything --kills 24
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx

import paramserver as ps

from .. import forking
from ..helpers import Cluster, Server, contents, run, until
from ..replica.watching import assert_follows
from ..standby.pairs import Pairs, info
from . import resize_traps as traps
from .resize_trainers import Trainer

_PATIENCE, _ROUNDS_A_KILL, _PAUSE = 300, 5, 0.1


class Job:
    """Its workers take steps up to `allowed`, and wait there."""

    def __init__(self, url, seed, on_disk):
        # Each server imports this file as it starts, and must not import torch.
        from .everything_model import WORKERS, train

        self.allowed, self._is_over = 0, False
        self.workers = [
            Trainer(train, url, seed, worker, on_disk, self._may_take) for worker in range(WORKERS)
        ]
        for worker in self.workers:
            worker.start()

    def _may_take(self, step):
        while step >= self.allowed and not self._is_over:
            time.sleep(0.02)
        time.sleep(_PAUSE * (self.allowed == sys.maxsize))  # which leaves the cores to others
        return step < self.allowed

    def rounds(self):
        return min(worker.steps.value for worker in self.workers)

    def wait(self, what, condition):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            for worker in self.workers:
                if worker.error is not None:
                    raise AssertionError("a worker failed") from worker.error
            assert time.monotonic() < deadline, f"never true: {what}"
            time.sleep(0.05)

    def go_on(self):
        self.allowed = sys.maxsize

    def stop_at(self, rounds=None):
        """By default as soon as all can. They are never more than a round apart."""
        self.allowed = self.rounds() + 3 if rounds is None else rounds
        self.wait("the workers stop", lambda: self.rounds() == self.allowed)
        return self.allowed

    def end(self):
        self._is_over = True
        self.wait("the workers end", lambda: not any(each.is_alive() for each in self.workers))


class Run:
    def __init__(self, folder, stack, seed, ranks):
        self._folder, self._stack, self._chance = folder, stack, random.Random(seed)
        self.report, self._ranks = Counter(), ranks
        flags = {"checkpoint_every": "2s", "snapshot_after": "5MB"}
        self._pairs = pairs = Pairs(folder, ranks + 1, **flags)
        self._entries, self.checkpoints = pairs.peers.split(","), folder / "checkpoints"
        for server in pairs.servers:
            server.forks, server.prepare = (
                True,
                partial(traps.in_small_steps, folder, server.url, 300),
            )
            if server in pairs.copies[-1]:
                server.flags["spare"] = True
            else:
                server.flags["peers"] = ",".join(self._entries[:-1])
            server.launch()
            stack.callback(server.kill)
        self.url = ",".join(pairs.urls[:2])
        self.client = stack.enter_context(ps.Client(self.url, timeout=300, connect_timeout=120))
        self.job = Job(self.url, seed, on_disk=True)
        self._wait_until_in_step()
        replica = _started(stack, Server(follow=self.url, log_level="error"))
        self._replica = stack.enter_context(ps.Client(replica.url))

    def strike(self, kills):
        """Primaries and standbys of each rank in turn."""
        for _ in range(kills):
            self._train()
            self._kill(self.report["kills"] % self._ranks, self._chance.random() < 0.75)
            self._wait_until_in_step()

    def resize(self, ranks, kills):
        """Each kill is of a primary, once more slots have moved."""
        self._train()
        everyone, target = range(len(self._entries)), self._entries[:ranks]
        left = [1.0]

        def has_moved():
            status = self._resizing(target)
            if status is None or 0 < left[-1] <= status["left"] or status["peers"] != self._entries:
                return status is not None and status["target"] is None
            left.append(status["left"])
            return True

        for rank in (self._chance.sample(everyone, len(everyone)) * kills)[:kills]:
            self.job.wait("slots move", has_moved)
            self.report["kills in a resize"] += self._resizing(target)["target"] is not None
            self._kill(rank, is_primary=True)
            self._wait_until_in_step()
        done = run("resize", ",".join(target), "--url", self.url)
        assert done.returncode == 0, done.stderr
        self._ranks = ranks
        self.report["resizes"] += 1

    def check(self, name):
        """Save it under that name. Gives the rounds so far, and what they have made."""
        self._train()
        rounds = self.job.stop_at()
        self.client.save_checkpoint(name)
        self._wait_until_in_step()
        for first, _ in self._pairs.copies[: self._ranks]:
            reply = httpx.get(f"{first.url}/v1/digests", timeout=120).raise_for_status().json()
            assert "items" in reply["copies"][0]
            assert reply["equal"], f"the copies differ: {reply}"
        assert_follows(self._replica, self.client)
        return rounds, _learnt(self.client)

    def _resizing(self, target):
        """Ask for it again, as the command does. Gives the status, if the lead has one."""
        for copy in self._pairs.copies[0]:
            try:
                reply = httpx.post(f"{copy.url}/v1/resize", json={"peers": target}, timeout=60)
            except httpx.TransportError:
                continue
            assert reply.status_code in (200, 503), reply.text
            if reply.is_success:
                return reply.json()
        return None

    def _train(self):
        self.job.go_on()
        rounds = self.job.rounds() + _ROUNDS_A_KILL
        self.job.wait("training goes on", lambda: self.job.rounds() >= rounds)

    def _kill(self, rank, is_primary):
        victim = self._pairs.roles(rank)[not is_primary]
        victim.kill()
        assert victim.process.returncode == -signal.SIGKILL, f"{victim.url} ended by itself"
        if self._chance.random() < 0.3:
            shutil.rmtree(victim.flags["data_dir"])
            self.report["lost disks"] += 1
        victim.launch()
        self.report["kills"] += 1

    def _wait_until_in_step(self):
        def is_in_step(server):
            assert server.process.poll() is None, f"{server.url} ended by itself"
            return (found := info(server)) and found["pair"]["in_sync"]

        self.job.wait("all pairs are in step", lambda: all(map(is_in_step, self._pairs.servers)))


def _learnt(client):
    """Every bit of the weights, the optimizers' state and the keys."""
    kept = ("ids", "keys", "values", "state_")
    return {
        name: {field: bits for field, bits in own.items() if field.startswith(kept)}
        for name, own in contents(client).items()
        if "values" in own
    }


def _started(stack, servers):
    for server in getattr(servers, "servers", [servers]):
        server.forks = True
    return stack.enter_context(servers)


def _loaded(checkpoints, name, size, folder):
    with ExitStack() as stack:
        flags = {"checkpoint_dir": checkpoints, "log_level": "warning"}
        cluster = _started(stack, Cluster(size, folder / f"{name}-on-{size}", **flags))
        client = stack.enter_context(ps.Client(cluster.urls[0], timeout=120))
        client.load_checkpoint(name)
        return _learnt(client)


def through(folder, kills, seed, is_short=False):
    """The short form goes from one rank to two, and has only the kills in that resize."""
    ranks, found, each = 1 if is_short else 2, {}, kills // 4
    with ExitStack() as stack:
        run = Run(folder, stack, seed, ranks)
        if not is_short:
            run.strike(each)
            found["before"] = run.check("before")
        run.resize(ranks + 1, each)
        found["after"] = run.check("after")
        if not is_short:
            run.strike(each)
            run.resize(ranks, each)
            found["again"] = run.check("again")
        run.job.end()

        def timed():
            return [c["name"] for c in run.client.checkpoints() if c["name"] not in found]

        until(timed)  # Until its first save, each failover starts the timer's wait again.
        saved = timed()
        run.client.verify_checkpoint(saved[-1])
    for log in folder.glob("*.log"):
        assert "Traceback" not in log.read_text(), f"{log} has a traceback"

    with ExitStack() as stack:
        plain = _started(stack, Server(log_level="warning"))
        client, again = stack.enter_context(ps.Client(plain.url)), Job(plain.url, seed, False)
        for name, (rounds, tables) in found.items():
            again.stop_at(rounds)
            assert tables.keys() >= {"words", "tags", "users", "items", "dense"}
            assert tables == _learnt(client), f"{name}: other bits than on a plain server"
        again.end()
    sizes = {"after": [1]} if is_short else {"before": [1, 3], "after": [2, 4]}
    for name, size in [(name, size) for name, own in sizes.items() for size in own]:
        assert _loaded(run.checkpoints, name, size, folder) == found[name][1], f"{name} on {size}"
    return dict(run.report) | {"rounds": rounds, "timed checkpoints": len(saved)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    forking.preload(traps.__name__, Trainer.__module__)
    folder, began = Path(tempfile.mkdtemp(prefix="everything-")), time.monotonic()
    try:
        report = through(folder, options.kills, options.seed)
    except Exception:
        traceback.print_exc()
        sys.exit(f"failed; the logs are in {folder}")
    shutil.rmtree(folder)
    print(f"every bit is the same, after {time.monotonic() - began:.0f} s:", report)


if __name__ == "__main__":
    main()
