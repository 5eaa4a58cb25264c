"""`kafka --dry-run` on a real broker."""

import contextlib
import io
import json
import random
import re

import pytest

from cluster.traffic import Message, Traffic, now_ms
from dedup_transforms.cli import report
from dedup_transforms.kafka.prove import spool
from tests.kafka.proving import run

START = now_ms() // 10_000 * 10_000 - 86_400_000


@pytest.fixture
def topic(kafka, monkeypatch):
    monkeypatch.setattr(spool, "_HELD_ROWS", 1000)
    with contextlib.closing(Traffic(kafka, partitions=3)) as traffic:
        yield traffic


def event(key, time, stamp=None):
    value = json.dumps({"id": key, "t": START + time}).encode()
    return Message(None, value, START + (time if stamp is None else stamp))


def dry_run(traffic, *flags):
    done = run("kafka", *traffic.flags()[:2], "--dry-run", "--key=id", "--time=t", *flags)
    assert (done.status, done.out) == (0, ""), done.err
    return done.err


def spread(traffic, messages):
    for partition in range(3):
        traffic.send(messages[partition::3], partition=partition)


@pytest.mark.parametrize("stamp", [None, 7_200_000], ids=["as they came", "loaded at once"])
def test_an_ordered_topic_needs_no_lateness(kafka, topic, stamp):
    spread(topic, [event(n, n * 1000, stamp) for n in range(7200)])
    before = set(kafka.admin().list_topics(timeout=30).topics)
    said = dry_run(topic)
    assert said.startswith("7,200 records: 7,200 unique, 0 duplicates, 0 late, 0 invalid\n")
    assert "\n--allowed-lateness 0s would keep all of the records.\n" in said
    said = dry_run(topic, "--allowed-lateness=10m", "--output-topic=absent")
    assert "With these flags, the job would hold about 601 keys, in 1 MB." in said
    assert "about 86,401 keys, in 4 MB." in dry_run(topic, "--allowed-lateness=1d")
    assert set(kafka.admin().list_topics(timeout=30).topics) == before


def test_the_advice_keeps_every_record_and_catches_every_retry(topic):
    rng, messages = random.Random(0), [event(n, n * 100) for n in range(9000)]
    for n in rng.sample(range(4000, 9000), 60):
        messages[n] = (
            event(n - 2400, (n - 2400) * 100, n * 100) if n % 2 else event(n, n * 100 - 60_000, n * 100)
        )
    spread(topic, messages)
    topic.send([Message(None, b"?", START + 900_000)], partition=1)
    unique = len({json.loads(message.value)["id"] for message in messages})
    said = dry_run(topic)
    counts = f"9,001 records: {unique:,} unique, {9000 - unique} duplicates, 0 late, 1 invalid\n"
    assert said.startswith(counts)
    assert f"invalid (unparseable), first at {topic.topic}:1:3000" in said
    advice = re.search(r"--allowed-lateness (\d+)(m?s) (would keep )?all", said)
    assert 230_000 <= int(advice[1]) * (1000 if advice[2] == "s" else 1) <= 240_000
    assert dry_run(topic, f"--allowed-lateness={advice[1]}{advice[2]}").startswith(counts)
    assert dry_run(topic, "--allowed-lateness=30s").startswith(
        "9,001 records: 8,940 unique, 0 duplicates, 60 late"
    )
    assert dry_run(topic, f"--since={START + 600_000}").startswith("3,001 records")
    assert dry_run(topic, "--since=1h") == "0 records: 0 unique, 0 duplicates, 0 late, 0 invalid\n"


def test_a_producer_with_a_fast_clock_makes_nothing_late(topic):
    ahead = [1_800_000 * (n // 60 % 10 == 5) for n in range(30_000)]  # twenty in a row in each partition
    spread(topic, [event(n, n * 10 + own) for n, own in enumerate(ahead)])
    assert " 0 late" in dry_run(topic, "--allowed-lateness=10s")


def test_a_partition_that_was_idle_meets_the_watermark_of_the_others(topic):
    topic.send([event(n, n * 100) for n in range(3000)], partition=0)
    topic.send([event("behind", 0, 200_000)], partition=1)
    assert " 1 late" in dry_run(topic, "--allowed-lateness=3m")
    assert " 0 late" in dry_run(topic, "--allowed-lateness=4m")


def test_an_old_timestamp_at_the_end_of_a_quiet_partition_disorders_no_other_record(topic):
    spread(topic, [event(n, n * 20_000) for n in range(300)])
    topic.send([event("old", 0)], partition=0)
    assert "300 unique, 0 duplicates, 1 late" in dry_run(topic, "--allowed-lateness=1s")


def test_other_rules(topic):
    spread(topic, [event(n % 100, n * 1000) for n in range(300)])
    assert "300 unique, 0 duplicates" in dry_run(topic, "--lifetime=1m")
    assert "100 unique, 200 duplicates" in dry_run(topic, "--time=", "--compare=id")
    assert "300 unique, 0 duplicates, 0 conflicts, 0 superseded" in dry_run(topic, "--keep=latest")
    assert "No record is valid" in dry_run(topic, "--key=other")


def test_the_memory_counts_long_versions(topic):
    values = [json.dumps({"id": n, "t": START + n * 1000, "v": "v" * 500}).encode() for n in range(100)]
    topic.send([Message(None, value, START) for value in values])
    said = dry_run(topic, "--keep=latest", "--order-by=v", "--text-versions", "--allowed-lateness=1d")
    assert int(re.search(r"86,401 keys, in (\d+) MB", said)[1]) > 86_401 * 500 / 10**6


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_progress_until_the_summary(topic, monkeypatch):
    monkeypatch.setattr(report, "QUIET_SECONDS", 0)
    topic.send([event("a", 0)])
    said = run("kafka", *topic.flags(), "--dry-run", "--key=id", "--time=t", stderr=Terminal).err
    assert f"records of {topic.topic}" in said
    assert said.rpartition("\r\x1b[K")[2].startswith("1 records: 1 unique")


def test_since_is_for_a_dry_run_alone():
    done = run("kafka", "--bootstrap-servers=127.0.0.1:1", "--topic=in", "--since=1h")
    assert (done.status, "--since is for --dry-run" in done.err) == (2, True)
