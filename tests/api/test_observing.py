"""Activity, metrics, the log, and the commands that show tables."""

import json
import subprocess
import time

import httpx
import numpy as np
import pytest
import xxhash
from prometheus_client.parser import text_string_to_metric_families

import paramserver as ps
from paramserver.transport.processes import free_port

from ..helpers import COMMAND, SUM, ZEROS, refused, run


@pytest.mark.parametrize("servers", ["url", "peers"])
def test_activity_finds_the_hot_ids_and_the_norms(request, servers, name):
    url, random = request.getfixturevalue(servers), np.random.default_rng(0)
    with ps.Client(url if servers == "url" else url[0]) as client:
        rows = client.sparse_table(name, dim=4, optimizer=SUM, initializer=ZEROS)
        tower = client.dense_table(f"{name}.w", size=10_000, optimizer=SUM)
        assert rows.activity()["weight_norm"] is rows.activity()["gradient_norm"] is None
        for _ in range(12):
            rows.pull(
                np.concatenate([[2**63 - 1] * 300, [7] * 150, random.integers(9, 10**9, 550)])
            )
            time.sleep(0.11)
        rows.push(range(100, 200), np.full((100, 4), 3))
        tower.push(np.full(10_000, 0.5))
        seen, dense = rows.activity(), tower.activity()
    assert [seen[count] for count in ("pulls", "ids_pulled", "pushes", "ids_pushed")] == [
        12,
        12_000,
        1,
        100,
    ]
    assert [(each["id"], each["share"]) for each in seen["hot_ids"][:2]] == [
        (str(2**63 - 1), pytest.approx(0.3, abs=0.05)),
        ("7", pytest.approx(0.15, abs=0.05)),
    ]
    assert [seen["gradient_norm"], seen["weight_norm"]] == pytest.approx([6, 6])
    assert [dense["gradient_norm"], dense["weight_norm"]] == pytest.approx([50, 50])


def test_metrics_and_a_log_without_pushes_or_tokens(tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = [f"--port={port}", "--token=hunter2", f"--data-dir={tmp_path}", "--log-format=json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "serve", *flags], **pipes) as server:
        try:
            assert url in json.loads(server.stdout.readline())["message"]
            client = ps.Client(url, token="hunter2", worker=0)
            table = client.sparse_table("rows", dim=1, optimizer=SUM, eviction={"max_rows": 3})
            for start in range(0, 10, 2):
                table.push([start, start + 1], [[1], [1]])
            with pytest.raises(ps.InvalidInput):
                table.push([1], [[np.nan]])
            with pytest.raises(ps.Unauthorized):
                ps.Client(url, token="hunter3").info()
            with pytest.raises(ps.BarrierTimeout):
                client.barrier("round", workers=2, timeout=0.2).wait()
            client.save_checkpoint("first")
            size = table.stats()["bytes"]
            text = httpx.get(f"{url}/metrics", headers={"authorization": "Bearer hunter2"}).text
        finally:
            server.terminate()
        log = server.stderr.read()

    found = {
        (sample.name.removeprefix("paramserver_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert found.items() >= {
        ("request_seconds_count", "push_sparse", "200"): 5,
        ("request_seconds_count", "push_sparse", "422"): 1,
        ("refusals_total", "unauthorized"): 1,
        ("table_rows", "rows"): 3,
        ("table_bytes", "rows"): size,
        ("table_evicted_rows_total", "rows"): 7,
        ("table_pushed_ids_total", "rows"): 10,
        ("table_pushes_total", "rows"): 5,
        ("table_pulls_total", "rows"): 0,
        ("table_refused_gradients_total", "rows"): 1,
        ("barrier_round", "round"): 0,
        ("log_bytes",): next(tmp_path.glob("*/writes.log")).stat().st_size,
    }.items()  # fmt: skip
    assert found["request_seconds_sum", "barrier", "409"] >= 0.2
    assert 0 < found["checkpoint_age_seconds",] < 60
    assert min(found["received_bytes_total",], found["sent_bytes_total",]) > 5 * 24
    assert found["process_resident_memory_bytes",] > found["memory_bytes",] > size

    messages = [json.loads(line)["message"] for line in log.splitlines()]
    assert [message.split(",")[0] for message in messages] == [
        "table 'rows' was created",
        "table 'round' was created",
        "barrier 'round' timed out",
        "saved checkpoint 'first'",
    ]
    assert "hunter" not in log + text


def test_the_id_of_a_text_key(http):
    assert http.get("/v1/hash?key=").json() == {"id": str(0xEF46DB3751D8E999)}  # XXH64's own vector
    asked = {"key": "crème & 123", "namespace": "a/b"}
    expected = xxhash.xxh64_intdigest("crème & 123".encode(), xxhash.xxh64_intdigest(b"a/b"))
    assert http.get("/v1/hash", params=asked).json() == {"id": str(expected)}
    refused(http.get("/v1/hash"), 422, "invalid_input", "key")
    refused(http.get("/v1/hash?key=a&namspace=b"), 422, "invalid_input", "namspace")


def test_the_commands(client, url, name):
    config = {
        "optimizer": {"type": "adagrad", "lr": 1},
        "admission": {"type": "count", "threshold": 1},
    }
    table = client.sparse_table(name, dim=2, initializer=ZEROS, **config)
    table.push([-1, -1, int(ps.hash_ids("pear", "fruit"))], [[1, 2], [1, 2], [3, -3]])
    table.push([5], [[1, 1]])
    client.tensor_table(f"{name}.v").send("[bold]\x1b[31m", [1])

    def command(*arguments):
        return run(arguments[0], "--url", url, *arguments[1:])

    (line,) = [
        each for each in command("tables").stdout.splitlines() if each.startswith(f"{name} ")
    ]
    assert line.split()[:3] == [name, "sparse", "3"]
    assert table.stats() in [
        each["stats"] for each in json.loads(command("tables", "--json").stdout)["tables"]
    ]
    assert json.loads(command("inspect", "--json", name, "--", "-1").stdout) == {
        "id": str(2**64 - 1), "values": [-1, -1], "state_sum": [4, 16], "count": 2, "age": 1,
    }  # fmt: skip
    assert "[-1.0, 1.0]" in command("inspect", name, "--key=pear", "--namespace=fruit").stdout
    assert json.loads(command("inspect", name, "--json").stdout)["activity"]["ids_pushed"] == 4
    assert '"[bold]\\u001b[31m"' in command("inspect", f"{name}.v").stdout
    absent = command("inspect", name, 6)
    assert (absent.returncode, "has no row" in absent.stderr) == (1, True)
