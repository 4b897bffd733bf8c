import pytest

from .releases import RELEASES, install


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return install(request.param, request.config.cache.mkdir("releases"))
