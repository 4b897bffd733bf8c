import itertools
import os

import httpx
import hypothesis
import pytest

import paramserver as ps
from paramserver import _local
from paramserver.app.resources import usable_cpus
from paramserver.transport.processes import as_arguments

from .forking import Forked
from .helpers import needs_module, needs_program

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The tests keep every core busy, and threads that spin for their turn would only add to that.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

# These start first, so that no core is left idle while the last of them runs.
SLOWEST_FILES = [
    "test_ray.py",
    "test_tutorial.py",
    "test_dashboard.py",
    "test_change_sequences.py",
    "test_examples.py",
    "test_foreign_http.py",
    "test_memory.py",
    "test_mixed_versions.py",
    "test_saves_under_load.py",
    "test_docs.py",
    "test_deepfm_resume.py",
    "test_two_towers.py",
    "test_lightning_resume.py",
    "test_state_machine.py",
    "test_failover.py",
    "test_resize_runs.py",
    "test_pair.py",
    "test_clients.py",
    "test_modules.py",
    "test_reading.py",
    "test_site.py",
    "test_cluster_faults.py",
    "test_recovery.py",
    "test_ddp_amp.py",
    "test_retries.py",
    "test_torch.py",
    "test_idiom_sequences.py",
    "test_groups.py",
    "test_joins.py",
    "test_narrow_rows.py",
    "test_kernel_cache.py",
    "test_runs.py",
    "test_openapi.py",
    "test_checkpoints.py",
    "test_resharding.py",
    "test_public_names.py",
    "test_sync_training.py",
]

_numbers = itertools.count()


def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for timeouts."""
    return usable_cpus() + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def single_servers_are_forked():
    def launch(command, token, flags):
        if command != "serve" or os.environ.get("PYTHONPATH") != path:
            return from_nothing(command, token, flags)
        env = {name: value for name, value in os.environ.items() if "PARAMSERVER_" not in name}
        arguments = [command, "--until-stdin-closes", *as_arguments(flags)]
        return Forked(arguments, env | {"PARAMSERVER_TOKEN": token}, "rb")

    from_nothing, path = _local.launch, os.environ.get("PYTHONPATH")
    _local.launch = launch


@pytest.fixture(scope="session")
def url():
    """One real server for every test that needs no flags of its own."""
    with ps.local() as client:
        yield client.url


@pytest.fixture(scope="session")
def peers(tmp_path_factory):
    """The URLs of a real cluster of three."""
    with ps.local(servers=3, checkpoint_dir=tmp_path_factory.mktemp("checkpoints")) as client:
        yield client.info()["peers"]


@pytest.fixture
def client(url):
    with ps.Client(url) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def name():
    """A table name that no other test has."""
    return f"table{next(_numbers)}"


@pytest.fixture
def torch():
    return needs_module("torch")


@pytest.fixture
def weed():
    """The path of SeaweedFS, a real S3 server."""
    return needs_program("weed")


@pytest.fixture
def cluster_client(peers):
    """A client of that cluster."""
    with ps.Client(peers[1]) as client:
        yield client


@pytest.fixture
def peer_http(peers):
    """A plain HTTP client of each of its servers."""
    clients = [httpx.Client(base_url=url, timeout=60, trust_env=False) for url in peers]
    yield clients
    for client in clients:
        client.close()
