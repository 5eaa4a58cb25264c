"""Keys of several parts, tombstones and a new job's first records, through the inline command."""

import contextlib
import sqlite3

import pytest
from confluent_kafka import Consumer, TopicPartition

from cluster.traffic import Message, Traffic, new_event, now_ms
from dedup_transforms.cli.kafka import add_arguments
from dedup_transforms.cli.kafka_request import read_request
from dedup_transforms.cli.main import _Parser
from tests.kafka.inline import RULES, Inline
from tests.kafka.values import USUAL, columns

MISTYPED = ["--key=eventId", *RULES[1:]]


@pytest.fixture
def traffic(kafka):
    with contextlib.closing(Traffic(kafka, partitions=1)) as made:
        yield made


def committed(kafka, group, topic):
    with contextlib.closing(Consumer({"bootstrap.servers": kafka.address, "group.id": group})) as consumer:
        return consumer.committed([TopicPartition(topic, 0)], 60)[0].offset


def test_a_mistyped_key_stops_a_new_job_and_the_mended_one_misses_nothing(tmp_path, kafka, traffic):
    group = f"--group-id={traffic.topic}"
    with Inline(tmp_path, traffic, group, rules=MISTYPED) as job:
        traffic.send([new_event() for _ in range(99)])
        job.wait_for("it waited", lambda: "No record is valid yet" in job.output())
        traffic.send([new_event()])
        status, line = job.last_words()
    assert status == 2
    assert "the key field 'eventId' is missing (missing_key)" in line
    assert "Its fields are 'event_id', 'created_at', 'amount'. Its headers are 'serial'" in line
    assert not traffic.received()
    assert committed(kafka, traffic.topic, traffic.topic) <= 0

    with Inline(tmp_path, traffic, group) as job:
        job.wait_for("all came out", traffic.has_come_out)
    assert [record.output for record in traffic.received()] == ["unique"] * 100
    with Inline(tmp_path, traffic, rules=MISTYPED) as job:
        assert "other settings" in job.last_words()[1]


def test_invalid_first_records_come_out_with_the_first_valid_one(tmp_path, traffic):
    junk = [Message(None, b"?", now_ms())]
    traffic.send(junk * 99, valid=False)
    with Inline(tmp_path, traffic) as job:
        job.wait_for("it waited", lambda: "No record is valid yet" in job.output())
        traffic.send([new_event()])
        job.wait_for("all came out", traffic.has_come_out)
    with Inline(tmp_path, traffic) as job:  # which has progress
        assert job.outputs(junk * 100, valid=False) == {"invalid"}
    assert sorted(record.serial for record in traffic.received()) == list(range(200))


def test_an_invalid_start_can_be_allowed(tmp_path, traffic):
    with Inline(tmp_path, traffic, "--allow-invalid-start", rules=MISTYPED) as job:
        assert job.outputs([new_event() for _ in range(100)]) == {"invalid"}


def test_tombstones_are_left_out_and_fail_no_start(tmp_path, traffic):
    traffic.send([Message(b"gone", None, now_ms())] * 150, valid=False)
    with Inline(tmp_path, traffic, "--discard=tombstones") as job:
        assert job.outputs([new_event(), Message(None, b"?", now_ms())]) == {"unique", "invalid"}
    assert sorted(record.serial for record in traffic.received()) == [150, 151]
    assert "(tombstone)" not in job.output()


def test_the_topic_stays_in_the_key_in_a_table_and_a_takeover(tmp_path, kafka, traffic):
    database, event = tmp_path / "events.db", new_event()
    with contextlib.closing(Traffic(kafka, partitions=1)) as refunds:
        refunds.sent = traffic.sent
        flags = [
            f"--topic={refunds.topic}",
            "--key-topic",
            f"--output-db=sqlite:///{database}",
            "--output-table=t",
        ]
        rules = [*RULES[:2], "--allowed-lateness=1h"]
        with Inline(tmp_path, traffic, *flags, rules=rules) as job:
            traffic.send([event]), refunds.send([event])
            job.wait_for("all came out", traffic.has_come_out)
        topics = {dict(record.message.headers)["dedup-topic"].decode() for record in traffic.received()}
        assert (traffic.outputs_of(range(2)), topics) == ({"unique"}, {traffic.topic, refunds.topic})

        kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
        with Inline(tmp_path, traffic, *flags, rules=rules) as job:
            assert job.outputs([event]) == {"duplicates"}
    with contextlib.closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT count(*) FROM t").fetchone() == (2,)


def test_a_restart_that_would_miss_the_jobs_table_is_refused(tmp_path, traffic):
    table = [f"--output-db=sqlite:///{tmp_path}/events.db", "--output-table=t"]
    for flags in ([], table):
        with Inline(tmp_path, traffic, *flags) as job:
            assert job.outputs([new_event()]) == {"unique"}
    for cause, flags in {
        "has filled the table 't'": [],
        "another database": [table[0] + "2", table[1]],
    }.items():
        with Inline(tmp_path, traffic, *flags) as job:
            status, line = job.last_words()
        assert (status, cause in line) == (2, True)
    for flags in (["--allow-lost-output"], []):
        with Inline(tmp_path, traffic, *flags) as job:
            assert job.outputs([new_event()]) == {"unique"}


def test_a_function_of_ones_own(tmp_path, traffic):
    rules = ["--parse=tests.kafka.values:split_fields", "--key=id", "--allowed-lateness=1h"]
    with Inline(tmp_path, traffic, rules=rules) as job:
        for value, output in ((b"a|1", "unique"), (b"a|2", "duplicates"), (b"a", "invalid")):
            assert job.outputs([Message(None, value, now_ms())]) == {output}


def test_a_restart_that_leaves_out_the_parser_is_on_trial_until_it_reads_a_record(tmp_path, traffic):
    parse, rules = "--parse=tests.kafka.values:split_fields", ["--key=id", "--allowed-lateness=1h"]
    with Inline(tmp_path, traffic, parse, rules=rules) as job:
        assert job.outputs([Message(None, b"first|1", now_ms())]) == {"unique"}
    traffic.send([Message(None, b"%d|1" % number, now_ms()) for number in range(100)])
    for _ in range(2):
        with Inline(tmp_path, traffic, rules=rules) as job:
            status, line = job.last_words()
        assert (status, "none of the first 100 records is valid" in line) == (2, True)
    with Inline(tmp_path, traffic, parse, rules=rules) as job:
        job.wait_for("all came out", traffic.has_come_out)
    assert [record.output for record in traffic.received()] == ["unique"] * 101
    with Inline(tmp_path, traffic, rules=rules) as job:
        assert job.outputs([Message(None, b'{"id": "first"}', now_ms())]) == {"duplicates"}
    with Inline(tmp_path, traffic, rules=rules) as job:
        assert job.outputs([Message(None, b"?", now_ms())] * 100) == {"invalid"}


@pytest.mark.parametrize(("column", "stored"), [("amount:int", 5), ("body:bytes=value", b'{"amount": 5}')])
def test_a_column_reads_its_field_though_the_key_is_beside_the_value(tmp_path, column, stored):
    add_arguments(parser := _Parser())
    flags = f"{USUAL} --discard late,invalid,failed --kafka-key --output-table t --column {column}".split()
    table = read_request(parser.parse_args([*flags, f"--output-db=sqlite:///{tmp_path}/t.db"]), []).table
    with contextlib.closing(table.writer), contextlib.closing(sqlite3.connect(tmp_path / "t.db")) as found:
        assert not table(columns([b'{"amount": 5}'], [b"k"]))
        assert found.execute(f"SELECT {column.partition(':')[0]} FROM t").fetchall() == [(stored,)]
