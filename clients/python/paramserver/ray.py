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
from .protocol.errors import Error, InvalidInput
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

    def stop(self) -> None:
        """Stop the servers, and remove their data unless `data_dir` was given."""
        supervisors, self._supervisors = self._supervisors, []
        # One's folder may hold the coordinator, which the others use until they have stopped.
        for step in ("stop", "remove_temporary"):
            for done in [getattr(supervisor, step).remote() for supervisor in supervisors]:
                with suppress(RayError):  # Its node may be gone.
                    ray.get(done, timeout=_STOP_SECONDS)
        for supervisor in supervisors:
            ray.kill(supervisor)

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
    if servers < 1:
        raise InvalidInput(f"servers must be 1 or more, not {servers}")
    if not ray.is_initialized():
        ray.init()
    placed = _place(servers, standbys, _nodes(nodes))
    if standbys and not flags.get("coordinator"):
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
    token = token or secrets.token_urlsafe(24)
    flags["peers"] = ",".join("+".join(urls[rank::servers]) for rank in range(servers))
    if standbys:
        flags["coordinator"] = _coordinator(flags.get("coordinator"), data_dir, addresses[0][2])

    supervisor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3, max_concurrency=2)(
        _Supervisor
    )
    supervisors = []
    for number, (strategy, (host, port, temporary)) in enumerate(
        zip(strategies, addresses, strict=True)
    ):
        copy, rank = divmod(number, servers)
        own = {"host": host, "port": port, "rank": rank, "copy": copy if standbys else None}
        own["data_dir"] = f"{temporary or data_dir}/{server_folder(rank, copy)}"
        supervisors.append(
            supervisor.options(scheduling_strategy=strategy).remote(token, flags | own, temporary)
        )
    cluster = Cluster(urls[:servers], token, supervisors, urls[servers:])
    try:
        ray.get([each.ready.remote() for each in supervisors])
    except BaseException as error:
        cluster.stop()
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, Error) else error from None
    return cluster


def _nodes(wanted: Sequence[str] | None) -> list[str]:
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if wanted is None:
        return sorted([node for node in alive if alive[node].get("CPU")] or alive)
    if not wanted or not alive.keys() >= set(wanted):
        raise InvalidInput(f"nodes must be some of the ids of the live ones: {', '.join(alive)}")
    return list(wanted)


def _place(servers: int, standbys: bool, nodes: list[str]) -> list[str]:
    """The node of each rank's copy 0, and then of each rank's copy 1."""
    placed = [nodes[rank % len(nodes)] for rank in range(servers)]
    for own in list(placed) if standbys else ():
        others = [node for node in nodes if node != own] or [own]
        placed.append(min(others, key=placed.count))
    return placed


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
