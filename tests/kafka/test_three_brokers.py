"""A job on a replicated cluster, whose brokers are killed, frozen and restarted."""

import contextlib
import signal
import time

import pytest
from confluent_kafka import ElectionType, TopicPartition
from confluent_kafka.admin import NewTopic

from cluster.kafka import Kafka
from cluster.processes import wait_for
from cluster.traffic import Traffic
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from tests.flink.checker import check
from tests.flink.steps import events
from tests.kafka.inline import LATENESS, history_faults

pytestmark = pytest.mark.long

COORDINATOR = "__transaction_state"


@pytest.fixture(scope="module")
def kafka(tmp_path_factory, java_tools):
    cluster = Kafka(tmp_path_factory.mktemp("kafka"), brokers=3)
    try:
        cluster.wait_until_ready()
        yield cluster
    finally:
        cluster.stop()


def first_partition(kafka, topic):
    return kafka.admin().list_topics(topic, 60).topics[topic].partitions[0]


def leader(kafka, topic):
    return kafka.nodes[first_partition(kafka, topic).leader]


def heal(kafka):
    kafka.start()
    admin = kafka.admin()

    def is_whole():
        topics = admin.list_topics(timeout=60).topics.values()
        return all(
            len(part.isrs) == len(part.replicas) for topic in topics for part in topic.partitions.values()
        )

    wait_for("all replicas to be in sync", is_whole)


@pytest.fixture
def job(kafka, run):
    """Whatever the test does to the brokers, it never exits and its history is exact."""
    heal(kafka)
    with contextlib.closing(Traffic(kafka, partitions=3)) as traffic:
        job = run(traffic, f"--group-id={traffic.topic}", config={"session.timeout.ms": 8000})
        job.outputs(events())
        yield job
        job.wait_for("all came out", traffic.has_come_out)
        assert job.exit_code is None
        assert history_faults(traffic) == {}


def goes_on(kafka, job, after):
    began, sent = time.monotonic(), len(job.traffic.sent)
    job.wait_for("more was sent", lambda: len(job.traffic.sent) > sent + 100)
    job.wait_for("it came out", lambda: job.traffic.has_come_out(range(sent + 100)))
    print(f"\n{after}: {time.monotonic() - began:.0f} s, {job.output().count('Started, with')} starts so far")
    parts = [(job.traffic.topic, number) for number in range(3)]
    broker = Broker(ClientSettings(kafka.address))
    job.wait_for(
        "the group's offsets", lambda: sum(broker.committed(job.traffic.topic, parts).values()) > sent
    )


def test_a_leader_leaves_and_the_coordinator_freezes(kafka, job):
    broker, unique = Broker(ClientSettings(kafka.address)), (job.traffic.topic_of("unique"), 0)
    before = broker.ends([unique])
    with job.traffic.load(per_second=200):
        leader(kafka, unique[0]).stop(signal.SIGTERM)
        goes_on(kafka, job, "a leader left")
        assert broker.ends([unique])[unique] > before[unique]
        heal(kafka)
        (coordinator := leader(kafka, COORDINATOR)).process.send_signal(signal.SIGSTOP)
        try:
            goes_on(kafka, job, "the coordinator froze")
        finally:
            coordinator.process.send_signal(signal.SIGCONT)


def test_leaders_and_the_coordinator_are_killed(kafka, job):
    unique = job.traffic.topic_of("unique")
    with job.traffic.load(per_second=200):
        for topic in (
            job.traffic.topic,
            unique,
            f"{unique}-dedup-progress",
            COORDINATOR,
            "__consumer_offsets",
        ):
            leader(kafka, topic).stop()
            goes_on(kafka, job, f"the leader of {topic} was killed")
            heal(kafka)


def test_a_rolling_restart_rebuilds_nothing(kafka, job):
    with job.traffic.load(per_second=200):
        for node in kafka.nodes:
            node.stop(signal.SIGTERM)
            goes_on(kafka, job, f"broker {node.number} left")
            heal(kafka)
    assert job.output().count("Started, with") == 1


def test_all_are_away_for_two_minutes_inside_a_transaction(kafka, job):
    with job.traffic.load(per_second=200):
        job.freeze_in_a_transaction(Broker(ClientSettings(kafka.address)))
    kafka.kill()
    job.send_signal(signal.SIGCONT)
    time.sleep(120)
    heal(kafka)
    assert job.outputs(events()) == {"unique"}
    assert "nother" not in job.output()


def test_an_unclean_election_cuts_the_input(kafka, new_traffic, run):
    heal(kafka)
    traffic, admin, (first, second, _) = new_traffic(), kafka.admin(), kafka.nodes
    kafka.delete_topic(traffic.topic)
    topic = NewTopic(traffic.topic, 1, replica_assignment=[[0, 1]], config={"min.insync.replicas": "1"})
    admin.create_topics([topic])[traffic.topic].result(60)
    job = run(traffic)
    job.outputs(events(50))
    second.stop(signal.SIGTERM)
    job.outputs(events(50))
    first.stop()
    second.start()
    wait_for("the leader to be missed", lambda: first_partition(kafka, traffic.topic).leader == -1)
    admin = kafka.admin()
    admin.elect_leaders(ElectionType.UNCLEAN, [TopicPartition(traffic.topic, 0)]).result(60)
    job.stops_saying("was cut from offset 100 to 50")
    heal(kafka)
    traffic.renew_producer()
    traffic.send(events(80))
    run(traffic).stops_saying("was cut from offset 100 to 50")
    run(traffic, "--allow-lost-input").wait_for("all came out", traffic.has_come_out)
    check(traffic, LATENESS)
