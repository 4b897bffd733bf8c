"""Pairs of servers, each in a network namespace of its own, and a real etcd.

Everything else stays in the caller's namespace, which has an address for each kind of caller. So a
rule on a server's host can tell them apart.
"""

import base64
import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from ..forking import Forked
from ..helpers import IN_ISOLATION, ISOLATE, JSON, until
from .network_cut import add_host, add_hub, shell

CLIENTS, PROBES, ETCD = "10.77.0.1", "10.77.0.2", "10.77.0.3"
PORT, ETCD_PORT, TOKEN = 8000, 2379, "secret"
_CLONE_NEWNET = 0x40000000
_cuts = itertools.count()
# multiprocessing reaps every child whenever it starts one, which two threads must not do at once.
FORKING = threading.RLock()


def isolate():
    """Start this command again in namespaces of its own, unless it is in them. None of it lasts."""
    if not Path("/proc/1/cmdline").read_text().startswith("\0".join(IN_ISOLATION)):
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, *sys.orig_argv[1:]])


def ask(host, path, body=None, *, port=PORT, seconds=1.0, headers=()):
    """The status and the JSON of one request from the probes' address, or (None, {})."""
    connection = HTTPConnection(host, port, seconds, (PROBES, 0))
    headers = JSON | {"accept": "application/json"} | dict(headers)
    if port == PORT:
        headers["authorization"] = f"Bearer {TOKEN}"
    try:
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    except (OSError, HTTPException):
        return None, {}
    finally:
        connection.close()


class Etcd:
    def __init__(self, folder):
        self._folder, self._process = folder, None
        self.url = f"http://{ETCD}:{ETCD_PORT}"

    def start(self):
        flags = [f"--{name}-client-urls={self.url}" for name in ("listen", "advertise")]
        flags += ["--heartbeat-interval=20", "--election-timeout=100"]  # for a quick start
        with (self._folder / "etcd.log").open("a") as log:
            command = ["etcd", f"--data-dir={self._folder / 'etcd'}", *flags]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        until(lambda: self.records() is not None)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def records(self):
        """Each rank's record, or None while etcd is down."""
        span = {"key": "AA==", "range_end": "AA=="}  # every key
        status, reply = ask(ETCD, "/v3/kv/range", span, port=ETCD_PORT)
        if status != 200:
            return None
        return [json.loads(base64.b64decode(each["value"])) for each in reply.get("kvs", [])]

    @contextmanager
    def killed(self):
        self.kill()
        yield
        self.start()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        yield
        self._process.send_signal(signal.SIGCONT)


def _enter(name, patch):
    with Path("/run/netns", name).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {name}")
    os.setsid()  # Linux shares the cores out by session, and a host would have its own.
    os.dup2(2, 1)  # Nobody reads the pipe.
    if patch:
        patch()


class Copy:
    """One server of a pair, with its host and its disk."""

    def __init__(self, rank, number, folder, patch):
        self.rank, self.number, self.name = rank, number, f"rank{rank}{'ab'[number]}"
        self.host = f"10.77.0.{10 * (rank + 1) + number}"
        self.url = f"http://{self.host}:{PORT}"
        self.data, self.log = folder / self.name, folder / f"{self.name}.log"
        self.flags = {"host": self.host, "rank": rank, "copy": number, "data_dir": self.data}
        self.other, self._process, self._patch = None, None, patch
        add_host(self.name, self.host)

    def start(self):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.flags.items()]
        with self.log.open("a") as log, FORKING:
            self._process = Forked(
                ["serve", *flags],
                os.environ | {"PARAMSERVER_TOKEN": TOKEN},
                stderr=log.fileno(),
                prepare=partial(_enter, self.name, self._patch),
            )
            self.pid = self._process.pid

    def stop(self, how=signal.SIGKILL):
        """Gives the exit status."""
        with FORKING:
            process, self._process = self._process, None
        if process is None:
            return None

        def has_ended():
            with FORKING:
                return process.poll() is not None

        with suppress(ProcessLookupError):
            os.kill(process.pid, how)
        until(has_ended)
        with FORKING, process:
            return process.returncode

    def wipe(self):
        shutil.rmtree(self.data)

    def has_crashed(self):
        with FORKING:
            return self._process is not None and self._process.poll() is not None

    def info(self):
        return ask(self.host, "/v1/info")[1]

    def identity(self):
        """What the coordinator's record lists while this copy has every acknowledged write."""
        with suppress(FileNotFoundError):
            return json.loads((self.data / "copy.json").read_text())["id"]

    @contextmanager
    def stopped(self, how=signal.SIGKILL):
        status = self.stop(how)
        assert status == (0 if how == signal.SIGTERM else -how), f"{self.name} ended with {status}"
        yield
        self.start()

    @contextmanager
    def frozen(self):
        os.kill(self.pid, signal.SIGSTOP)
        yield
        os.kill(self.pid, signal.SIGCONT)

    @contextmanager
    def cut(self, *hosts, heard="drop", said="drop"):
        """Give this verdict on the packets that it hears from these hosts, and says to them."""
        table, hosts = f"inet cut{next(_cuts)}", f"{{ {', '.join(hosts)} }}"
        self._nft(f"""table {table} {{
            chain heard {{ type filter hook input priority 0; ip saddr {hosts} {heard}; }}
            chain said {{ type filter hook output priority 0; ip daddr {hosts} {said}; }}
        }}""")
        yield
        self._nft(f"delete table {table}")

    def rules(self):
        return self._nft("list ruleset")

    def _nft(self, script):
        command = f"ip netns exec {self.name} nft -f -"
        return shell(command, input=script + "\n", stdout=subprocess.PIPE).stdout


class Pair:
    def __init__(self, rank, folder, patch):
        self.rank, self.copies = rank, [Copy(rank, number, folder, patch) for number in (0, 1)]
        self.copies[0].other, self.copies[1].other = self.copies[::-1]

    def primary(self):
        """The primary, if both copies say that they are in step and agree on who it is."""
        infos = [copy.info() for copy in self.copies]
        if not all(info and info["pair"]["in_sync"] for info in infos):
            return None
        roles = [info["role"] for info in infos]
        return self.copies[roles.index("primary")] if len(set(roles)) == 2 else None


class Hosts:
    """Call `isolate` first. Each server calls `patch` before it starts."""

    def __init__(self, folder, ranks, patch=None, **flags):
        add_hub()
        shell("; ".join(f"ip addr add {address}/24 dev hub" for address in (PROBES, ETCD)))
        self.etcd, self.pairs = Etcd(folder), [Pair(rank, folder, patch) for rank in range(ranks)]
        self.copies = [copy for pair in self.pairs for copy in pair.copies]
        self.peers = ["+".join(copy.url for copy in pair.copies) for pair in self.pairs]
        self.urls, self.checkpoints = [copy.url for copy in self.copies], folder / "checkpoints"
        flags |= {"peers": ",".join(self.peers), "checkpoint_dir": self.checkpoints}
        for copy in self.copies:
            copy.flags |= {"coordinator": f"{self.etcd.url}/job", **flags}

    def __enter__(self):
        with ExitStack() as stack:
            self.etcd.start()
            stack.callback(self.etcd.kill)
            for copy in self.copies:
                copy.start()
                stack.callback(copy.stop)
            until(lambda: self.check_alive() or all(pair.primary() for pair in self.pairs), 120)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def check_alive(self):
        for copy in self.copies:
            assert not copy.has_crashed(), f"{copy.name} ended by itself; see {copy.log}"
