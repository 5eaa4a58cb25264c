"""What an operator sees of the inline command, on a real broker."""

import json
import os
import socket
from pathlib import Path

from cluster.processes import HOST
from cluster.traffic import Message, now_ms
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from tests.flink.steps import events
from tests.kafka.inline import Inline, pair

IMPATIENT = (
    "-c",
    "import sys; from dedup_transforms.cli.main import main"
    "\nfrom dedup_transforms.kafka.service import monitor"
    "\nmonitor.STUCK_SECONDS = 8; sys.exit(main())",
    "kafka",
)


def parse_when_free(record):
    """A value that names a pipe holds the job up, until the pipe is written to."""
    return json.loads(Path(record.value.decode()).read_text() if record.value[:1] == b"/" else record.value)


def test_the_metrics_count_what_was_committed(start, tmp_path):
    first, second = pair(start, f"--output-db=sqlite:///{tmp_path}/out.db", "--output-table=t")
    sent = events()
    assert first.outputs(sent * 2 + sent[:50]) == {"unique", "duplicates"}
    first.wait_until("watermark_ms", bool)
    assert first.outputs(events(3, age=3600)) == {"late"}
    assert first.outputs([Message(None, b"?", now_ms())], valid=False) == {"invalid"}
    first.wait_until("invalid_total", bool)
    found = first.wait_until("kafka_lag_seconds", lambda seconds: seconds == 0)
    counted = {"unique": 100, "duplicates": 150, "late": 3, "invalid": 1, "sql_written": 100, "sql_failed": 0}
    assert {name: found[f"{name}_total"] for name in counted} == counted
    assert 3_000_000 < found["late_by_ms_sum"] / found["late_by_ms_count"] < 4_000_000
    assert found["watermark_ms"] <= max(message.timestamp for message in sent)
    assert [found[name] for name in ("active", "standby", "kafka_reachable")] == [1, 0, 1]
    assert found["keys_held"] + found["keys_forgotten_total"] == 100

    found = second.wait_until("kafka_lag", lambda lag: lag == 0)
    assert [found[name] for name in ("active", "standby", "unique_total")] == [0, 1, 0]
    assert found["keys_held"] + found["keys_forgotten_total"] == 100
    assert "last_commit_age_seconds" in found
    assert [second.status(path) for path in ("/healthz", "/readyz?verbose", "/")] == [200, 200, 404]


def test_a_stuck_loop_is_unhealthy_and_its_lag_grows(start, traffic, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    job = start(f"--parse={__name__}:parse_when_free", program=IMPATIENT)
    job.outputs(events())
    traffic.send([Message(None, bytes(pipe), now_ms())], valid=False)
    job.wait_for("it was unhealthy", lambda: job.status("/healthz") == 503)
    found = job.wait_until("kafka_lag_seconds", lambda seconds: seconds > 7)
    assert (found["kafka_lag"], found["last_commit_age_seconds"] > 6) == (1, True)
    pipe.write_text("{}")
    job.wait_for("it was well", lambda: job.status("/healthz") == 200)
    job.wait_until("kafka_lag_seconds", lambda seconds: seconds == 0)


def test_an_outage_is_told_once_and_its_lag_is_unknown(start, kafka):
    replicas = pair(start, program=IMPATIENT)
    sent = events()
    replicas[0].outputs(sent)
    kafka.kill()
    try:
        for job in replicas:
            found = job.wait_until("kafka_reachable", lambda is_reachable: not is_reachable)
            assert not found.keys() & {"kafka_lag", "kafka_lag_seconds"}
        for job in replicas:
            job.wait_for("it reported", lambda job=job: "lag not" in job.output().partition("be reached")[2])
            assert job.status("/healthz") == 200
    finally:
        kafka.start()
    assert replicas[0].outputs(sent) <= {"duplicates", "late"}
    for job in replicas:
        job.wait_until("kafka_lag", lambda lag: lag == 0)
        said = job.output()
        assert (said.count("Kafka can't be reached"), said.count("Kafka is back")) == (1, 1)
        assert "FAIL [" not in said


def test_an_input_that_is_deleted_is_told_and_its_lag_is_unknown(start, kafka, traffic):
    kafka.create_topics({(other := f"{traffic.topic}-other"): 1})
    job = start(f"--topic={other}")
    job.wait_until("kafka_lag", lambda lag: lag == 0)
    kafka.delete_topic(other)
    assert "kafka_lag" not in job.wait_until("kafka_reachable", lambda is_reachable: not is_reachable)
    assert f"It has no topic '{other}'" in job.output()


def test_no_port_is_open_without_the_flag(start, tmp_path, traffic):
    def listening(job):
        sockets = {os.readlink(link) for link in Path(f"/proc/{job.pid}/fd").iterdir() if link.exists()}
        rows = [
            line.split()
            for kind in ("tcp", "tcp6")
            for line in Path(f"/proc/net/{kind}").read_text().splitlines()
        ]
        return sum(row[3] == "0A" and f"socket:[{row[9]}]" in sockets for row in rows)

    (served := start()).wait_until_started()
    with Inline(tmp_path, traffic) as job:
        job.wait_until_standing_by()
        assert (listening(served), listening(job)) == (1, 0)


def test_a_port_in_use_is_a_wrong_setting_in_json_too(tmp_path, traffic):
    with socket.create_server((HOST, 0)) as held:
        flag = f"--http={HOST}:{held.getsockname()[1]}"
        with Inline(tmp_path, traffic, flag, "--log-format=json") as job:
            status, line = job.last_words()
    assert (status, json.loads(line)["level"], "--http can't listen" in line) == (2, "ERROR", True)


def test_missing_outputs_are_made_like_the_input(start, kafka, traffic):
    source, made = f"{traffic.topic}-source", f"{traffic.topic}-made"
    own = {"cleanup.policy": "compact", "max.message.bytes": "3000000"}
    kafka.create_topics({source: 3}, own)
    flags = [f"--topic={source}", f"--late-topic={made}"]
    status, words = start(*flags).last_words()
    assert (status, f"no topic '{made}'" in words, "--create-topics" in words) == (2, True, True)
    start(*flags, "--create-topics").wait_until_started()
    broker = Broker(ClientSettings(kafka.address))
    found, config = broker.topics([made, traffic.topic_of("unique")]), broker.config(made)
    assert [topic.partitions for topic in found.values()] == [2, 1]
    assert (config["cleanup.policy"], int(config["max.message.bytes"]) > 3_000_000) == ("delete", True)
    assert config["retention.ms"] == broker.config(traffic.topic)["retention.ms"] == "-1"
