import pytest
from confluent_kafka import KafkaError, KafkaException

from cluster.kafka import Kafka
from cluster.processes import wait_for
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.calls import asking, patiently
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.errors import Fenced


def test_a_fence_that_the_client_has_wrapped_is_still_a_fence():
    """A flush does so at times, in a replica that wakes from a freeze."""

    def flush():
        raise SystemError("returned a result with an exception set") from KafkaException(
            KafkaError(KafkaError._FENCED)
        )

    with pytest.raises(Fenced):
        patiently("commit", flush)
    with pytest.raises(Fenced), asking("commit"):
        flush()


@pytest.mark.long
def test_a_group_s_offsets_are_read_from_a_broker_that_has_no_coordinator_yet(tmp_path):
    fresh, partitions = Kafka(tmp_path), [("events", 0), ("events", 1)]
    try:
        fresh.wait_until_ready()
        fresh.create_topics({"events": 2})
        broker = Broker(ClientSettings(fresh.address, None))
        assert [broker.committed(f"group {number}", partitions) for number in range(5)] == [{}] * 5
        broker.commit("group 0", {("events", 1): 7})
        assert wait_for("the commit", lambda: broker.committed("group 0", partitions)) == {("events", 1): 7}
    finally:
        fresh.stop()
