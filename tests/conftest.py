import importlib
import itertools
import os
import shutil

import httpx
import hypothesis
import pytest

import paramserver as ps

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_numbers = itertools.count()


@pytest.fixture(scope="session")
def url():
    """One real server for every test that needs no flags of its own."""
    with ps.local() as client:
        yield client.url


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
    if os.environ.get("REQUIRE_ALL_TOOLS"):
        return importlib.import_module("torch")
    return pytest.importorskip("torch")


@pytest.fixture
def weed():
    """The path of SeaweedFS, a real S3 server."""
    path = shutil.which("weed")
    if path is None and not os.environ.get("REQUIRE_ALL_TOOLS"):
        pytest.skip("SeaweedFS is not installed")
    return path
