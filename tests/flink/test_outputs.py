"""Undisturbed jobs."""

import socket
from collections import Counter

import pytest

from cluster.jobs import KAFKA_COMMAND, Job
from cluster.traffic import Message, new_event, now_ms
from dedup_transforms.cli.main import main
from dedup_transforms.kafka.beam import job as kafka_job
from tests.flink.checker import check, faults
from tests.flink.steps import (
    LATENESS,
    OPTIONS,
    as_time_passes,
    check_explanation,
    command,
    events,
    outputs,
    program,
    wait_for_watermark,
    wait_until_forgotten,
)


def test_every_output(flink, traffic, layout):
    with command(flink, traffic, layout) as job:
        first = events()
        assert outputs(job, traffic, first) == {"unique"}
        wait_for_watermark(job, traffic)
        assert outputs(job, traffic, events(age=LATENESS + 10)) == {"late"}
        assert outputs(job, traffic, events(age=LATENESS / 2)) == {"unique"}
        traffic.send_events(1000, reach=1)
        traffic.send([new_event()._replace(headers=(("trace", b"\xff\0"), ("trace", b""), ("é", b"2")))])
        bad = {
            Message(b"gone", None, now_ms()): b"tombstone",
            Message(None, b"\xff{", now_ms(), (("trace", b"1"),)): b"unparseable",
            Message(b"", b'{"created_at": 1}', now_ms()): b"missing_key",
            new_event(age=-7200)._replace(timestamp=now_ms()): b"future_time",
        }
        bad_serials = traffic.send(list(bad), valid=False)
        wait_until_forgotten(job, traffic, first)
        assert outputs(job, traffic, first) == {"late"}
        job.wait_for("all came out", traffic.has_come_out)

        if layout != "by_time":  # Its keys go half an hour at a time: see test_by_time.py.
            sent = len({sent.message.key for sent in traffic.sent if sent.valid}) - 100  # less the late ones
            as_time_passes(job, traffic, "keys went", lambda: sum(job.metrics("keys_forgotten")) >= sent)
            job.wait_for("all came out", traffic.has_come_out)
        assert job.failures() == []
        assert job.client.output().count("2 readers and one lane") == 1

    check(traffic, LATENESS)
    reasons = {serial: dict(message.headers).get("dedup-reason") for _, serial, message in traffic.received()}
    assert [reasons[serial] for serial in bad_serials] == list(bad.values())


@pytest.mark.long
def test_explain_can_be_turned_on_at_a_restore(flink, traffic):
    with command(flink, traffic, "sharded") as job:
        outputs(job, traffic, events(1) * 2)
        flags = ["--explain", "--lanes=2", "--allowed-lateness=10m", f"--savepoint_path={job.savepoint()}"]
    with command(flink, traffic, "sharded", *flags) as job:
        check_explanation(lambda messages: outputs(job, traffic, messages), traffic)


def test_the_checker_fails_a_broken_job(flink, traffic):
    with program(flink, traffic, "sharded", "--change=broken-key") as job:
        outputs(job, traffic, events(10) * 2)
    found = faults(traffic.sent, traffic.received(), LATENESS)
    assert {kind: len(serials) for kind, serials in found.items()} == {"emitted twice": 10}


def test_the_program_to_copy(flink, traffic):
    with Job(flink, ["pipelines/kafka_on_flink.py", *traffic.flags()[:2]]) as job:
        traffic.send(events(10) * 2)
        last = traffic.send([Message(sent.message.key, b"?", now_ms()) for sent in traffic.sent], valid=False)
        job.wait_for("they came out", lambda: traffic.has_come_out([*range(10), *last]))
        job.wait_for(
            "it counted the duplicates", lambda: sum(job.metrics("dedup_transforms_duplicates")) == 10
        )
    assert Counter(record.output for record in traffic.received()) == {"unique": 10, "invalid": 20}


def test_opaque_values_under_the_kafka_key_with_conflicts(flink, traffic):
    flags = ["--kafka-key", "--compare-content", f"--conflicts-topic={traffic.topic_of('conflicts')}"]
    with Job(flink, [*KAFKA_COMMAND, *traffic.flags(), *flags, "--allowed-lateness=10m", *OPTIONS]) as job:
        record = Message(b"\xfe", b"\0\xff", now_ms())
        for message, output in [
            (record, "unique"),
            (record._replace(timestamp=now_ms() + 1), "duplicates"),
            (record._replace(value=b""), "conflicts"),
            (record._replace(key=b"large", value=b"0" * 3_000_000), "unique"),
            (record._replace(value=None), "invalid"),
            (record._replace(key=None), "invalid"),
            (record._replace(key=b"k", headers=(("null", None),)), "unique"),
        ]:
            assert outputs(job, traffic, [message]) == {output}
        assert traffic.received()[-1].message.headers == (("null", None),)
        assert "A resend with a new timestamp is caught only within" in job.client.output()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--topic=nowhere", "has no topic 'nowhere'"),
        ("--late-topic=nowhere", "has no topic 'nowhere'"),
        ("--output-db=sqlite:////no/such/folder/x.db --output-table=t", "can't be opened"),
    ],
)
def test_a_mistake_that_only_a_server_can_show_gets_one_line(flink, traffic, flag, cause):
    with command(flink, traffic, "sharded", *flag.split()) as job:
        assert cause in job.refusal()


def test_a_wrong_password_gets_one_line_without_it(flink, kafka, traffic, tmp_path):
    config = tmp_path / "client.properties"
    config.write_text(kafka.sasl_config.read_text().replace(kafka.password, "hunter2"))
    with command(flink, traffic, "sharded", f"--kafka-config={config}", address=kafka.sasl_address) as job:
        assert job.refusal(1) == f"dedup-transforms: Kafka at {kafka.sasl_address} refused the login"


def test_an_unreachable_job_server_gets_one_line(traffic, capsys, monkeypatch):
    monkeypatch.setattr(kafka_job, "TIMEOUT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        flags = ["--key=id", "--allowed-lateness=1m", f"--job_endpoint={address}"]
        assert main(["kafka", *traffic.flags(), *flags]) == 1
    assert capsys.readouterr().err == f"dedup-transforms: no Beam job server can be reached at {address}\n"


def test_an_unreachable_job_manager_gets_one_line(traffic, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        flags = ["--key=id", "--allowed-lateness=1m", f"--flink_master={address}"]
        assert main(["kafka", *traffic.flags(), *flags]) == 1
    assert capsys.readouterr().err == f"dedup-transforms: no Flink JobManager can be reached at {address}\n"
