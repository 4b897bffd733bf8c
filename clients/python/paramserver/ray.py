"""Servers on a Ray cluster. It needs the `ray` extra, and paramserver on every node."""

import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import _local
from ._client import Client
from ._old_pickles import restore_attributes
from .protocol.errors import Conflict, Error, InvalidInput
from .protocol.layout import Layout, copies_in
from .transport import resizing
from .transport.processes import free_port, server_folder, stop

__all__ = ["Cluster", "start"]

_RESTART_PAUSE_SECONDS = 0.5
_STOP_SECONDS = 60


class Cluster:
    """The servers that `start` began. As a context manager, it stops them on exit.

    It can be passed to Ray tasks and actors.

    Attributes:
        url: The URL of rank 0.
        peers: Every server's URL, by rank. With standbys, that of each rank's copy 0.
        token: The token that the servers require.
    """

    _standbys: Sequence[str] = ()  # Earlier pickles have none.
    _launcher: "_Launcher | None" = None

    def __init__(
        self, peers: list[str], token: str, supervisors: list[Any], standbys: Sequence[str] = ()
    ) -> None:
        self.peers = peers
        self._standbys = standbys
        self.url = peers[0]
        self.token = token
        self._supervisors = supervisors

    __setstate__ = restore_attributes

    def client(self, **options: Any) -> Client:
        """Make a client that has the cluster's URL and token.

        Args:
            **options: Other arguments of `Client`, such as `worker`.
        """
        urls = [self.url, self._standbys[0]] if self._standbys else self.url
        return Client(urls, token=self.token, **options)

    def resize(
        self, servers: int, *, nodes: Sequence[str] | None = None, timeout: float = 600
    ) -> None:
        """Add servers, or remove the last ones, while training goes on. It returns once done.

        Call it on the object that `start` gave, since new servers end with the calling process.
        After an error, the cluster still works, and it may be called again.

        Args:
            servers: The new number of servers. New ones get the flags and standbys of the others.
            nodes: As for `start`: rank r goes to node r, counting round. The default is the nodes
                used so far, and then any new ones, unless `start` was given `nodes`.
            timeout: The most seconds for which a dead server may hold it up.

        Raises:
            InvalidInput: `servers` is less than 1, one of `nodes` is not alive, or the cluster
                was stopped.
            Conflict: It cannot work, as for lack of memory. Nothing has moved.
            Error: A server did not start, or the move has stopped or is held up.
        """
        _check_count(servers)
        if (launcher := self._launcher) is None or not self._supervisors:
            raise InvalidInput("this cluster has been stopped; start a new one")
        before = len(launcher.entries)
        if servers > before:
            launcher.choose_nodes(nodes)
            self._supervisors += launcher.add(servers)
        target, has_begun = launcher.entries[:servers], False
        try:
            for _ in resizing.resize(copies_in(target[0]), self.token, target, timeout):
                has_begun = True
        except Conflict:
            if not has_begun:
                self._keep(launcher, before)
            raise
        self.peers = Layout(target).peers
        self._keep(launcher, servers)

    def _keep(self, launcher: "_Launcher", servers: int) -> None:
        count = servers * launcher.copies
        self._supervisors, others = self._supervisors[:count], self._supervisors[count:]
        del launcher.entries[servers:]
        _stop(others)

    def stop(self) -> None:
        """Stop the servers, and remove their data unless `data_dir` was given."""
        supervisors, self._supervisors = self._supervisors, []
        _stop(supervisors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start(
    servers: int,
    *,
    standbys: bool = False,
    nodes: Sequence[str] | None = None,
    token: str | None = None,
    data_dir: str | Path | None = None,
    **flags: object,
) -> Cluster:
    """Start servers on Ray's nodes, taken in turn, and return once all are ready.

    A server that dies is started again, at the same address and with its data. One whose node is
    lost is not. Ray is initialized if need be.

    Args:
        servers: The number of servers.
        standbys: Give each server a hot standby, on another node if there is one. Across machines,
            this needs the flag `coordinator`, such as `"http://etcd:2379/my-job"`.
        nodes: Ray's ids of the nodes to use. The default is all that have CPUs.
        token: The token to require. The default is a new one, since the servers listen on their
            nodes' addresses.
        data_dir: A path on every node, in which each server gets a folder. The default is a
            temporary one.
        **flags: Flags of `paramserver serve`, as in `max_memory="8GiB"`.

    Raises:
        InvalidInput: `servers` is less than 1, one of `nodes` is not alive, or standbys lack
            their `coordinator`.
        Error: A server did not start.

    Example:
        ```python
        import paramserver.ray

        with paramserver.ray.start(2) as cluster, cluster.client() as client:
            print(client.info()["peers"])
        ```
    """
    _check_count(servers)
    if not ray.is_initialized():
        ray.init()
    token = token or secrets.token_urlsafe(24)
    launcher = _Launcher(token, 2 if standbys else 1, nodes, data_dir, flags)
    supervisors = launcher.add(servers)
    layout = Layout(launcher.entries)
    cluster = Cluster(layout.peers, token, supervisors, layout.copies[0][1:])
    cluster._launcher = launcher
    return cluster


class _Launcher:
    """Starts servers, and remembers how, so that later ones are like the first."""

    def __init__(
        self,
        token: str,
        copies: int,
        nodes: Sequence[str] | None,
        data_dir: str | Path | None,
        flags: dict[str, object],
    ) -> None:
        self._token, self._data_dir, self._flags = token, data_dir, flags
        self.copies, self._nodes, self._takes_any_node = copies, _nodes(nodes), nodes is None
        self.entries: list[str] = []  # of --peers, for every rank that has processes

    def choose_nodes(self, wanted: Sequence[str] | None) -> None:
        if wanted is None and self._takes_any_node:
            alive = _nodes(None)
            wanted = [node for node in dict.fromkeys(self._nodes + alive) if node in alive]
        self._nodes = _nodes(self._nodes if wanted is None else wanted)

    def add(self, servers: int) -> list[Any]:
        """Start the ranks that are lacking. Gives their supervisors, by rank and then by copy."""
        flags, first, data_dir = dict(self._flags), len(self.entries), self._data_dir
        wanted = [(rank, copy) for rank in range(first, servers) for copy in range(self.copies)]
        placed = [_place(rank, copy, self._nodes) for rank, copy in wanted]
        if self.copies > 1 and not flags.get("coordinator"):
            machines = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
            if len({machines[node] for node in placed}) > 1:
                raise InvalidInput(
                    "standbys on several machines need etcd to decide who is primary; "
                    'give coordinator="http://etcd:2379/my-job"'
                )
        # A restarted actor has the same address only if it must stay on its node.
        strategies = [NodeAffinitySchedulingStrategy(node, False) for node in placed]
        find = ray.remote(num_cpus=0)(_find_address)
        addresses = ray.get(
            [find.options(scheduling_strategy=on).remote(not data_dir) for on in strategies]
        )
        scheme = "https" if flags.get("tls_cert") else "http"
        urls = [
            f"{scheme}://[{ip}]:{port}" if ":" in ip else f"{scheme}://{ip}:{port}"
            for ip, port, _ in addresses
        ]
        added = ["+".join(urls[n : n + self.copies]) for n in range(0, len(urls), self.copies)]
        flags["peers"] = ",".join([*self.entries, *added])
        if first:
            flags |= {"spare": True, "restore": None}
        if self.copies > 1:
            flags["coordinator"] = _coordinator(flags.get("coordinator"), data_dir, addresses[0][2])

        supervisor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3, max_concurrency=2)(
            _Supervisor
        )
        supervisors = []
        for (rank, copy), strategy, (host, port, temporary) in zip(
            wanted, strategies, addresses, strict=True
        ):
            own = {"host": host, "port": port, "rank": rank}
            own["copy"] = copy if self.copies > 1 else None
            own["data_dir"] = f"{temporary or data_dir}/{server_folder(rank, copy)}"
            on_its_node = supervisor.options(scheduling_strategy=strategy)
            supervisors.append(on_its_node.remote(self._token, flags | own, temporary))
        try:
            ray.get([each.ready.remote() for each in supervisors])
        except BaseException as error:
            _stop(supervisors)
            cause = getattr(error, "cause", None)
            raise cause if isinstance(cause, Error) else error from None
        self.entries += added
        return supervisors


def _stop(supervisors: list[Any]) -> None:
    # One's folder may hold the coordinator, which the others use until they have stopped.
    for step in ("stop", "remove_temporary"):
        for done in [getattr(supervisor, step).remote() for supervisor in supervisors]:
            with suppress(RayError):  # Its node may be gone.
                ray.get(done, timeout=_STOP_SECONDS)
    for supervisor in supervisors:
        ray.kill(supervisor)


def _check_count(servers: int) -> None:
    if servers < 1:
        raise InvalidInput(f"servers must be 1 or more, not {servers}")


def _nodes(wanted: Sequence[str] | None) -> list[str]:
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if wanted is None:
        return sorted([node for node in alive if alive[node].get("CPU")] or alive)
    if not wanted or not alive.keys() >= set(wanted):
        raise InvalidInput(f"nodes must be some of the ids of the live ones: {', '.join(alive)}")
    return list(wanted)


def _place(rank: int, copy: int, nodes: list[str]) -> str:
    """It does not depend on the number of servers, so a start after a resize finds the data."""
    own = nodes[rank % len(nodes)]
    opposite = (rank + len(nodes) // 2) % len(nodes)
    others = [node for node in nodes[opposite:] + nodes[:opposite] if node != own]
    return others[0] if copy and others else own


def _coordinator(given: object, data_dir: str | Path | None, temporary: str | None) -> str:
    if not given:
        return f"{temporary or data_dir}/coordinator"
    if data_dir or str(given).startswith("kubernetes"):
        return str(given)
    # An earlier job's record would have the servers wait for data that is gone.
    return f"{str(given).rstrip('/')}/{secrets.token_hex(8)}"


def _find_address(needs_folder: bool) -> tuple[str, int, str | None]:
    host = ray.util.get_node_ip_address()
    folder = tempfile.mkdtemp(prefix="paramserver-") if needs_folder else None
    return host, free_port(host), folder


class _Supervisor:
    """An actor that keeps one server running. The server ends when the actor does."""

    def __init__(self, token: str, flags: dict[str, object], temporary: str | None) -> None:
        self._token, self._flags, self._temporary = token, flags, temporary
        self._first_start: Future[None] = Future()
        self._stopping = threading.Event()
        self._launching = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._keep_running, daemon=True).start()

    def ready(self) -> None:
        self._first_start.result()

    def stop(self) -> None:
        with self._launching:
            self._stopping.set()
        if self._server is not None:
            stop(self._server)

    def remove_temporary(self) -> None:
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _keep_running(self) -> None:
        while True:
            with self._launching:
                if self._stopping.is_set():
                    return
                self._server = server = _local.launch("serve", self._token, self._flags)
            assert server.stdout is not None
            if server.stdout.readline() and not self._first_start.done():
                self._first_start.set_result(None)
            status = server.wait()
            if not self._first_start.done():
                exited = f"server {self._flags['rank']} exited with status {status}"
                self._first_start.set_exception(Error(f"{exited}; Ray's log has its message"))
            self._stopping.wait(_RESTART_PAUSE_SECONDS)
