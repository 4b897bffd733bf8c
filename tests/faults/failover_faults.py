"""The faults. Each begins with a pair in step, says what must hold meanwhile, and is then undone.

A wait ends with its condition, however slow the machine is. Times only say how long a fault lasts.
"""

import signal
import threading
import time
from contextlib import ExitStack, contextmanager

from .failover_hosts import CLIENTS, ETCD, ask

_RESET = "meta l4proto tcp reject with tcp reset"
_TIMEOUT, _LONGEST_LEASE = 2.0, 3.0  # the product's, in seconds
FAULTS = {}  # with how often each is chosen


def fault(weight):
    def register(function):
        FAULTS[function] = weight
        return function

    return register


class Scene:
    """One fault on one pair. `primary` and `standby` are the roles as it begins."""

    def __init__(self, run, primary, chance):
        self.run, self.primary, self.standby, self.chance = run, primary, primary.other, chance
        self.probes = run.probes[primary.rank]

    def either(self):
        return self.chance.choice([self.primary, self.primary, self.standby])

    def pause(self, longest, shortest=0.0):
        time.sleep(self.chance.uniform(shortest, longest))

    def is_listed(self, copy):
        """Whether the coordinator holds that this copy has every acknowledged write."""
        records = self.run.wait("etcd answers", self.run.hosts.etcd.records)
        identity = copy.identity()
        return identity is not None and any(identity in record["ids"] for record in records)

    def served(self, copy, times=2):
        """A condition: both probes of this copy are answered anew. The first may be under way."""
        counts = self.probes.acknowledged, self.probes.reads
        goals = [count[copy.number] + times for count in counts]
        return lambda: all(c[copy.number] >= goal for c, goal in zip(counts, goals, strict=True))

    def goes_on(self, copy):
        """Wait until it serves, and say so. It need not if it was out of step, as after a load."""
        served = self.served(copy)

        def is_decided():
            time.sleep(0.05)
            return served() or not self.is_listed(copy)

        self.run.wait(f"{copy.name} serves", is_decided)
        if not served():
            self.run.count("a survivor was out of step")
            return False
        self.run.count("a survivor served")
        # Not always, since the other rank's fault may hold the trainers up for a while.
        if self.chance.random() < 0.3:
            self.run.wait_for_training()
            self.run.count("the trainers went on before the fault ended")
        return True

    def never_leads(self, copy, seconds):
        self.run.wait(f"{copy.name} is up", copy.info)
        served, deadline = self.served(copy), time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert copy.info().get("role") != "primary", f"{copy.name} lacks writes, and leads"
            assert not served(), f"{copy.name} lacks writes, and serves"
            time.sleep(0.05)

    def isolated(self, copy):
        others = [each.host for each in self.run.hosts.copies if each is not copy]
        return copy.cut(CLIENTS, ETCD, *others)

    def link_cut(self):
        ways = [("drop", "drop"), ("drop", "accept"), ("accept", "drop"), (_RESET, "accept")]
        heard, said = self.chance.choice(ways)
        return self.primary.cut(self.standby.host, heard=heard, said=said)

    @contextmanager
    def without_etcd(self):
        """etcd is killed or frozen, or else this pair cannot reach it, or never hears it answer."""
        etcd, way = self.run.hosts.etcd, self.chance.randrange(4)
        with ExitStack() as stack:
            if way < 2:
                stack.enter_context([etcd.killed, etcd.frozen][way]())
                self.run.count("etcd itself was down")
            else:
                for copy in (self.primary, self.standby):
                    stack.enter_context(copy.cut(ETCD, said="accept" if way == 2 else "drop"))
            yield

    def strike(self, copy):
        """A short fault of any kind, for the faults that are about their moment."""
        way = self.chance.choice([copy.stopped, copy.stopped, copy.frozen, self.link_cut])
        with way():
            self.pause(0.5 if way == copy.stopped else 1.25 * _TIMEOUT)


@fault(10)
def kill(scene):
    copy = scene.either()
    with copy.stopped():
        scene.goes_on(copy.other)


@fault(4)
def kill_and_restart_at_once(scene):
    with scene.either().stopped():
        pass


@fault(4)
def kill_both(scene):
    first = scene.either()
    with first.stopped():
        scene.pause(0.1)
        with first.other.stopped():
            pass
        scene.pause(0.5)


@fault(5)
def terminate(scene):
    copy = scene.either()
    with copy.stopped(signal.SIGTERM):
        scene.goes_on(copy.other)


@fault(6)
def switch_over(scene):
    def has_switched():
        body = {"to": scene.standby.number}
        status, reply = ask(scene.either().host, "/v1/switchover", body, seconds=30)
        assert status in (200, 503) or reply.get("code") == "no_standby", (status, reply)
        return reply.get("primary") == scene.standby.number

    scene.run.wait("the roles are swapped", has_switched)
    scene.goes_on(scene.standby)


@fault(8)
def wipe(scene):
    copy = scene.either()
    with copy.stopped():
        if scene.goes_on(copy.other):
            copy.wipe()
            scene.run.count("disks were wiped")


@fault(3)
def wipe_and_return_first(scene):
    """The empty copy is back while the other, which has every write, is still down."""
    copy = scene.either()
    with copy.other.frozen():
        copy.stop()
        scene.pause(0.1, 0.1)  # for a swap that was under way
        if is_spare := scene.is_listed(copy.other):
            copy.wipe()
            scene.run.count("disks were wiped")
        copy.start()
        if is_spare:
            scene.never_leads(copy, 1.25 * _TIMEOUT)


@fault(3)
def lose_the_primary_of_a_stale_standby(scene):
    scene.standby.stop()
    is_stale = scene.goes_on(scene.primary)
    with scene.primary.stopped():
        scene.standby.start()
        if is_stale:
            scene.never_leads(scene.standby, 1.25 * _TIMEOUT)


@fault(2)
def lose_the_primary_of_a_dropped_standby(scene):
    """The standby was never told that it is out of step."""
    with scene.standby.cut(scene.primary.host, ETCD):
        is_stale = scene.goes_on(scene.primary)
        scene.primary.stop()
    if is_stale:
        scene.never_leads(scene.standby, 0.75 * _TIMEOUT)
    scene.primary.start()


@fault(6)
def freeze_briefly(scene):
    """From far below the timeouts to just above them."""
    with scene.either().frozen():
        scene.pause(1.1 * _TIMEOUT)


@fault(6)
def freeze(scene):
    copy = scene.either()
    with copy.frozen():
        scene.goes_on(copy.other)
        scene.pause(0.6)


@fault(6)
def cut_the_link(scene):
    """Both reach etcd, so both try to go on alone."""
    with scene.link_cut():
        scene.pause(0.2, 0.2)
        served = [scene.served(copy) for copy in (scene.primary, scene.standby)]
        scene.run.wait("one copy serves", lambda: any(each() for each in served))
        scene.pause(1.0)


@fault(3)
def cut_the_link_briefly(scene):
    with scene.link_cut():
        scene.pause(1.1 * _TIMEOUT)


@fault(6)
def isolate_the_primary(scene):
    """Only its own probes reach it, so it cannot learn that it was deposed."""
    with scene.isolated(scene.primary):
        scene.goes_on(scene.standby)
        scene.pause(0.8, 0.3)


@fault(3)
def isolate_an_idle_primary(scene):
    """No write of its own waits for the standby, so only its lease keeps it from a stale read."""
    primary, standby, writing = scene.primary, scene.standby, scene.probes.writing
    callers = [
        CLIENTS,
        *(copy.host for copy in scene.run.hosts.copies if copy.rank != primary.rank),
    ]
    with writing[primary.number], primary.cut(*callers), ExitStack() as stack:
        with writing[standby.number], standby.cut(*callers):
            time.sleep(0.2)
            stack.enter_context(primary.cut(standby.host, ETCD))
        scene.goes_on(standby)
        scene.pause(0.5, 0.3)


@fault(2)
def isolate_the_standby(scene):
    with scene.isolated(scene.standby):
        scene.goes_on(scene.primary)


@fault(3)
def cut_off_from_clients(scene):
    heard, said = scene.chance.choice([("drop", "drop"), ("accept", "drop"), (_RESET, "accept")])
    with scene.either().cut(CLIENTS, heard=heard, said=said):
        scene.pause(_TIMEOUT)
        scene.goes_on(scene.primary)


@fault(2)
def cut_one_from_etcd_and_the_link(scene):
    """Its swap may happen, but it never hears so."""
    with scene.either().cut(ETCD, said="accept"), scene.link_cut():
        scene.pause(1.5 * _TIMEOUT, _TIMEOUT)


@fault(3)
def lose_etcd(scene):
    with scene.run.alone, ExitStack() as stack:
        primary = scene.run.settle(scene.primary.rank)
        stack.enter_context(scene.without_etcd())
        time.sleep(_LONGEST_LEASE + 0.2)
        for copy in (primary, primary.other):
            scene.run.wait(f"{copy.name} serves without etcd", scene.served(copy))


@fault(2)
def lose_etcd_and_a_copy(scene):
    copy = scene.either()
    with scene.run.alone, ExitStack() as stack:
        scene.run.settle(copy.rank)
        with scene.without_etcd():
            stack.enter_context(copy.stopped())
            served = scene.served(copy.other, times=3)

            def says_why():
                status, reply = scene.probes.pull(copy.other, seconds=30)
                return status == 503 and "coordinator" in reply["detail"]

            scene.run.wait(f"{copy.other.name} refuses, and says why", says_why)
            assert not served(), f"{copy.other.name} serves alone without etcd"
        scene.goes_on(copy.other)


@fault(5)
def strike_in_catch_up(scene):
    with scene.standby.stopped():
        scene.goes_on(scene.primary)
    scene.run.wait("the standby is up", scene.standby.info)
    scene.pause(0.4)
    scene.strike(scene.either())


@fault(3)
def kill_in_half_a_snapshot(scene):
    """The standby stops hearing its primary after the first part of the snapshot."""
    scene.standby.stop()
    is_stale = scene.goes_on(scene.primary)
    victim, verdict = scene.either(), "quota over 200 kbytes counter drop"
    with scene.standby.cut(scene.primary.host, heard=verdict, said="accept"):
        scene.standby.start()
        scene.run.wait("the snapshot stalls", lambda: "packets 0 " not in scene.standby.rules())
        victim.stop()
    if victim is scene.primary and is_stale:
        scene.never_leads(scene.standby, 0.5 * _TIMEOUT)
    victim.start()


def _strike_in(action, scene):
    begun, done = threading.Event(), threading.Event()
    scene.run.operator.ask(action, begun, done)
    scene.run.wait(f"the {action} begins", begun.is_set)
    scene.pause(0.15)
    scene.run.count(f"a {action} was struck" if not done.is_set() else f"a {action} was missed")
    scene.strike(scene.either())
    scene.run.wait(f"the {action} ends", done.is_set)


@fault(6)
def strike_in_a_save(scene):
    _strike_in("save", scene)


@fault(6)
def strike_in_a_load(scene):
    with scene.run.alone:
        _strike_in("load", scene)
