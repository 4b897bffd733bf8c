"""Real server processes, forked from one that has done the imports, which are most of a start.

Clusters of `ps.local`, the demo, the examples and the long runs still start from nothing.
"""

import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from subprocess import TimeoutExpired

_context = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Have these imported too. It only counts before the first fork."""
    _context.set_forkserver_preload(["paramserver.app.cli.server", __name__, *modules])


preload()


def _run(arguments, env, streams, prepare):
    from paramserver.app.cli import main

    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["paramserver", *arguments]
    if prepare:
        prepare()
    main()


class Forked:
    """As much of `subprocess.Popen` as the tests need, with pipes for stdin and stdout."""

    def __init__(self, arguments, env, mode="r", stderr=2, prepare=None):
        """The new process calls `prepare` before it starts the program."""
        (their_stdin, stdin), (stdout, their_stdout) = os.pipe(), os.pipe()
        streams = [Connection(each) for each in (their_stdin, their_stdout, os.dup(stderr))]
        self._process = _context.Process(target=_run, args=(arguments, dict(env), streams, prepare))
        self._process.start()
        for stream in streams:
            stream.close()
        self.pid, self.kill, self.terminate = (
            self._process.pid,
            self._process.kill,
            self._process.terminate,
        )
        self._stdin, self.stdout = stdin, os.fdopen(stdout, mode)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutExpired("paramserver", timeout)
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        if not self.stdout.closed:
            self.stdout.close()
            os.close(self._stdin)
