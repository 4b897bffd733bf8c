import fcntl
import hashlib
import importlib.util
import json
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import httpx
import numpy as np
import pytest
import safetensors.numpy

import paramserver as ps
from paramserver.transport.processes import as_arguments, free_port

from .forking import Forked

SGD = {"type": "sgd", "lr": 1}
SUM = {"type": "sum"}
ZEROS = {"type": "constant", "value": 0}
BINARY = {"content-type": "application/x-safetensors"}
JSON = {"content-type": "application/json"}
ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "paramserver.app"]
IN_ISOLATION = ["sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]  # which stays process 1
ISOLATE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc"]
ISOLATE += ["--kill-child", *IN_ISOLATION]


def shared(path):
    """A file of real data, which lies beside the project or nowhere."""
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"no {path} beside the project")
    return found


def missing(what):
    if os.environ.get("REQUIRE_ALL_TOOLS"):
        pytest.fail(f"it needs {what}")
    pytest.skip(f"it needs {what}", allow_module_level=True)


def needs_program(name):
    return shutil.which(name) or missing(name)


def needs_module(name):
    if importlib.util.find_spec(name) is None:
        missing(name)
    return importlib.import_module(name)


def isolated(*command, **options):
    """Run a command in namespaces of its own, with no network but loopback. None of it lasts."""
    needs_program("unshare")
    if subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        missing("the right to make namespaces")
    done = subprocess.run(
        [*ISOLATE, *map(str, command)], capture_output=True, text=True, cwd=ROOT, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(*arguments, **options):
    words = [str(each) for each in arguments]
    if options or words[0] == "demo":
        return subprocess.run(
            [*COMMAND, *words], capture_output=True, text=True, timeout=250, **options
        )
    with (
        TemporaryFile("w+") as errors,
        Forked(words, os.environ, stderr=errors.fileno()) as process,
    ):
        try:
            output, status = process.stdout.read(), process.wait()
        finally:
            process.kill()
        errors.seek(0)
        return subprocess.CompletedProcess(words, status, output, errors.read())


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def in_processes(function, arguments):
    """The results of `function` for each tuple of arguments, all running at once."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(arguments), context) as pool:
        return [job.result() for job in [pool.submit(function, *each) for each in arguments]]


def document(tensors, **fields):
    """A body written by the reference safetensors package."""
    return safetensors.numpy.save(tensors, {"fields": json.dumps(fields)} if fields else None)


def refused(response, status, code, *mentions):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code), problem
    for mention in mentions:
        assert mention in problem["detail"]
    return problem


class LossyProxy:
    """A TCP proxy that lets a request through, then cuts the connection if `drops()` says so."""

    def __init__(self, url, drops):
        self.dropped = 0
        self._drops = drops
        self._target = (httpx.URL(url).host, httpx.URL(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, socket.create_connection(self._target) as far:
            threading.Thread(target=self._pump, args=[near, far, False], daemon=True).start()
            self._pump(far, near, True)

    def _pump(self, source, sink, lossy):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if lossy and data.startswith(b"HTTP/") and self._drops():
                    self.dropped += 1
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@contextmanager
def lossy(url, drops):
    proxy = LossyProxy(url, drops)
    try:
        yield proxy
    finally:
        proxy.close()


class Server:
    """A server process that can be killed, and started again on the same port."""

    def __init__(self, env=None, **flags):
        self.flags, self.env = {"port": free_port(), **flags}, env
        self.url = f"{'https' if 'tls_cert' in flags else 'http'}://127.0.0.1:{self.flags['port']}"
        self.command, self.process = COMMAND, None
        self.prepare = None  # A forked server calls it first.
        self.forks = "PYTEST_VERSION" in os.environ

    def arguments(self):
        flags = {
            name: str(value) if value is not True else value for name, value in self.flags.items()
        }
        return ["serve", *as_arguments(flags)]

    def launch(self):
        if self.forks and self.command is COMMAND and self.env is None:
            self.process = Forked(self.arguments(), os.environ, prepare=self.prepare)
            return
        assert self.prepare is None
        command = [*self.command, *self.arguments()]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=self.env)

    def start(self):
        self.launch()
        return self.ready()

    def ready(self):
        self.announcement = self.process.stdout.readline()
        assert self.url in self.announcement
        return self

    def kill(self):
        with self.process:
            self.process.kill()

    def stop(self):
        with self.process:
            self.process.terminate()
        return self.process.returncode

    def restart(self):
        self.kill()
        self.start()

    def log_size(self):
        return max(Path(self.flags["data_dir"]).glob("generation-*/writes.log")).stat().st_size

    def limit_files(self, size=resource.RLIM_INFINITY):
        """No file may grow past this, so a write gets halfway and fails, as on a full disk."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    @contextmanager
    def full_disk(self, size=1):
        self.limit_files(size)
        try:
            yield
        finally:
            self.limit_files()

    @contextmanager
    def frozen(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


class Cluster:
    """Servers that can be killed one by one. With `folder`, they keep their data there."""

    def __init__(self, size, folder=None, **flags):
        self.servers = [Server(rank=rank, **flags) for rank in range(size)]
        self.urls = [server.url for server in self.servers]
        for rank, server in enumerate(self.servers):
            server.flags["peers"] = ",".join(self.urls)
            if folder:
                server.flags["data_dir"] = folder / f"rank{rank}"

    def __getitem__(self, rank):
        return self.servers[rank]

    def __enter__(self):
        try:
            for server in self.servers:
                server.launch()
            for server in self.servers:
                server.ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in self.servers:
            if server.process:
                server.kill()


@contextmanager
def forked_local(servers, worker=None, **flags):
    """As `ps.local`, whose clusters take seconds to start."""
    if servers == 1:
        with ps.local(worker=worker, **flags) as client:
            yield client
        return
    with (
        Cluster(servers, flags.pop("data_dir", None), log_level="warning", **flags) as cluster,
        ps.Client(cluster.urls[0], worker=worker) as client,
    ):
        yield client


@contextmanager
def held_back(path):
    """Another process that opens this file waits, as for a slow store."""
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)  # which tells of each such process
    try:
        with path.open("r+b") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield
    finally:
        signal.signal(signal.SIGIO, previous)


def digest(array):
    return hashlib.sha1(array.tobytes()).hexdigest()


def contents(client, form=digest, ignoring=(), only=""):
    """All that can be read of every table; by default in a form that compares bit for bit."""
    tables, of_the_clock = {}, ("waited_seconds", "timeouts", "dropped")
    for table in client.tables():
        if not table.name.startswith(only):
            continue
        stats = table.stats()
        for volatile in ("epoch", "bytes", "servers", *of_the_clock, *ignoring):
            stats.pop(volatile, None)
        arrays = {}
        if isinstance(table, ps.SparseTable):
            arrays = table.inspect(np.sort(table.scan(limit=10**7).ids))
            if "keys" in arrays:  # Strings and nulls have no bytes of their own to compare.
                stats["keys"] = arrays.pop("keys")
        elif isinstance(table, ps.DenseTable):
            arrays = {"values": table.pull()}
        elif isinstance(table, ps.TensorTable):
            for name in stats["variables"]:
                variable = table.recv(name)
                arrays |= {name: variable.values, f"{name}.lod": np.array(variable.lod)}
        tables[table.name] = {"config": table.config, **stats}
        tables[table.name] |= {name: form(array) for name, array in arrays.items()}
    return tables
