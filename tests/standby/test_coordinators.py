"""One contract, kept by a real directory, a real etcd and a real Kubernetes API server."""

import asyncio
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

from paramserver.app.settings import Settings
from paramserver.app.standby.coordinators import open_coordinator
from paramserver.app.standby.coordinators.base import Unreachable
from paramserver.transport.processes import free_port

from ..deploy.control_plane import ControlPlane, Etcd
from ..helpers import needs_program, until

PEERS = ",".join(f"http://127.0.0.1:{rank}1+http://localhost:{rank}2" for rank in (1, 2))
LEASES = "/apis/coordination.k8s.io/v1/namespaces/jobs/leases"
RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/jobs"


class Opened:
    """A coordinator with an event loop of its own, as each copy has."""

    def __init__(self, where, rank=0, peers=PEERS, **flags):
        place = {"peers": peers, "rank": rank, "copy_": 0, "data_dir": "unused"}
        self.coordinator = open_coordinator(Settings(coordinator=str(where), **place, **flags))
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def read(self):
        return self._runner.run(self.coordinator.read())

    def swap(self, version, text):
        return self._runner.run(self.coordinator.swap(version, text))

    def put(self, text):
        assert self.swap(self.read().version, text)

    def answers(self):
        try:
            return self.read()
        except Unreachable:
            return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.run(self.coordinator.close())
        self._runner.close()


@pytest.fixture(autouse=True)
def outside_any_pod(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        etcd.start()
        yield etcd


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.start()
        plane("kubectl", "create", "namespace", "jobs")
        yield plane


@pytest.fixture
def kubernetes(plane, name, tmp_path, monkeypatch):
    """As in a pod that may get and patch the Leases NAME-0 to NAME-2, of which two exist."""

    def create(path, called=name, **rest):
        plane.http.post(path, json={"metadata": {"name": called}, **rest}).raise_for_status()

    leases = [f"{name}-{rank}" for rank in range(3)]
    for lease in leases[:2]:
        create(LEASES, lease)
    rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
    create("/api/v1/namespaces/jobs/serviceaccounts")
    create(f"{RBAC}/roles", rules=[rule | {"verbs": ["get", "patch"], "resourceNames": leases}])
    create(
        f"{RBAC}/rolebindings",
        roleRef={"kind": "Role", "name": name},
        subjects=[{"kind": "ServiceAccount", "name": name}],
    )
    for variable, value in plane.mount_account("jobs", name, tmp_path / "account").items():
        monkeypatch.setenv(variable, value)
    with Opened(where := f"kubernetes://jobs/{name}") as first:
        until(first.answers)  # A new role takes a moment to apply.
    return where


@pytest.fixture(params=["directory", "etcd", "kubernetes"])
def where(request, name, tmp_path):
    if request.param == "directory":
        return str(tmp_path / "not there yet" / name)
    found = request.getfixturevalue(request.param)
    return f"{found.url}/jobs/{name}" if request.param == "etcd" else found


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_a_swap_succeeds_only_from_the_latest_version(where, monkeypatch):
    for proxy in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(proxy, f"http://127.0.0.1:{free_port()}")
    with Opened(where) as one, Opened(where) as other, Opened(where, rank=1) as next_rank:
        seen = [one.read()]
        assert seen[0].text is None
        for text in ('{"job": "é"}', "b", "b", '{"job": "é"}'):
            assert one.swap(seen[-1].version, text)
            assert not any(other.swap(old.version, "late") for old in seen)
            seen.append(other.read())
            assert seen[-1].text == text
        assert next_rank.read().text is None


def test_of_racing_swaps_exactly_one_wins(where):
    def race(number):
        wins = []
        with Opened(where) as own:
            for _ in range(10):
                version = own.read().version
                together.wait(30)
                wins.append(own.swap(version, str(number)))
                together.wait(30)
                assert (own.read().text == str(number)) == wins[-1]
        return wins

    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert [sum(wins) for wins in zip(*pool.map(race, range(4)), strict=True)] == [1] * 10


def test_reads_among_swaps_lose_no_count(where):
    def count(_):
        with Opened(where) as own:
            for _ in range(10):
                while not own.swap((now := own.read()).version, str(int(now.text or 0) + 1)):
                    pass

    with ThreadPoolExecutor(3) as pool, Opened(where) as reader:
        list(pool.map(count, range(3)))
        assert reader.read().text == "30"


def test_the_command_in_messages_forgets_one_ranks_record(where, request):
    with Opened(where) as one, Opened(where, rank=1) as other:
        one.put("a")
        other.put("b")
        before = one.read()
        program, *arguments = shlex.split(one.coordinator.how_to_forget)
        if program == "kubectl":
            request.getfixturevalue("plane")(program, *arguments)
        else:
            subprocess.run([needs_program(program), *arguments], check=True, capture_output=True)
        assert (one.read().text, other.read().text) == (None, "b")
        assert not one.swap(before.version, "late")
        one.put("again")


@pytest.mark.parametrize("where", ["etcd", "kubernetes"], indirect=True)
def test_an_outage_is_named_and_then_over(where, request):
    system = request.getfixturevalue("etcd" if where.startswith("http") else "plane")
    with Opened(where) as one:
        one.put("a")
        with frozen(system.process), pytest.raises(Unreachable, match=r"(etcd|Lease) .*no answer"):
            one.read()
        until(one.answers)
        one.put("b")


def test_a_copy_that_hangs_in_a_swap_neither_blocks_the_other_nor_wins_later(tmp_path, monkeypatch):
    def hang(*arguments):
        monkeypatch.undo()
        thaw.wait(30)
        return Path.rename(*arguments)

    thaw = threading.Event()
    with Opened(tmp_path) as one, Opened(tmp_path) as other:
        one.put("a")
        monkeypatch.setattr(Path, "rename", hang)
        with pytest.raises(Unreachable, match="no answer"):
            one.put("late")
        other.put("b")
        other.put("c")
        thaw.set()
        until(lambda: len(list(tmp_path.glob("rank-0/*"))) == 2)
        assert one.read().text == "c"
        next(tmp_path.glob("rank-0/*.json")).unlink()
        with pytest.raises(Unreachable, match=r"damaged.*rm -r"):
            one.read()


def test_a_version_from_before_etcd_lost_its_data_is_stale(tmp_path):
    with Etcd(tmp_path) as etcd, Opened(f"{etcd.url}/job") as one:
        etcd.start()
        one.put("old")
        old = one.read()
        etcd.close()
        with pytest.raises(Unreachable, match=etcd.url):
            one.swap(old.version, "late")
        shutil.rmtree(tmp_path / "store")
        etcd.start()
        one.put("new")
        assert not one.swap(old.version, "late")


def test_members_of_etcd_that_are_down_or_silent_are_passed_over(etcd, name, tmp_path):
    with Opened(f"http://127.0.0.1:{free_port()},{etcd.address}/{name}") as one:
        one.put("a")
    with Etcd(tmp_path) as silent, Opened(f"{silent.url},{etcd.address}/{name}") as one:
        silent.start()
        with frozen(silent.process):
            assert one.answers() is None
            assert one.read().text == "a"


def test_another_server_is_not_taken_for_an_empty_etcd(url):
    with Opened(f"{url}/job") as one, pytest.raises(Unreachable, match=r"unexpected reply .*404"):
        one.read()


def test_etcd_with_tls_and_a_password(tmp_path):
    authority, ca, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    trust = ssl.create_default_context(cafile=ca)
    trust.load_cert_chain(own)
    tls = {"tls_ca": ca, "tls_cert": own}

    def ask(action, **body):
        return http.post(f"{etcd.url}/v3/auth/{action}", json=body).raise_for_status().json()

    def refusal(login, **flags):
        with Opened(f"https://{login}{etcd.address}/job", **flags) as one:
            with pytest.raises(Unreachable) as raised:
                one.read()
            assert "s3c" not in str(raised.value) + one.coordinator.how_to_forget
        return str(raised.value)

    with Etcd(tmp_path, "https") as etcd, httpx.Client(verify=trust, trust_env=False) as http:
        etcd.start(
            f"--cert-file={own} --key-file={own} --trusted-ca-file={ca} --bcrypt-cost=4", trust
        )
        for user in ("root", "job"):
            ask("user/add", name=user, password="s3c/r@t")
            ask("role/add", name=user)
            ask("user/grant", user=user, role=user)
        start, end = (b64encode(key).decode() for key in (b"/job/", b"/job0"))
        ask("role/grant", name="job", perm={"permType": 2, "key": start, "range_end": end})
        ask("enable")
        assert "certificate verify failed" in refusal("job:s3c%2Fr%40t@")
        assert "authentication failed" in refusal("job:s3cwrong@", **tls)
        assert "user name is empty" in refusal("", **tls)
        with Opened(f"https://job:s3c%2Fr%40t@{etcd.address}/job", **tls) as one:
            one.put("a")
            # This ends the user's tokens, as five idle minutes would.
            login = ask("authenticate", name="root", password="s3c/r@t")
            http.headers["authorization"] = login["token"]
            ask("user/changepw", name="job", password="s3c/r@t")
            one.put("b")


def test_kubernetes_reads_the_token_anew_and_says_why_it_refuses(kubernetes, plane, name, tmp_path):
    with Opened(kubernetes) as one:
        one.put("a")
        (tmp_path / "account" / "token").write_text("expired")
        with pytest.raises(Unreachable, match="Unauthorized"):
            one.read()
        plane.mount_account("jobs", name, tmp_path / "account")
        assert one.read().text == "a"
    with Opened("kubernetes://jobs/other") as one, pytest.raises(Unreachable, match="cannot get"):
        one.read()
    third = {"rank": 2, "peers": f"{PEERS},http://localhost:31+http://localhost:32"}
    with Opened(kubernetes, **third) as one, pytest.raises(Unreachable, match="does not exist"):
        one.swap("1", "a")
    with Opened(f"kubernetes:///{name}") as one:
        assert one.read().text == "a"
    with Opened("kubernetes", peers=f"http://{name}-0.peers:1+http://other.peers:1") as one:
        assert one.read().text == "a"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("http://u:s3cret@localhost:2379", "own prefix"),
        ("http://u:s3cret/x@localhost/job", "percent-encoded"),
        ("http://s3cret@localhost/job", "both a user and a password"),
        ("http://localhost:99999/job", "port must be"),
        ("http://localhost:1,http://localhost:2/job", "a:2379,b:2379"),
        ("http://[1]/job", "no host name"),
        ("etcd://u:s3cret@localhost/job", "give an etcd URL"),
        ("kubernetes://jobs", "NAMESPACE/PREFIX"),
        ("kubernetes://jobs/Big", "lower-case"),
        ("kubernetes", "no pod's name"),
        ("kubernetes://jobs/ctr", "only in a pod"),
        (f"{__file__}/folder", "cannot make the directory"),
    ],
)
def test_a_bad_value_is_explained_without_its_password(value, message):
    with pytest.raises(ValueError, match=message) as raised:
        Opened(value)
    assert "s3cret" not in str(raised.value)


def test_a_directory_is_refused_for_copies_on_two_machines(tmp_path):
    with pytest.raises(ValueError, match="only copies on one machine, not a and b"):
        Opened(tmp_path, peers="http://a:1+http://b:1")
