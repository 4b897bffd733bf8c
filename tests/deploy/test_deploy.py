"""The Helm chart against a real API server, and the Compose file. No container is run here."""

import base64
import json
import re
import socket
import ssl
import subprocess
import tomllib

import httpx
import pytest
import trustme
import yaml
from fsspec.registry import known_implementations

from paramserver.app.settings import Settings
from paramserver.protocol.layout import Share

from ..helpers import ROOT, Server, needs_program, until
from .control_plane import ControlPlane
from .copies import Copies

CHART = ROOT / "deploy" / "helm" / "paramserver"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.start()
        controllers = "statefulset,deployment,replicaset,serviceaccount,disruption"
        binder = "persistentvolume-binder --pvclaimbinder-sync-period=1s"
        plane.add(
            "kube-controller-manager", f"--controllers={controllers},{binder} --kube-api-qps=200"
        )
        yield plane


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
        assert (settings.share, settings.checkpoint_location) == (Share(rank, 3), "/checkpoints")
        timer = settings.checkpoint_every, settings.full_every, settings.keep_checkpoints
        assert timer == (600, 6, 12)
        assert len(settings.token.get_secret_value()) == 32
    assert len(get("persistentvolumeclaims")["items"]) == 3

    token = get("secret", "ctr-paramserver")["data"]
    kubernetes("helm", "upgrade", *release, "--set=image.tag=2,extraArgs={--fsync=always}")
    assert get("secret", "ctr-paramserver")["data"] == token
    resized = kubernetes("helm", "upgrade", *release, "--set=servers=4", check=False)
    assert "resizedTo=4" in resized.stderr
    template = get("statefulset", "ctr-paramserver")["spec"]["template"]
    same = [*release, "--reuse-values"]
    notes = kubernetes("helm", "upgrade", *same, "--set=spares=1").stdout
    assert re.search(r"paramserver resize (\S+)", notes)[1].split(",")[3:] == [
        "http://ctr-paramserver-3.ctr-paramserver-peers.jobs.svc.cluster.local:8000"
    ]
    grown = get("statefulset", "ctr-paramserver")["spec"]
    assert (grown["replicas"], grown["template"]) == (4, template)
    assert (
        "resizedTo=3" in kubernetes("helm", "upgrade", *same, "--set=spares=0", check=False).stderr
    )
    kubernetes("helm", "upgrade", *same, "--set=spares=0,resizedTo=3")
    paired = kubernetes("helm", "upgrade", *release, "--set=standbys.enabled=true", check=False)
    assert "new, empty volumes" in paired.stderr

    # Values from before there was `tls` are enough, and so are the rights to one namespace.
    kubernetes("helm", "upgrade", *release, "--set=tls=null,standbys=null")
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


class Paired:
    """A release of two ranks with standbys, in a namespace of its own."""

    def __init__(self, kubernetes, namespace):
        self.kubernetes, self.http, self.namespace = kubernetes, kubernetes.http, namespace
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.http.post(
            "/api/v1/namespaces", json={"metadata": {"name": namespace, "labels": labels}}
        )
        assert self.helm("install").stderr == ""
        until(lambda: len(self.pods()) == 4, 60)

    def helm(self, command, *more, check=True):
        values = "--set=image.repository=localhost/ps,standbys.enabled=true"
        arguments = command, "ctr", CHART, "-n", self.namespace, values, *more
        return self.kubernetes("helm", *arguments, check=check)

    def path(self, rest, group="api/v1"):
        return f"/{group}/namespaces/{self.namespace}/{rest}"

    def get(self, *where):
        return self.http.get(self.path(*where)).raise_for_status().json()

    def pods(self):
        """By RANK-COPY."""
        return {pod["metadata"]["name"][-3:]: pod for pod in self.get("pods")["items"]}

    def report(self, pod, is_ready):
        """As a kubelet would."""
        ready = {
            "type": "Ready",
            "status": str(is_ready),
            "lastTransitionTime": "2020-01-01T00:00:00Z",
        }
        self.http.patch(
            self.path(f"pods/ctr-paramserver-{pod}/status"),
            json={"status": {"phase": "Running", "conditions": [ready]}},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()

    def may_evict(self, pod):
        name = f"ctr-paramserver-{pod}"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        reply = self.http.post(self.path(f"pods/{name}/eviction?dryRun=All"), json=eviction)
        assert reply.status_code in (201, 429), reply.text
        return reply.is_success


def test_a_pair_fails_over_under_the_charts_role_and_an_upgrade_keeps_its_record(
    kubernetes, tmp_path
):
    release = Paired(kubernetes, "pairs")
    pods = release.pods()
    token = base64.b64decode(release.get("secrets/ctr-paramserver")["data"]["token"]).decode()
    described = []
    for pod in pods.values():
        spec = pod["spec"]
        assert spec["automountServiceAccountToken"]
        own = kubernetes.mount_account("pairs", spec["serviceAccountName"], tmp_path / "account")
        given = {each["name"]: each.get("value", "") for each in spec["containers"][0]["env"]}
        own |= given | {"PARAMSERVER_TOKEN": token}
        own["PARAMSERVER_COPY"] = pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"]
        assert "PARAMSERVER_COPY" in given
        url = f"http://{spec['hostname']}.{spec['subdomain']}.pairs.svc.cluster.local:8000"
        described.append((url, own))

    def record():
        lease = release.get("leases/ctr-paramserver-0", "apis/coordination.k8s.io/v1")
        return json.loads(lease["metadata"]["annotations"]["paramserver/record"])

    with Copies(described, tmp_path) as copies:
        copies.lose_the_lead(token)
        before = record()
        assert before["primary"] == 1
        release.helm("upgrade", "--set=image.tag=2")
        assert record() == before

    account = "--as=system:serviceaccount:pairs:ctr-paramserver"
    rights = kubernetes("kubectl", "auth", "can-i", "--list", "-n", "pairs", account).stdout
    granted = [line for line in rights.splitlines()[1:] if not re.match(" |selfsubject", line)]
    assert [" ".join(line.split()) for line in granted] == [
        f"leases.coordination.k8s.io [] [ctr-paramserver-{rank}] [get patch]" for rank in (0, 1)
    ]
    assert "resizedTo=" in release.helm("upgrade", "--set=servers=3", check=False).stderr
    refused = release.helm("upgrade", "--set=standbys.enabled=false", check=False)
    assert "new, empty volumes" in refused.stderr


def test_neither_a_drain_nor_an_upgrade_nor_one_node_takes_both_copies(kubernetes):
    release = Paired(kubernetes, "careful")
    for pod in release.pods():
        release.report(pod, pod != "0-1")
    until(lambda: release.may_evict("1-0") and release.may_evict("1-1"))
    assert not release.may_evict("0-0")
    release.report("0-1", True)
    until(lambda: release.may_evict("0-0"))

    def upgraded():
        images = {
            name: pod["spec"]["containers"][0]["image"] for name, pod in release.pods().items()
        }
        return {name for name, image in images.items() if image.endswith(":2")}

    release.helm("upgrade", "--set=image.tag=2,nodeSelector.job=careful")
    until(lambda: upgraded() == {"0-1", "1-1"})
    release.report("1-1", True)
    until(lambda: upgraded() == {"0-1", "1-1", "1-0"})
    assert release.pods()["0-0"]["status"]["phase"] == "Running"
    release.report("0-1", True)
    until(lambda: len(upgraded()) == 4)

    def add_node(name):
        labels = {"kubernetes.io/hostname": name, "job": "careful"}
        room = {"cpu": "16", "memory": "64Gi", "pods": "9"}
        node = {"metadata": {"name": name, "labels": labels}, "status": {"allocatable": room}}
        kubernetes.http.post("/api/v1/nodes", json=node).raise_for_status()
        kubernetes("kubectl", "taint", "node", name, "node.kubernetes.io/not-ready-")

    def placed():
        return sorted(
            (name[0], pod["spec"].get("nodeName", "")) for name, pod in release.pods().items()
        )

    for pod in release.pods():
        claim = {"namespace": "careful", "name": f"data-ctr-paramserver-{pod}"}
        volume = {"capacity": {"storage": "16Gi"}, "accessModes": ["ReadWriteOnce"]}
        volume |= {"claimRef": claim, "hostPath": {"path": "/unused"}}
        kubernetes.http.post(
            "/api/v1/persistentvolumes", json={"metadata": {"name": pod}, "spec": volume}
        ).raise_for_status()
    add_node("a")
    until(
        lambda: all(
            each["status"]["phase"] == "Bound"
            for each in release.get("persistentvolumeclaims")["items"]
        )
    )
    kubernetes.add("kube-scheduler")
    until(lambda: json.dumps(release.pods()).count("didn't match pod anti-affinity") == 2)
    assert placed() == [("0", ""), ("0", "a"), ("1", ""), ("1", "a")]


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


def test_standbys_can_use_an_existing_account_and_share_a_node():
    values = "token.existingSecret=mine", "standbys.enabled=true", "servers=1"
    rendered = render(
        *values, "serviceAccountName=saver", "standbys.topologyKey=", "replicas.count=1"
    )
    made = {each["kind"]: each for each in yaml.safe_load_all(rendered.stdout)}
    server, replica = (
        made[kind]["spec"]["template"]["spec"] for kind in ("StatefulSet", "Deployment")
    )
    assert "ServiceAccount" not in made
    assert server["serviceAccountName"] == made["RoleBinding"]["subjects"][0]["name"] == "saver"
    assert "affinity" not in server
    assert replica["automountServiceAccountToken"] is False
    source = "http://ctr-paramserver-0-0.ctr-paramserver-peers.jobs.svc.cluster.local:8000"
    assert replica["containers"][0]["env"][0] == {"name": "PARAMSERVER_FOLLOW", "value": source}
    assert "need checkpoints.url" in render(*values, "checkpoints.every=1h").stderr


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
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    (protocol,) = set(re.findall(r"checkpoints.url=(\w+)://", manual))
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
        assert settings.share == Share(rank, 2)
        mounted = {volume["target"] for volume in service["volumes"]}
        assert mounted == {str(settings.data_dir), settings.checkpoint_location}
        assert service["build"]["context"] == str(ROOT)
