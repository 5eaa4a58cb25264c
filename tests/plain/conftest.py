import os
import shutil

import pytest

from dedup_transforms import ContentDeduplicator
from tests.conftest import missing
from tests.plain.proxy import running_proxy
from tests.plain.servers import running_cluster, running_server


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(scope="session")
def _redis_installed():
    if not shutil.which("redis-server"):
        missing("redis-server is not on the PATH")


@pytest.fixture(scope="session")
def valkey():
    """Valkey's folder also holds a `redis-server`, so it is best kept off the PATH."""
    program = shutil.which(os.environ.get("VALKEY_SERVER", "valkey-server"))
    if not program:
        missing("valkey-server is not on the PATH, and VALKEY_SERVER does not name it")
    return program


@pytest.fixture
def server(_redis_installed):
    with running_server() as started:
        yield started


@pytest.fixture(scope="module")
def cluster(_redis_installed):
    with running_cluster() as nodes:
        yield nodes


@pytest.fixture(params=["memory", "redis", "cluster"])
def url(request):
    """What to pass as `redis=`, for each kind of store, empty."""
    if request.param == "cluster":
        nodes = request.getfixturevalue("cluster")
        for node in nodes:
            node.client.flushall()
        return nodes[0].url
    return request.getfixturevalue("server").url if request.param == "redis" else None


@pytest.fixture
def proxy(server):
    with running_proxy(server) as started:
        yield started


@pytest.fixture
def direct(server):
    with ContentDeduplicator("1h", "default", server.url) as seen:
        yield seen


@pytest.fixture
def flaky(proxy):
    with ContentDeduplicator("1h", "default", proxy.url) as seen:
        yield seen
