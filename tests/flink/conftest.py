import contextlib

import pytest

from cluster.postgres import Postgres
from cluster.servers import running_cluster
from cluster.traffic import Traffic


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
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sharded", "per_key"])
def layout(request):
    return request.param
