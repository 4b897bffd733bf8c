"""Growing and shrinking a release as the guide says, with its pods as processes on loopback."""

import os
import re
from contextlib import ExitStack

import httpx
import pytest
import yaml

import paramserver as ps

from ..forking import Forked
from ..helpers import SUM, ZEROS, Server, run, until
from .test_deploy import render

IDS, TOKEN = range(60), "secret"
POD_URL = re.compile(r"http://ctr-paramserver-([0-9-]+)\.[a-z.-]+:8000")


class Release(ExitStack):
    """Does the work of the StatefulSet controller and the kubelets."""

    def __init__(self, folder, *values):
        super().__init__()
        self.folder, self.values = folder, values
        self.servers, self.running = {}, {}  # by the end of the pod's name
        self.callback(lambda: [self.servers[name].kill() for name in self.running])

    def server(self, name):
        return self.servers.setdefault(name, Server())

    def upgrade(self, *values):
        """Gives the pods that were started, or started again."""
        rendered = render("token.existingSecret=mine", *self.values, *values).stdout
        self.objects = list(filter(None, yaml.safe_load_all(rendered)))
        wanted = {}
        for each in self.of_kind("StatefulSet"):
            (container,) = each["spec"]["template"]["spec"]["containers"]
            self.probe = container["readinessProbe"]["httpGet"]["path"]
            for index in range(each["spec"]["replicas"]):
                name = f"{each['metadata']['name']}-{index}".removeprefix("ctr-paramserver-")
                wanted[name] = self._variables(container, name, index)
        for name in self.running.keys() - wanted.keys():
            self.servers[name].kill()
        changed = [name for name in wanted if wanted[name] != self.running.get(name)]
        for name in changed:
            server = self.server(name)
            if name in self.running:
                server.kill()
            server.process = Forked(server.arguments(), dict(os.environ) | wanted[name])
        self.running = wanted
        for name in changed:
            self.servers[name].ready()
        return changed

    def of_kind(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def _variables(self, container, name, index):
        own = {}
        for each in container["env"]:
            if "value" in each or "fieldRef" in each["valueFrom"]:
                own[each["name"]] = each.get("value", str(index))
        del own["NUMBA_CACHE_DIR"]
        own["PARAMSERVER_PEERS"] = POD_URL.sub(
            lambda found: self.server(found[1]).url, own["PARAMSERVER_PEERS"]
        )
        if "PARAMSERVER_COORDINATOR" in own:  # test_deploy.py has the Leases themselves.
            own["PARAMSERVER_COORDINATOR"] = str(self.folder / "coordinator")
        return own | {
            "PARAMSERVER_TOKEN": TOKEN,
            "PARAMSERVER_DATA_DIR": str(self.folder / name),
            "PARAMSERVER_CHECKPOINT_DIR": str(self.folder / "checkpoints"),
        }

    def ready(self):
        urls = {name: self.servers[name].url + self.probe for name in self.running}
        return [name for name, url in urls.items() if httpx.get(url).is_success]


@pytest.mark.parametrize("pods", [[["0"], ["1"]], [["0-0", "0-1"], ["1-0", "1-1"]]])
def test_a_release_grows_and_shrinks(tmp_path, pods):
    first, added = pods
    with Release(tmp_path, f"standbys.enabled={len(first) > 1}".lower()) as release:

        def resize(ranks):
            peers = ",".join("+".join(release.server(name).url for name in each) for each in ranks)
            done = run("resize", peers, "--url", url, "--token", TOKEN)
            assert done.returncode == 0, done.stderr
            until(lambda: release.ready() == [name for each in ranks for name in each])

        release.upgrade("servers=1")
        url = release.server(first[0]).url
        client = release.enter_context(ps.Client(url, token=TOKEN, direct=False))
        rows = client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
        rows.push(IDS, [[1]] * len(IDS))

        assert release.upgrade("servers=1", "spares=1") == added
        until(lambda: release.ready() == first)
        if len(first) > 1:
            names = ["ctr-paramserver-0", "ctr-paramserver-1"]
            assert release.of_kind("Role")[0]["rules"][0]["resourceNames"] == names
            for kind in ("Lease", "PodDisruptionBudget"):
                assert [each["metadata"]["name"] for each in release.of_kind(kind)] == names
        resize(pods)
        assert release.upgrade("servers=2") == first + added
        rows.push(IDS, [[1]] * len(IDS))
        assert all(share["rows"] for share in rows.stats()["servers"])

        resize([first])
        release.upgrade("servers=1")
        assert rows.pull(IDS).tolist() == [[2]] * len(IDS)
