import pytest

from dedup_transforms.beam import reporting


@pytest.fixture(autouse=True)
def _forget_earlier_warnings():
    reporting._last_warned.clear()
