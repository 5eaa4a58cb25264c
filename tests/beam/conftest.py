import pytest
from apache_beam.runners.runner import _RUNNER_MAP

from dedup_transforms import log
from dedup_transforms.beam.runtime.releases import EMBEDDED_RUNNER_PATH
from tests.beam.runners import Runner


@pytest.fixture(autouse=True)
def _forget_earlier_warnings():
    log._last_warned.clear()


@pytest.fixture(autouse=True)
def _name_the_embedded_runner(monkeypatch):
    """Older releases of Beam know it only by its path."""
    monkeypatch.setitem(_RUNNER_MAP, "fnapirunner", EMBEDDED_RUNNER_PATH)


def _runner(request):
    if request.param == "PrismRunner":
        return Runner("PrismRunner", (f"--prism_location={request.getfixturevalue('prism')}",))
    return Runner(request.param)


@pytest.fixture(params=["BundleBasedDirectRunner", "FnApiRunner", "PrismRunner"])
def runner(request):
    return _runner(request)


@pytest.fixture(params=["BundleBasedDirectRunner", "PrismRunner"])
def stream_runner(request):
    """The runners that follow a TestStream's watermark."""
    return _runner(request)


@pytest.fixture(params=["sharded", "per_key"])
def layout(request):
    return request.param
