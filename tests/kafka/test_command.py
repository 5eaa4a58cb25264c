"""What the kafka command refuses before it needs a cluster. tests/flink runs it on one."""

import socket

import apache_beam as beam
import pytest

from dedup_transforms import KafkaJob
from dedup_transforms.cli.main import main
from dedup_transforms.kafka.client import preflight
from dedup_transforms.kafka.client.properties import read_properties

KEY = "--key id --allowed-lateness 1m"
OUT = "--output-topic out --discard late,invalid"
REMOTE = "--job_endpoint {server}"

on_flink = pytest.mark.skipif(
    tuple(map(int, beam.__version__.split(".")[:2])) < (2, 77), reason="this Beam is refused for Flink first"
)


@pytest.fixture
def server():
    """A port of ours, which refuses connections until it is told to listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


@pytest.fixture
def complaint(server, capsys):
    def run(flags, status=2):
        address = f"127.0.0.1:{server.getsockname()[1]}"
        servers = "" if "--bootstrap-servers" in flags else f"--bootstrap-servers {address}"
        words = f"kafka {servers} --topic in {flags.format(server=address)}".split()
        assert main(words) == status
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{KEY} --discard late,invalid", "give --output-topic, or --output-db"),
        (f"{KEY} --output-topic out --invalid-topic bad", "give --late-topic, or --discard late"),
        (f"{KEY} --output-topic out --discard late", "give --invalid-topic, or --discard invalid"),
        (f"{KEY} {OUT} --runner inline --parallelism 2", "--parallelism is for a job on Flink"),
        (f"{KEY} {OUT} --runner inline --layout per_key", "not for --runner inline"),
        (f"{KEY} {OUT} --http :9464", "--http: must be HOST:PORT"),
        (f"{KEY} {OUT} --http 127.0.0.1:65536", "--http: must be HOST:PORT"),
        (f"{KEY} {OUT} {REMOTE} --http 127.0.0.1:9464", "--http is for the inline job"),
        (f"{KEY} {OUT} --lanes 2", "--lanes is for a job on Flink, so give --flink_master"),
        (f"{KEY} {OUT} --output-topic other", "--output-topic takes one value"),
        (f"{KEY} {OUT} --runner inline --time t --seen-since 2200-01-01T00:00Z", "ahead of the clock"),
        (f"{KEY} {OUT} --exactly-once --seen-since soon", "--seen-since must be a time"),
        (
            f"{KEY} {OUT} --runner inline --time t --timezone America/Chicago --seen-since 2024-05-01T00:00",
            "--seen-since could be 2024-05-01T00:00:00Z or, as records' times are read, 2024-05-01T05:00:00Z",
        ),
        (
            f"--content --allowed-lateness 1m {OUT} --key-header id",
            "give --key-header or --content, not both",
        ),
        (f"{KEY} {OUT} --compare amount", "give --conflicts-topic, or --discard conflicts"),
        (f"{KEY} {OUT} --conflicts-topic c", "--conflicts-topic needs --compare"),
        (f"{KEY} {OUT} --late-topic late", "--late-topic or --discard late, not both"),
        (f"{KEY} {OUT} --discard unique", "not 'unique'"),
        (f"{KEY} {OUT} --duplicates-topic in", "is the input"),
        (f"{KEY} {OUT} --output-db sqlite:///x.db", "--output-db and --output-table together"),
        (f"{KEY} {OUT} --duplicates-topic out", "is for unique records"),
        (f"{KEY} {OUT} --output-db sqlite:///x.db --output-table t", "or --discard failed"),
        (f"--allowed-lateness 1m {OUT}", "--key FIELD, --kafka-key or --content"),
        (f"{KEY} {OUT},failed --output-db mysql://me@db --output-table t", "must start with sqlite:///"),
        (f"{KEY} {OUT} --keep latest", "--keep latest needs --time"),
        (f"{KEY} {OUT} --order-by v", "--order-by needs --keep latest"),
        (f"{KEY} {OUT} --superseded-topic old", "--superseded-topic needs --keep latest"),
        (f"{KEY} {OUT} --delete-when gone", "--delete-when needs"),
        (f"{KEY} {OUT} --keep latest --time t --lifetime 1h", "--lifetime doesn't go with --keep latest"),
        (
            f"{KEY} {OUT} {REMOTE} --keep latest --time t --layout per_key",
            "per_key doesn't go with --keep latest",
        ),
        (f"{KEY} {OUT} --keep latest --time t --superseded-topic out", "is for unique records"),
        (f"--key id {OUT}", "give --allowed-lateness"),
        (f"--key id --allowed-lateness soon {OUT}", "--allowed-lateness must be"),
        (f"{KEY} {OUT} {REMOTE} --layout per_key --max-keys 5", "--max-keys"),
        (f"{KEY} {OUT} --kafka-config /no/such.properties", "/no/such.properties"),
        (f"{KEY} {OUT} --savepoint_pth x", "did you mean --savepoint_path?"),
        (f"{KEY} {OUT} --savepoint_path=", "--savepoint_path is empty"),
        pytest.param(
            f"{KEY} {OUT} {REMOTE} --bootstrap-servers kafka",
            "must be HOST:PORT, not 'kafka'",
            marks=on_flink,
        ),
    ],
)
def test_a_mistake_gets_one_line(complaint, flags, cause):
    assert cause in complaint(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--keep latest --time t --discard conflicts",
        pytest.param(f"{REMOTE} --max_bundle_size 9", marks=on_flink),
    ],
)
def test_a_broker_that_is_down_is_no_wrong_setting(complaint, flags):
    assert "no Kafka broker can be reached at 127.0.0.1:" in complaint(f"{KEY} {OUT} {flags}", status=1)


@on_flink
def test_no_java_gets_one_line(complaint, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    assert "Java was not found" in complaint(f"{KEY} {OUT} --flink_master {{server}}")


@on_flink
def test_a_port_that_is_not_kafka_gets_one_line(complaint, server, monkeypatch):
    monkeypatch.setattr(preflight, "TIMEOUT_SECONDS", 0.5)
    server.listen()
    assert "does not answer as a Kafka broker" in complaint(f"{KEY} {OUT} {REMOTE}", status=1)


@on_flink
def test_a_program_is_refused_a_misspelt_savepoint():
    with pytest.raises(ValueError, match="did you mean --savepoint_path"):
        KafkaJob("127.0.0.1:1", ["--savepoint-path=/x"])


def test_properties_are_read_as_java_reads_them(tmp_path):
    path = tmp_path / "client.properties"
    path.write_bytes(
        b"# a comment \\\r\n! another\r\n\r\na = 1\r\nb:x=y\r\n"
        b'jaas=Login required \\\r\n    password="p#\\u00e9";\r\n'
        b"long=a\\\r\n  #b\r\npath=C:\\\\keys\\\\\r\nempty=\r\n"
    )
    assert read_properties(path) == {
        "a": "1",
        "b": "x=y",
        "jaas": 'Login required password="p#é";',
        "long": "a#b",
        "path": "C:\\keys\\",
        "empty": "",
    }


def test_a_line_that_is_no_setting_is_refused_without_being_shown(tmp_path):
    path = tmp_path / "client.properties"
    path.write_text("a=1\nhunter2\n")
    with pytest.raises(ValueError, match="setting 2 in") as raised:
        read_properties(path)
    assert "hunter2" not in str(raised.value)
