"""The Helm chart against a real API server, and the Compose file. No container is run here."""

import base64
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from paramserver._local import free_port
from paramserver.app.settings import Settings

from .helpers import ROOT, needs_program, until

CHART = ROOT / "deploy" / "helm" / "paramserver"


@contextmanager
def running(log, program, *arguments):
    with log.open("w") as output:
        process = subprocess.Popen(
            [needs_program(program), *arguments], stdout=output, stderr=output
        )
    with process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    """A function that runs helm or kubectl against etcd, an API server and its controllers."""
    folder = tmp_path_factory.mktemp("kubernetes")
    store, gossip = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, config = free_port(), folder / "key.pem", folder / "config"
    subprocess.run(
        [needs_program("openssl"), "genrsa", "-out", key], check=True, capture_output=True
    )
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    api = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config.touch(0o600)
    config.write_text(
        json.dumps({
            "clusters": [{"name": "test", "cluster": api}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        })
    )  # fmt: skip
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(config)}

    def call(program, *arguments, check=True):
        command = [needs_program(program), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)
        assert not check or done.returncode == 0, done.stderr
        return done

    commands = {
        "etcd": f"--data-dir={folder}/store --listen-client-urls={store} --unsafe-no-fsync "
        f"--advertise-client-urls={store} --listen-peer-urls={gossip} "
        f"--initial-advertise-peer-urls={gossip} --initial-cluster=default={gossip}",
        "kube-apiserver": f"--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
        f"--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={folder} "
        f"--token-auth-file={folder}/tokens --service-account-issuer=test "
        f"--service-account-key-file={key} --service-account-signing-key-file={key} "
        "--service-cluster-ip-range=10.0.0.0/24",
        "kube-controller-manager": f"--kubeconfig={config} --secure-port=0 --leader-elect=false "
        "--controllers=statefulset,serviceaccount",
    }
    with ExitStack() as programs:
        for program, flags in commands.items():
            programs.enter_context(running(folder / f"{program}.log", program, *flags.split()))
            if program == "kube-apiserver":
                until(
                    lambda: not call("kubectl", "get", "--raw=/readyz", check=False).returncode, 90
                )
        yield call


def settings_from(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return Settings()


def test_the_chart_gives_pods_that_form_a_cluster(kubernetes, monkeypatch):
    def get(*what):
        return json.loads(kubernetes("kubectl", "-n", "jobs", "get", *what, "-o", "json").stdout)

    def value(variable, pod):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(get("secret", secret["name"])["data"][secret["key"]]).decode()
        if field := source.get("fieldRef"):
            return pod["metadata"]["labels"][field["fieldPath"].split("'")[1]]
        return variable.get("value", "")

    kubernetes("kubectl", "create", "namespace", "jobs")
    # No pod is admitted that runs as root, or keeps any privilege.
    kubernetes("kubectl", "label", "ns", "jobs", "pod-security.kubernetes.io/enforce=restricted")
    values = "--set=servers=3,image.repository=localhost/ps,checkpoints.existingClaim=shared"
    kubernetes("helm", "lint", "--strict", CHART, values)
    release = ["ctr", CHART, "-n", "jobs", values]
    assert kubernetes("helm", "install", *release).stderr == ""
    until(lambda: len(get("pods")["items"]) == 3, 60)

    pods, headless = get("pods")["items"], get("service", "ctr-paramserver-peers")["spec"]
    names = [f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in pods]
    assert (headless["clusterIP"], pods[0]["spec"]["subdomain"]) == (
        "None",
        "ctr-paramserver-peers",
    )
    for rank, pod in enumerate(pods):
        assert headless["selector"].items() <= pod["metadata"]["labels"].items()
        variables = {each["name"]: value(each, pod) for each in pod["spec"]["containers"][0]["env"]}
        settings = settings_from(variables, monkeypatch)
        assert settings.peers == [f"http://{name}.jobs.svc.cluster.local:8000" for name in names]
        assert (settings.share, settings.checkpoint_location) == ((rank, 3), "/checkpoints")
        assert len(settings.token.get_secret_value()) == 32
    assert len(get("persistentvolumeclaims")["items"]) == 3

    token = get("secret", "ctr-paramserver")["data"]
    kubernetes("helm", "upgrade", *release, "--set=image.tag=2,extraArgs={--fsync=always}")
    assert get("secret", "ctr-paramserver")["data"] == token
    resized = kubernetes("helm", "upgrade", *release, "--set=servers=4", check=False)
    assert "To reshard" in resized.stderr


def test_the_compose_file_describes_a_cluster(monkeypatch):
    command = [needs_program("docker-compose"), "-f", ROOT / "deploy" / "compose.yaml", "config"]
    monkeypatch.delenv("PARAMSERVER_TOKEN", raising=False)
    assert "set PARAMSERVER_TOKEN" in subprocess.run(command, capture_output=True, text=True).stderr
    monkeypatch.setenv("PARAMSERVER_TOKEN", "secret")
    services = json.loads(subprocess.check_output([*command, "--format=json"]))["services"]
    for rank, service in enumerate(services.values()):
        settings = settings_from(service["environment"], monkeypatch)
        assert settings.peers == [f"http://{name}:8000" for name in services]
        assert settings.share == (rank, 2)
        mounted = {volume["target"] for volume in service["volumes"]}
        assert mounted == {str(settings.data_dir), settings.checkpoint_location}
        assert service["build"]["context"] == str(ROOT)
