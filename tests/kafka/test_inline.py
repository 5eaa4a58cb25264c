"""The exactly-once job in one process, on a real broker."""

import contextlib
import json
import os
import signal
import sqlite3
from collections import Counter

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from cluster.traffic import Message, Traffic, new_event, now_ms
from tests.flink.checker import check
from tests.flink.steps import check_explanation, events
from tests.kafka.inline import LATENESS, Inline, kill_often

DAY = 86_400


@pytest.fixture
def start(tmp_path, traffic):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(Inline(tmp_path, traffic, *flags, **more))


@pytest.mark.parametrize("kills", [8, pytest.param(300, marks=pytest.mark.long)])
def test_kills_under_load_lose_and_double_nothing(tmp_path, traffic, kills):
    assert kill_often(tmp_path, traffic, kills, seed=int(os.environ.get("KILLS_SEED", 0))) == {}


def test_the_checker_fails_without_the_read_back(tmp_path, traffic):
    broken = ("-m", "tests.kafka.without_read_back", "kafka")
    assert {"emitted twice", "audit"} <= kill_often(tmp_path, traffic, kills=3, seed=0, program=broken).keys()


def test_every_output_and_a_clean_end(start, kafka, traffic):
    job = start(
        f"--conflicts-topic={traffic.topic_of('conflicts')}", "--compare=amount", "--group-id=watched"
    )
    first = events()
    assert job.outputs(first) == {"unique"}
    assert job.outputs(first) == {"duplicates"}
    changed = first[0]._replace(value=first[0].value.replace(b'"amount": 1', b'"amount": 2'))
    assert job.outputs([changed]) == {"conflicts"}
    assert job.outputs(events(5, age=60)) == {"late"}
    headers = (("trace", b"\xff\0"), ("trace", b""), ("é", None))
    assert job.outputs([new_event()._replace(headers=headers), new_event()._replace(key=None)]) == {"unique"}
    framed = Message(None, b"\0\0\0\0\x2a\x02a", now_ms())
    assert job.outputs([Message(b"gone", None, now_ms()), framed], valid=False) == {"invalid"}
    said = [dict(record.message.headers).get("dedup-message", b"") for record in traffic.received()]
    assert any(b"schema registry" in message and b"schema id 42" in message for message in said)
    job.send_signal(signal.SIGINT)
    assert job.last_words() == (0, "The job has ended.")
    assert "102 unique, 100 duplicates, 5 late, 1 conflicts, 2 invalid; lag " in job.output()
    check(traffic, LATENESS)
    with contextlib.closing(Consumer({"bootstrap.servers": kafka.address, "group.id": "watched"})) as group:
        parts = [TopicPartition(traffic.topic, number) for number in range(2)]
        assert sum(part.offset for part in group.committed(parts)) == len(traffic.sent)


def test_a_header_as_the_key(start):
    job = start(rules=["--key-header=id", "--allowed-lateness=1h"])
    record = Message(b"k", b"\0\xff", now_ms(), (("id", b"other"), ("id", b"1")))
    assert job.outputs([record]) == {"unique"}
    assert job.outputs([record._replace(value=b"", headers=(("id", b"1"),))]) == {"duplicates"}
    assert job.outputs([record._replace(headers=(("id", None),))]) == {"invalid"}
    large = Message(b"large", b"0" * 3_000_000, now_ms(), (("id", b"2"),))
    assert job.outputs([large]) == {"unique"}


def test_added_partitions_and_topics_are_read(start, kafka, traffic):
    with contextlib.closing(Traffic(kafka)) as other:
        job = start(f"--topic={other.topic}")
        first = events()
        assert job.outputs(first) == {"unique"}
        traffic.grow_to(3)
        assert job.outputs(first, partition=2) == {"duplicates"}
        other.sent = traffic.sent  # so that serial numbers go on
        serials = other.send(first)
        job.wait_for("they came out", lambda: traffic.has_come_out(serials))
    assert traffic.outputs_of(serials) == {"duplicates"}


def test_strays_in_a_backlog_of_yesterday_make_nothing_late(start, traffic):
    backlog = [new_event(age=DAY - n / 10) for n in range(20_000)]
    for at, ahead in [(1000, 1800), (5000, DAY + 1800)]:
        backlog[at : at + 10] = events(10, age=DAY - at / 10 - ahead)
    traffic.send(backlog, partition=0)
    job = start()
    job.wait_for("all came out", traffic.has_come_out)
    assert traffic.outputs_of(range(len(backlog))) == {"unique"}


def test_only_an_open_transaction_holds_the_watermark_of_idle_partitions(kafka, tmp_path):
    """Partition 0 has the traffic, 1 is empty, 2 ends in a marker, and 3 in an open transaction."""
    with contextlib.closing(Traffic(kafka, partitions=4)) as traffic, Inline(tmp_path, traffic) as job:
        upstream = Producer({"bootstrap.servers": kafka.address, "transactional.id": traffic.topic})
        upstream.init_transactions()
        for partition in (2, 3):
            upstream.begin_transaction()
            upstream.produce(traffic.topic, new_event().value, partition=partition)
            upstream.flush()
            if partition == 2:
                upstream.abort_transaction()
        assert job.outputs(events(age=DAY), partition=0) == {"unique"}
        job.wait_for("it logged twice", lambda: job.output().count("watermark not known yet") >= 2)
        assert job.outputs(events(1, age=2 * DAY), partition=0) == {"unique"}
        upstream.abort_transaction()
        job.wait_for("it moved", lambda: "watermark 2" in job.output())
        # It has been idle for long, and the clock has moved nothing.
        assert job.outputs(events(1, age=DAY - 600), partition=1) == {"unique"}
        assert job.outputs(events(1, age=2 * DAY), partition=1) == {"late"}


@pytest.mark.parametrize("loss", ["no longer in Kafka", "made anew"])
def test_lost_input_stops_the_job_until_it_is_allowed(start, kafka, traffic, loss):
    with start() as job:
        job.outputs(events(10), partition=0)
    traffic.send(events(10), partition=0)
    if loss == "made anew":
        traffic.make_anew()
    else:
        kafka.delete_records(traffic.topic, 0, 15)
    status, words = start().last_words()
    assert (status, loss in words, "--allow-lost-input" in words) == (1, True, True)
    assert start("--allow-lost-input").outputs(events(10), partition=0) == {"unique"}
    assert len(traffic.received()) == (20 if loss == "made anew" else 25)


def test_keys_outlast_the_unique_topics_retention_and_not_the_progress_topics(start, kafka, traffic):
    old = events(10, age=5)
    with start() as job:
        job.outputs(old)
    kafka.delete_records(traffic.topic_of("unique"), 0, -1)
    with start() as job:
        assert job.outputs(old) == {"duplicates"}
    progress = f"{traffic.topic_of('unique')}-dedup-progress"
    with start() as job:
        job.wait_until_started()
        kafka.delete_records(progress, 0, -1)
        job.outputs([Message(None, b"?", now_ms())], valid=False)
    status, words = start().last_words()
    assert (status, "retention has removed entries" in words) == (2, True)
    job = start(f"--seen-since={old[-1].timestamp + 1}")
    assert (job.outputs(old), job.outputs(events(10))) == ({"late"}, {"unique"})


def test_a_progress_topic_that_was_made_with_several_partitions_serves(start, kafka, traffic):
    kafka.create_topics({f"{traffic.topic_of('unique')}-dedup-progress": 3})
    for _ in range(2):
        with start() as job:
            job.outputs(events(10), partition=0)
    assert len(traffic.received()) == 20


def test_a_compacted_output_is_refused(start, kafka, traffic):
    kafka.create_topics({f"{traffic.topic}-compacted": 1}, {"cleanup.policy": "compact"})
    status, words = start(f"--late-topic={traffic.topic}-compacted").last_words()
    assert (status, "is compacted" in words) == (2, True)


def test_a_record_too_large_for_its_topic_stops_the_job(start, traffic):
    job = start("--allow-invalid-start")
    traffic.send([Message(None, os.urandom(1_048_450), now_ms())], valid=False)
    status, words = job.last_words()
    assert (status, "max.message.bytes" in words) == (1, True)


def test_a_table_too_with_a_password_from_the_environment(start, kafka, traffic, tmp_path):
    config = tmp_path / "client.properties"
    config.write_text(
        "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nsasl.username=dedup\n"
        f"sasl.password=${{env:SECRET}}\nssl.ca.location={kafka.identity.certificate}\n"
    )
    flags = [f"--kafka-config={config}", f"--output-db=sqlite:///{tmp_path}/out.db", "--output-table=t"]
    first = events()
    for expected in ("unique", "duplicates"):
        with start(
            *flags, address=kafka.sasl_tls_address, env={**os.environ, "SECRET": kafka.password}
        ) as job:
            assert job.outputs(first) == {expected}
            assert kafka.password not in job.output()
    with contextlib.closing(sqlite3.connect(tmp_path / "out.db")) as table:
        keys = Counter(json.loads(record)["event_id"] for (record,) in table.execute("SELECT record FROM t"))
    assert keys == Counter(message.key.decode() for message in first)


def test_explain_says_what_a_duplicate_matched(start, traffic):
    check_explanation(start("--explain").outputs, traffic)


def test_two_jobs_with_no_unique_topic_fill_one_table(kafka, tmp_path):
    table = [f"--output-db=sqlite:///{tmp_path}/out.db", "--output-table=t", "--output-topic="]
    shared, first, second = events(10), events(10), events(10)
    with contextlib.ExitStack() as stack:
        inputs = [stack.enter_context(contextlib.closing(Traffic(kafka))) for _ in range(2)]
        jobs = [stack.enter_context(Inline(tmp_path, own, *table)) for own in inputs]
        for job in jobs:
            job.wait_until_started()
        for job, own in zip(jobs, (shared + first, shared + second), strict=True):
            job.traffic.send(own)
            assert job.outputs(own) == {"duplicates"}
    with contextlib.closing(sqlite3.connect(tmp_path / "out.db")) as database:
        assert database.execute("SELECT count(*) FROM t").fetchall() == [(30,)]
