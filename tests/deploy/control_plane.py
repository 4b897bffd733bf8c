"""A real etcd, and a real Kubernetes control plane with no nodes, on loopback."""

import json
import os
import subprocess
from contextlib import ExitStack, suppress

import httpx

from paramserver.transport.processes import free_port

from ..helpers import needs_program, until


class Programs(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def launch(self, program, flags):
        with (self.folder / f"{program}.log").open("a") as log:
            command = [needs_program(program), *flags.split()]
            process = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        self.callback(process.kill)
        return process


class Etcd(Programs):
    def __init__(self, folder, scheme="http"):
        super().__init__(folder)
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"{scheme}://{self.address}"

    def start(self, flags="", verify=False):
        gossip = f"http://127.0.0.1:{free_port()}"
        self.process = self.launch(
            "etcd",
            f"--data-dir={self.folder}/store --listen-client-urls={self.url} --unsafe-no-fsync "
            f"--advertise-client-urls={self.url} --listen-peer-urls={gossip} "
            f"--initial-advertise-peer-urls={gossip} --initial-cluster=default={gossip} "
            f"--heartbeat-interval=10 --election-timeout=100 {flags}",
        )

        def is_healthy():
            with suppress(httpx.TransportError):
                return http.get(f"{self.url}/health").is_success

        with httpx.Client(verify=verify, trust_env=False) as http:
            until(is_healthy)


class ControlPlane(Programs):
    """Call it to run helm or kubectl as the administrator."""

    def start(self):
        folder, self.port = self.folder, free_port()
        self.key, self.config = folder / "key.pem", folder / "config"
        store = self.enter_context(Etcd(folder))
        store.start()
        subprocess.run(
            [needs_program("openssl"), "genrsa", "-out", self.key], check=True, capture_output=True
        )
        (folder / "tokens").write_text("secret,admin,1,system:masters\n")
        api = {"server": f"https://127.0.0.1:{self.port}", "insecure-skip-tls-verify": True}
        self.config.touch(0o600)
        self.config.write_text(
            json.dumps({
                "clusters": [{"name": "test", "cluster": api}],
                "users": [{"name": "test", "user": {"token": "secret"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            })
        )  # fmt: skip
        self.process = self.launch(
            "kube-apiserver",
            f"--etcd-servers={store.url} --bind-address=127.0.0.1 --secure-port={self.port} "
            f"--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={folder} "
            f"--token-auth-file={folder}/tokens --service-account-issuer=test "
            f"--service-account-key-file={self.key} --service-account-signing-key-file={self.key} "
            "--service-cluster-ip-range=10.0.0.0/24 --authorization-mode=RBAC",
        )
        admin = {"authorization": "Bearer secret"}
        self.http = self.enter_context(
            httpx.Client(base_url=api["server"], headers=admin, verify=False, trust_env=False)
        )

        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        until(is_ready, 90)

    def add(self, program, flags=""):
        common = f"--kubeconfig={self.config} --secure-port=0 --leader-elect=false"
        return self.launch(program, f"{common} {flags}")

    def __call__(self, program, *arguments, check=True):
        command = [needs_program(program), *map(str, arguments)]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "KUBECONFIG": str(self.config)}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)
        assert not check or done.returncode == 0, done.stderr
        return done

    def mount_account(self, namespace, account, folder):
        """Write what a kubelet would for a pod of this account. Gives the pod's variables."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        granted = self.http.post(path, json={"spec": {}}).raise_for_status()
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(granted.json()["status"]["token"])
        (folder / "namespace").write_text(namespace)
        (folder / "ca.crt").write_bytes((self.folder / "apiserver.crt").read_bytes())
        return {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.port),
            "PARAMSERVER_SERVICE_ACCOUNT_DIR": str(folder),
        }
