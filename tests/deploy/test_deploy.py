"""The Helm chart against a real API server, and the Compose file. No container is run here."""

import base64
import json
import os
import re
import socket
import ssl
import subprocess
import tomllib
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import trustme
import yaml
from fsspec.registry import known_implementations

from paramserver.app.settings import Settings
from paramserver.transport.processes import free_port

from ..helpers import ROOT, Server, needs_program, until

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
        "--service-cluster-ip-range=10.0.0.0/24 --authorization-mode=RBAC",
        "kube-controller-manager": f"--kubeconfig={config} --secure-port=0 --leader-elect=false "
        "--controllers=statefulset,deployment,replicaset,serviceaccount",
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
    values += ",checkpoints.every=10m,checkpoints.fullEvery=6,checkpoints.keep=12"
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
        timer = settings.checkpoint_every, settings.full_every, settings.keep_checkpoints
        assert timer == (600, 6, 12)
        assert len(settings.token.get_secret_value()) == 32
    assert len(get("persistentvolumeclaims")["items"]) == 3

    token = get("secret", "ctr-paramserver")["data"]
    kubernetes("helm", "upgrade", *release, "--set=image.tag=2,extraArgs={--fsync=always}")
    assert get("secret", "ctr-paramserver")["data"] == token
    resized = kubernetes("helm", "upgrade", *release, "--set=servers=4", check=False)
    assert "To reshard" in resized.stderr

    # Values from before there was `tls` are enough, and so are the rights to one namespace.
    kubernetes("helm", "upgrade", *release, "--set=tls=null")
    kubernetes(
        "kubectl",
        "-n",
        "jobs",
        "create",
        "role",
        "all",
        "--verb=*",
        "--resource=secrets,services,statefulsets",
    )
    kubernetes("kubectl", "-n", "jobs", "create", "rolebinding", "all", "--role=all", "--user=ann")
    secured = "--set=servers=1,tls.existingSecret=cert,serviceAccountName=saver"
    kubernetes("kubectl", "-n", "jobs", "create", "serviceaccount", "saver")
    kubernetes("helm", "install", "two", *release[1:], secured, "--kube-as-user=ann")
    until(lambda: len(get("pods", "-l", "app.kubernetes.io/instance=two")["items"]) == 1, 60)
    assert get("pod", "two-paramserver-0")["spec"]["serviceAccountName"] == "saver"
    assert get("secret", "ctr-paramserver")["data"] == token

    kubernetes("helm", "install", "ctr", CHART, values, "-n", "new", "--create-namespace")


def test_replicas_join_a_running_release_and_leave_its_servers_alone(kubernetes):
    def kubectl(*words):
        return kubernetes("kubectl", "-n", "serving", *words).stdout

    def get(*what):
        return json.loads(kubectl("get", *what, "-o", "json"))

    def selected(service):
        labels = get("service", service)["spec"]["selector"].items()
        pods = get("pods", "-l", ",".join(map("=".join, labels)))["items"]
        return [pod["spec"]["containers"][0]["name"] for pod in pods]

    kubectl("create", "namespace", "serving")
    kubectl("label", "ns", "serving", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "secret", "generic", "mine", "--from-literal=token=full")
    release = ["ctr", CHART, "-n", "serving"]
    values = "--set=image.repository=localhost/ps,token.existingSecret=mine,replicas=null"
    kubernetes("helm", "install", *release, values)
    before = get("statefulset", "ctr-paramserver")["spec"]
    released = {"app.kubernetes.io/name": "paramserver", "app.kubernetes.io/instance": "ctr"}
    assert before["selector"] == {"matchLabels": released}

    upgrade = ["helm", "upgrade", *release, "--reuse-values", "--set=replicas.count=3"]
    assert "replicas need the key read-token" in kubernetes(*upgrade, check=False).stderr
    kubectl("patch", "secret", "mine", "-p", '{"stringData": {"read-token": "reader"}}')
    assert kubernetes(*upgrade).stderr == ""
    until(lambda: len(get("pods")["items"]) == 5, 60)
    assert get("statefulset", "ctr-paramserver")["spec"] == before
    assert selected("ctr-paramserver") == selected("ctr-paramserver-peers") == ["server"] * 2
    assert selected("ctr-paramserver-replicas") == ["replica"] * 3


def render(*values):
    command = [needs_program("helm"), "template", "ctr", CHART, "-n", "jobs", "--kube-version=1.30"]
    values = ",".join(["image.repository=localhost/ps", *values])
    return subprocess.run([*command, f"--set={values}"], capture_output=True, text=True)


def test_a_render_without_a_cluster_is_the_same_each_time_or_is_refused():
    refusal = render()
    assert (refusal.returncode, refusal.stdout) == (1, "")
    assert "token.existingSecret" in refusal.stderr
    first, second = (render("token.existingSecret=mine").stdout for _ in range(2))
    assert first == second
    assert {each["kind"] for each in yaml.safe_load_all(first)} == {"Service", "StatefulSet"}


def test_with_tls_a_pod_serves_its_probes_and_is_trusted_by_its_peers(tmp_path):
    rendered = render("token.existingSecret=mine", "tls.existingSecret=cert").stdout
    (servers,) = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "StatefulSet")
    pod = servers["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (volume,) = (each for each in pod["volumes"] if "secret" in each)
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == volume["name"])
    assert volume["secret"] == {"secretName": "cert", "defaultMode": 0o440}

    # The Secret as cert-manager would fill it, for the names that the manual asks for.
    authority = trustme.CA()
    certificate = authority.issue_cert("*.ctr-paramserver-peers.jobs.svc.cluster.local")
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    given = {
        each["name"].removeprefix("PARAMSERVER_").lower(): each.get("value")
        for each in container["env"]
    }
    files = {
        name: given[name].replace(mount["mountPath"], str(tmp_path), 1)
        for name in ("tls_cert", "tls_key", "tls_ca")
    }
    with Server(token="secret", **files) as server:
        for peer in map(httpx.URL, given["peers"].split(",")):
            assert peer.scheme == "https"
            trust = ssl.create_default_context(cafile=files["tls_ca"])
            with socket.create_connection(("127.0.0.1", server.flags["port"])) as plain:
                trust.wrap_socket(plain, server_hostname=peer.host).close()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            asked = container[probe]["httpGet"]
            url = f"{asked['scheme']}://127.0.0.1:{server.flags['port']}{asked['path']}"
            # Like the kubelet, with no token and no check of the certificate.
            assert httpx.get(url, verify=False, trust_env=False).status_code == 200


def test_the_image_has_what_the_manuals_bucket_needs():
    extras = re.search(r'ARG EXTRAS="(.*)"', (ROOT / "Dockerfile").read_text())[1].split()[1::2]
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    installed = {re.match(r"[\w-]+", each)[0] for extra in extras for each in offered[extra]}
    (protocol,) = re.findall(r"checkpoints.url=(\w+)://", (ROOT / "docs" / "deploy.md").read_text())
    assert known_implementations[protocol]["class"].partition(".")[0] in installed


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
