"""Less usual settings and recipes from the manual."""

import contextlib
import json
import sqlite3
import zipfile
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from confluent_kafka import Consumer, TopicPartition

from cluster.jobs import KAFKA_COMMAND, Job
from cluster.traffic import Message, Traffic, new_event, now_ms
from tests.flink.checker import check
from tests.flink.steps import (
    LATENESS,
    OPTIONS,
    command,
    connector,
    crash,
    events,
    outputs,
    table_flags,
    table_keys,
    table_rows,
    wait_until_forgotten,
)


def test_replaying_the_late_topic_recovers_records_and_doubles_none(flink, kafka, postgres, traffic):
    table = table_flags(postgres, traffic)
    retried, never_seen = events(age=LATENESS - 1), events(age=3600)
    with command(flink, traffic, "sharded", *table) as job:
        outputs(job, traffic, retried)
        wait_until_forgotten(job, traffic, retried)
        assert outputs(job, traffic, retried) == {"late"}
        assert outputs(job, traffic, never_seen * 2) == {"late"}
        job.wait_for("all came out", traffic.has_come_out)
    replay = [
        traffic.flags()[0],
        f"--topic={traffic.topic_of('late')}",
        "--key=event_id",
        "--time=created_at",
    ]
    with Job(
        flink, [*KAFKA_COMMAND, *replay, "--allowed-lateness=3650d", "--discard=late,invalid,failed", *table]
    ) as job:
        job.wait_for("it wrote them all", lambda: sum(job.metrics("sql_written")) == 200)
    assert table_keys(postgres, traffic) == Counter({sent.message.key for sent in traffic.sent})


@pytest.mark.parametrize("layout", ["sharded", "per_key"])
def test_rows_stay_a_lifetime_apart_through_a_crash(flink, postgres, traffic, layout):
    def beats(start):
        """Fifty keys, each every 50 ms for a second. With no Kafka key, a replay mixes them afresh."""
        times = [(key, start + 50 * beat) for beat in range(20) for key in range(50)]
        return [Message(None, json.dumps({"event_id": k, "created_at": at}).encode(), at) for k, at in times]

    flags = ["--lifetime=0.2s", "--lanes=2", "--allowed-lateness=10m", "--checkpointing_interval=5000"]
    with command(flink, traffic, layout, *flags, *table_flags(postgres, traffic)) as job:
        outputs(job, traffic, beats(now_ms() - 2000))
        job.wait_for_checkpoint()
        outputs(job, traffic, beats(now_ms() - 1000))
        crash(job, traffic, flink.kill_python_workers)
        job.wait_for_checkpoint()
    kept = defaultdict(list)
    for row in table_rows(postgres, traffic):
        kept[row["event_id"]].append(row["created_at"])
    assert len(kept) == 50
    for times in kept.values():
        assert len(times) >= 4  # Each row hides less than 0.4 s of the two seconds.
        assert all(later - earlier >= 200 for earlier, later in pairwise(sorted(times)))


def test_an_unwritable_row_goes_to_the_invalid_topic(flink, traffic, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "events.db")) as database:
        database.execute(
            "CREATE TABLE events (format, key_hash, occurrence, event_time,"
            " record CHECK (length(record) < 100), PRIMARY KEY (key_hash, occurrence))"
        )
        table = [f"--output-db=sqlite:///{tmp_path}/events.db", "--output-table=events"]
        with command(flink, traffic, "sharded", *table) as job:
            large = new_event(amount=10**50)
            traffic.send([*events(), large])
            (refused,) = job.wait_for(
                "it failed", lambda: [r for r in traffic.received() if r.output == "invalid"]
            )
            job.wait_for("the rest were written", lambda: sum(job.metrics("sql_written")) == 100)
        assert database.execute("SELECT count(*) FROM events").fetchone() == (100,)
    assert refused.message.value == large.value
    assert dict(refused.message.headers)["dedup-reason"] == b"unwritable"


def test_content_a_group_and_append_times(flink, kafka):
    flags = [
        "--content",
        "--ignore=attempt",
        "--allowed-lateness=1m",
        "--max-keys=1000",
        "--group-id=readers",
    ]
    with (
        contextlib.closing(Traffic(kafka, 1, {"message.timestamp.type": "LogAppendTime"})) as traffic,
        Job(flink, [*KAFKA_COMMAND, *traffic.flags(), *flags, *OPTIONS]) as job,
        contextlib.closing(Consumer({"bootstrap.servers": kafka.address, "group.id": "readers"})) as group,
    ):
        assert outputs(job, traffic, [Message(None, b'{"a": 1, "attempt": 1}', 1)]) == {"unique"}
        assert outputs(job, traffic, [Message(None, b'{"attempt": 2, "a": 1}', 1)]) == {"duplicates"}
        partition = [TopicPartition(traffic.topic, 0)]
        job.wait_for("it committed", lambda: group.committed(partition, 10)[0].offset == 2)


def test_only_the_connector_saves_a_password_and_not_a_providers(flink, kafka, traffic, tmp_path):
    secrets, config = tmp_path / "secrets.properties", tmp_path / "client.properties"
    secrets.write_text(f"password={kafka.password}\n")
    config.write_text(
        kafka.sasl_config.read_text().replace(kafka.password, f"${{file:{secrets}:password}}")
        + "config.providers=file\n"
        + "config.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider\n"
    )

    def saves_the_password(start, config):
        with start(flink, traffic, "sharded", f"--kafka-config={config}", address=kafka.sasl_address) as job:
            assert outputs(job, traffic, events()) == {"unique"}
            folder = Path(urlsplit(job.savepoint()).path)
        return any(kafka.password.encode() in file.read_bytes() for file in folder.iterdir())

    assert not saves_the_password(command, kafka.sasl_config)
    assert saves_the_password(connector, kafka.sasl_config)
    assert not saves_the_password(connector, config)


def test_keys_in_rocksdb_survive_a_crash(flink, traffic):
    flags = [*flink.rocksdb_args, "--allowed-lateness=10m"]
    with command(flink, traffic, "per_key", *flags) as job:
        known = events()
        outputs(job, traffic, known)
        job.wait_for_checkpoint()
        crash(job, traffic, flink.kill_python_workers)
        job.wait_for_checkpoint()
        assert outputs(job, traffic, known) == {"duplicates"}
    check(traffic, 600)


def test_a_job_server_that_beam_starts_from_a_jar(flink, traffic, tmp_path):
    """Beam's ready-made jar holds the same classes as this one points to."""
    classes, *libraries = flink.jars
    class_path = "\n  ".join(path.as_uri() for path in libraries)
    with zipfile.ZipFile(tmp_path / "job-server.jar", "w") as jar:
        main = "org.apache.beam.runners.flink.FlinkJobServerDriver"
        jar.writestr("META-INF/MANIFEST.MF", f"Main-Class: {main}\nClass-Path: {class_path}\n")
        for path in classes.rglob("*.class"):  # They keep this server on loopback too.
            jar.write(path, path.relative_to(classes))
    flags = [*traffic.flags(), "--key=event_id", "--allowed-lateness=1m", "--runner=FlinkRunner"]
    server = [f"--flink_master={flink.address}", f"--flink_job_server_jar={jar.filename}"]
    with Job(flink, [*KAFKA_COMMAND, *flags, *server], own_job_server=True) as job:
        assert outputs(job, traffic, events(1) * 2) == {"unique", "duplicates"}
