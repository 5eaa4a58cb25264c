import contextlib

import pytest

from cluster.postgres import Postgres
from cluster.servers import running_cluster
from cluster.traffic import Traffic
from tests import released


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def flink(cluster):
    return cluster.flink


@pytest.fixture
def kafka(cluster):
    return cluster.kafka


@pytest.fixture
def traffic(kafka):
    with contextlib.closing(Traffic(kafka)) as made:
        yield made


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Each release's checkout."""
    return {name: released.checkout(tmp_path_factory.mktemp("release"), name) for name in released.COMMITS}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What is `long` runs in `make test-flink-long`."""
    for item in items:
        if item.path.parent.name == "long":
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(
    params=["sharded", *(pytest.param(name, marks=pytest.mark.long) for name in ("per_key", "by_time"))]
)
def layout(request):
    """In CI, each of the other layouts has scenarios of its own."""
    return request.param
