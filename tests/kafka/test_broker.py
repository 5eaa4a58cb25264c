import pytest

from cluster.kafka import Kafka
from cluster.processes import wait_for
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings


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
