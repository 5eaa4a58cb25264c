import contextlib
import shutil
import uuid

import pytest

from cluster.kafka import Kafka
from cluster.traffic import Traffic
from tests.conftest import missing
from tests.kafka.inline import Inline, Replica

PATIENT = ("--key=event_id", "--time=created_at", "--allowed-lateness=1h")


@pytest.fixture(scope="session")
def java_tools():
    if not all(map(shutil.which, ("java", "mvn", "openssl"))):
        missing("a Kafka broker needs Java, Maven and openssl")


@pytest.fixture(scope="session")
def kafka(tmp_path_factory, java_tools):
    """A broker with no Flink beside it."""
    broker = Kafka(tmp_path_factory.mktemp("kafka"))
    try:
        broker.wait_until_ready()
        yield broker
    finally:
        broker.stop()


@pytest.fixture
def traffic(kafka):
    with contextlib.closing(Traffic(kafka)) as made:
        yield made


@pytest.fixture
def new_traffic(kafka):
    with contextlib.ExitStack() as stack:

        def new(config=None, partitions=1):
            return stack.enter_context(contextlib.closing(Traffic(kafka, partitions, config)))

        yield new


@pytest.fixture
def start(tmp_path, traffic):
    """Starts replicas on `traffic`."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(Replica(tmp_path, traffic, *flags, **more))


@pytest.fixture
def run(tmp_path):
    """Starts inline jobs, each with its traffic and client settings."""
    with contextlib.ExitStack() as stack:

        def start(traffic, *flags, rules=PATIENT, config=None, **more):
            if config:
                file = tmp_path / f"{uuid.uuid4()}.properties"
                file.write_text("".join(f"{name}={value}\n" for name, value in config.items()))
                flags = (*flags, f"--kafka-config={file}")
            return stack.enter_context(Inline(tmp_path, traffic, *flags, rules=rules, **more))

        yield start
