"""The server as a process: its flags, its pages, and who may call it."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

import paramserver as ps
from paramserver.app.tables.refusals import STATUSES
from paramserver.transport.processes import free_port

from ..helpers import COMMAND, SGD, refused, run


def test_a_tables_life(http, name):
    config = {"name": name, "kind": "sparse", "dim": 2, "optimizer": SGD}
    created = http.post("/v1/tables", json=config)
    assert created.status_code == 201
    assert http.post("/v1/tables", json=created.json()["config"]).status_code == 200
    described = http.get(f"/v1/tables/{name}").json()
    assert described["config"]["initializer"]["high"] == 0.01
    assert described in http.get("/v1/tables").json()["tables"]
    http.delete(f"/v1/tables/{name}").raise_for_status()
    refused(http.get(f"/v1/tables/{name}"), 404, "table_not_found")
    again = http.post("/v1/tables", json=config).json()
    assert again["stats"]["epoch"] != described["stats"]["epoch"]


def test_a_token_from_the_environment_and_a_clean_exit(monkeypatch):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {"PARAMSERVER_TOKEN": "sésame\n", "PARAMSERVER_MAX_BODY_SIZE": "8MB"}
    command = [*COMMAND, "serve", "--port", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert url in server.stdout.readline()
            for path in ("/healthz", "/readyz", "/docs", "/openapi.json"):
                assert httpx.get(url + path).status_code == 200
            refused(httpx.get(f"{url}/v1/info"), 401, "unauthorized")
            refused(httpx.post(f"{url}/v1/batch", json={"ops": []}), 401, "unauthorized")
            with ps.Client(url, token="wrong") as client, pytest.raises(ps.Unauthorized):
                client.tables()
            monkeypatch.setenv("PARAMSERVER_TOKEN", "sésame")
            with ps.Client(url) as client:
                assert client.info()["limits"]["max_body_size"] == 8_000_000
        finally:
            server.terminate()
    assert server.returncode == 0


def test_an_upload_that_breaks_off_changes_nothing(client, url, name):
    table = client.dense_table(name, size=1, optimizer=SGD)
    head = f"POST /v1/tables/{name}/push_dense HTTP/1.1\r\nhost: localhost\r\n"
    head += "content-type: application/json\r\ncontent-length: 100000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(head.encode() + b'{"grads": [1]}'.ljust(50_000))
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""
    assert table.pull() == [0]


def test_bad_flags_are_named(url):
    bad_size = run("serve", "--max-body-size", "lots")
    taken = run("serve", "--port", httpx.URL(url).port)
    for result, mention in [(bad_size, "--max-body-size"), (taken, "--port")]:
        assert result.returncode == 1
        assert mention in result.stderr
        assert "Traceback" not in result.stderr


def test_a_local_server_ends_when_its_owner_is_killed():
    code = "import paramserver as ps, time\nwith ps.local(): print(flush=True); time.sleep(100)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (server,) = psutil.Process(owner.pid).children()
        owner.send_signal(signal.SIGKILL)
    with pytest.raises(psutil.NoSuchProcess):  # noqa: PT012
        for _ in range(300):
            if server.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(server.pid)
            time.sleep(0.1)


def test_the_manual_lists_every_error_code():
    manual = (Path(__file__).parents[2] / "docs" / "errors.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d{3}) \| (.*?) \|", manual, re.M)
    listed = {code: int(status) for status, codes in rows for code in re.findall(r"`(\w+)`", codes)}
    assert listed == STATUSES


@pytest.mark.parametrize(
    ("variable", "flags", "told"),
    [
        ("1", [], "need this rank's --peers as URL+URL"),
        ("2", [], "PARAMSERVER_COPY: Input should be less"),
        ("2", ["--copy=1"], "need this rank's --peers as URL+URL"),
        ("1", ["--copy=2"], "--copy: Input should be less"),
    ],
)
def test_the_copy_flag_wins_over_its_variable(monkeypatch, variable, flags, told):
    monkeypatch.setenv("PARAMSERVER_COPY", variable)
    assert told in run("serve", "--port=0", *flags).stderr
