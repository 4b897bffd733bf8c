"""The tutorial, followed from top to bottom as its reader would, gives what the page shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from paramserver.transport.processes import free_port

from ..helpers import ROOT, needs_module

# Installing is marked `notest`, so it does not match. A `text` block is the previous one's output.
STEP = re.compile(r"(?ms)^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?")
LOSS = re.compile(r"epoch (\d+): held-out loss ([\d.]+)")
SHOWN_URL = "http://127.0.0.1:8000"


@contextmanager
def terminal(command, folder, env):
    """A shell that runs the command, and gets Ctrl-C when the block ends."""
    with subprocess.Popen(
        ["bash", "-ec", command],
        cwd=folder,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as shell:
        try:
            yield shell
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGINT if shell.poll() is None else signal.SIGKILL)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """For each command of the page: what it printed, and what the page says that it prints."""
    needs_module("torch")
    folder, port = tmp_path_factory.mktemp("recommender"), free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",  # Other tests share the cores.
        "PARAMSERVER_PORT": str(port),
        "PARAMSERVER_URL": url,
    }
    page = (ROOT / "docs" / "tutorial.md").read_text().replace(SHOWN_URL, url)
    found = []
    with ExitStack() as second_terminal:
        for language, code, shown in STEP.findall(page):
            if language == "python":
                (folder / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
            elif code.startswith("# In the second terminal"):
                second_terminal.close()
                server = second_terminal.enter_context(terminal(code, folder, env))
                found.append((server.stdout.readline() or server.stderr.read(), shown))
            else:
                with terminal(code, folder, env) as shell:
                    printed, errors = shell.communicate(timeout=120)
                assert (shell.returncode, errors.strip()) == (0, ""), code
                found.append((printed, shown))
    return found


def losses(texts):
    return [(int(epoch), float(loss)) for text in texts for epoch, loss in LOSS.findall(text)]


def test_each_command_prints_what_the_page_shows(outputs):
    def form(text):
        """Losses have tests of their own. Times and sizes in bytes vary."""
        text = re.sub(r"\d{4}-[\d-]+T[\d:]+Z|[\d.]+ (bytes|[kM]B)|\d\.\d{3}\b", "#", text)
        return [line.split() for line in text.splitlines()]

    for printed, shown in outputs:
        assert shown
        assert form(printed) == form(shown)


def test_the_losses_are_those_on_the_page(outputs):
    printed, shown = ([loss for _, loss in losses(texts)] for texts in zip(*outputs, strict=True))
    assert printed == pytest.approx(shown, abs=0.002)


def test_every_stage_learns_as_plain_pytorch_does(outputs):
    all_losses = losses(printed for printed, _ in outputs)
    plain, on_server = dict(all_losses[:6]), all_losses[6:]
    # Epochs must differ by more than the tolerance, or a stage that lost its weights could pass.
    assert all(plain[epoch] - plain[epoch + 1] > 0.003 for epoch in range(1, 6))
    assert [epoch for epoch, _ in on_server] == [1, 2, 3, 4, 5, 6, 5, 6]
    for epoch, loss in on_server:
        assert loss == pytest.approx(plain[epoch], abs=0.0015)
    assert on_server[-2:] == on_server[-4:-2]
