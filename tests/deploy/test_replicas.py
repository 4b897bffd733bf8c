"""What the chart and Compose would start, run as processes on loopback."""

import json
import os
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

import paramserver as ps

from ..forking import Forked
from ..helpers import ROOT, SUM, Server, needs_program, until
from .test_deploy import render

SECRET = {"token": "full", "read-token": "reader"}


def from_the_chart():
    values = "token.existingSecret=mine", "replicas.count=1", "replicas.dtype=int8"
    rendered = render(*values, "replicas.tables={items,ads.*}").stdout
    pods = {each["kind"]: each["spec"].get("template") for each in yaml.safe_load_all(rendered)}

    def variables(kind, rank=None):
        (container,) = pods[kind]["spec"]["containers"]
        assert container["args"] == ["serve"]
        assert container["readinessProbe"]["httpGet"]["path"] == "/readyz?spare=false"
        found = {}
        for each in container["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            found[each["name"]] = SECRET[secret["key"]] if secret else each.get("value", str(rank))
        return found

    return variables("StatefulSet", 0), variables("StatefulSet", 1), variables("Deployment")


def from_compose():
    files = [f"--file={ROOT}/deploy/{name}.yaml" for name in ("compose", "compose.replicas")]
    env = {"PARAMSERVER_TOKEN": "full", "PARAMSERVER_READ_TOKEN": "reader"}
    env |= {"REPLICA_DTYPE": "int8", "REPLICA_TABLES": "items,ads.*"}
    command = [needs_program("docker-compose"), *files, "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | env))["services"]
    return [services[name]["environment"] for name in ("server0", "server1", "replicas")]


@pytest.mark.parametrize("described", [from_the_chart, from_compose])
def test_a_replica_serves_the_servers_rows_and_cannot_change_them(described, tmp_path):
    variables = described()
    assert SECRET["token"] not in variables[2].values()
    *servers, replica = processes = [Server() for _ in variables]
    hosts = dict(zip(variables[0]["PARAMSERVER_PEERS"].split(","), servers, strict=True))
    for number, (process, own) in enumerate(zip(processes, variables, strict=True)):
        process.env = dict(os.environ)
        for name in own.keys() - {"NUMBA_CACHE_DIR"}:
            value = ",".join(hosts[v].url if v in hosts else v for v in own[name].split(","))
            process.env[name] = f"{tmp_path}/{number}{value}" if value[:1] == "/" else value
    assert replica.env["PARAMSERVER_FOLLOW"] == servers[0].url

    def start(server):
        server.process = Forked(server.arguments(), server.env)
        running.callback(server.kill)
        return server

    def readiness():
        with suppress(httpx.ConnectError):
            return httpx.get(f"{replica.url}/readyz", trust_env=False).status_code

    with ExitStack() as running:
        start(replica)
        until(readiness)
        assert readiness() == 503
        for server in servers:
            start(server).ready()
        trainer = running.enter_context(ps.Client(servers[0].url, token="full"))
        for name in ("other", "ads.clicks", "items"):
            trainer.sparse_table(name, dim=1, optimizer=SUM).assign(range(8), [[127]] * 8)
        until(lambda: readiness() == 200)
        reader = running.enter_context(ps.Client(replica.url, token="reader"))
        until(lambda: [table["stats"]["rows"] for table in reader.describe()] == [8, 8])
        assert [table.name for table in reader.tables()] == ["ads.clicks", "items"]

        for server in servers:
            server.kill()
        items = reader.table("items")
        assert (items.config["dtype"], items.pull(range(8)).tolist()) == ("int8", [[127]] * 8)
        assert readiness() == 200
        with pytest.raises(ps.Error) as refusal:
            items.push([1], [[1]])
        assert refusal.value.code == "read_only"
