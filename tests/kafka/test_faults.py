"""What a broker does to a job: it pauses, refuses, and has limits."""

import contextlib
import os
import random
import re
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from cluster.flink import ROOT
from cluster.processes import wait_for
from cluster.traffic import OUTPUTS, Message, now_ms
from dedup_transforms.clock import wall_clock
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.broker import Broker, scan
from dedup_transforms.kafka.client.calls import ATTEMPT_SECONDS
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError
from dedup_transforms.kafka.protocol.generation import Opening
from dedup_transforms.kafka.protocol.plan import Plan, Routing, Source, Target
from dedup_transforms.kafka.protocol.writer import Fence
from tests.flink.checker import check
from tests.flink.steps import events
from tests.kafka import proving
from tests.kafka.conftest import PATIENT
from tests.kafka.inline import LATENESS
from tests.kafka.test_settings import OAUTH

BY_KAFKA_KEY = ("--kafka-key", "--allowed-lateness=1h")
NO_EXPIRY = {"transaction.timeout.ms": 900_000, "session.timeout.ms": 1500}
"""A job that waits for its transaction to expire outlasts a test's patience."""


def open_lanes(broker, traffic, lanes=1):
    unique = traffic.topic_of("unique")
    plan = Plan(
        Source((traffic.topic,)), target=Target(unique, {"unique": unique}), routing=Routing(lanes, lanes)
    )
    list(Opening(broker, plan, None, wall_clock).steps())
    return plan


@contextlib.contextmanager
def frozen(kafka):
    kafka.nodes[0].process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        kafka.nodes[0].process.send_signal(signal.SIGCONT)


def test_an_expired_transaction_is_told_from_a_takeover(kafka, traffic):
    plan = open_lanes(broker := Broker(ClientSettings(kafka.address)), traffic)
    unique = [(traffic.topic_of("unique"), 0)]
    fence = Fence(Broker(ClientSettings(kafka.address, {"transaction.timeout.ms": 5000})), plan, 0)
    fence.transactor.send(unique[0][0], Columns([None], [b"paid"], [0], [None]))
    fence.transactor.flush()
    wait_for("it expired", lambda: broker.ends(unique, stable=True) == {unique[0]: 2})
    with pytest.raises(Interrupted, match="ended the transaction"):
        fence.commit(fence.last.next())

    fence = Fence(broker, plan, 0)
    open_lanes(broker, traffic)
    with pytest.raises(Fenced):
        fence.commit(fence.last.next())


def test_a_call_that_times_out_gives_no_offset_and_is_repeated(kafka, traffic):
    broker = Broker(ClientSettings(kafka.address))
    ends = broker.ends([(traffic.topic, 0)])
    with frozen(kafka):
        assert broker.known_ends(ends, 0.2) == {}
        threading.Timer(ATTEMPT_SECONDS + 1, kafka.nodes[0].process.send_signal, [signal.SIGCONT]).start()
        assert broker.ends(ends) == {(traffic.topic, 0): 0}


def test_a_commit_to_a_frozen_broker_heeds_ctrl_c(kafka, traffic, run):
    job = run(traffic, config=NO_EXPIRY)
    with traffic.load(per_second=500):
        job.freeze_in_a_transaction(Broker(ClientSettings(kafka.address)))
    with frozen(kafka):
        job.send_signal(signal.SIGCONT)
        job.send_signal(signal.SIGINT)
        assert job.last_words() == (0, "The job has ended.")
    run(traffic).wait_for("all came out", traffic.has_come_out)
    check(traffic, LATENESS)


def test_a_permanent_error_stops_the_job_with_the_brokers_reason(traffic, run):
    job = run(traffic, config={"transaction.timeout.ms": 3_600_000})
    traffic.send(events())
    job.stops_saying("Kafka refused", "Transaction timeout is larger than the maximum")


def test_a_login_that_is_refused_later_is_not_retried(kafka, traffic):
    with pytest.raises(JobError, match=r"refused the login.*Invalid username or password"):
        Broker(ClientSettings(kafka.sasl_address, limited(kafka) | {"sasl.password": "old"})).topics(["any"])


def test_tokens_are_renewed_while_the_job_runs(kafka, traffic, run):
    config = OAUTH | {"oauth_cb": "tests.kafka.test_settings:unsigned_token", "sasl.oauthbearer.config": 10}
    job = run(traffic, config=config, address=kafka.sasl_address)
    assert job.outputs(first := events()) == {"unique"}
    time.sleep(11)  # so that every token so far has expired
    assert job.outputs(first) == {"duplicates"}


def test_settings_that_a_managed_service_refuses_are_left_to_it(kafka, traffic, run):
    kafka.create_topics({(unique := f"managed-{traffic.topic}"): 1})
    run(traffic, f"--output-topic={unique}").wait_until_started()
    assert kafka.own_config(f"{unique}-dedup-progress").keys() == {
        "cleanup.policy",
        "retention.ms",
        "retention.bytes",
    }


def limited(kafka):
    login = {"sasl.mechanism": "PLAIN", "sasl.username": "limited", "sasl.password": kafka.password}
    return {"security.protocol": "SASL_PLAINTEXT", "session.timeout.ms": 1500, **login}


def allow(kafka, traffic, *uses, but=None):
    """Gives the ACLs that the manual's table has for these uses."""
    page = (ROOT / "docs/reference/kafka-settings.md").read_text()
    rows = re.findall(r"^\| (.+) \| (Topic|Group|TransactionalId) `(.+)` \| (.+) \|$", page, re.MULTILINE)
    assert {use for use, *_ in rows} >= set(uses)
    names = {
        "INPUT": [traffic.topic],
        "OUTPUT": list(map(traffic.topic_of, (*OUTPUTS, "missing"))),
        "GROUP": [traffic.topic],
    }
    wanted = [
        AclBinding(
            ResourceType[constant(kind)],
            own.removesuffix("*"),
            ResourcePatternType["PREFIXED" if own.endswith("*") else "LITERAL"],
            *("User:limited", "*", AclOperation[constant(operation)], AclPermissionType.ALLOW),
        )
        for use, kind, name, operations in rows
        for own in names.get(name, [name.replace("UNIQUE", traffic.topic_of("unique"))])
        for operation in operations.split(", ")
        if use in uses and (own, operation) != but
    ]
    admin = kafka.admin()
    for answer in admin.create_acls(list(set(wanted))).values():
        answer.result(60)
    kafka.create_topics({str(uuid.uuid4()): 1})  # a broker that has heard of this has heard of them


def constant(name):
    return re.sub("(?<=.)(?=[A-Z])", "_", name).upper()


def test_the_manual_s_acls_are_enough_inline(kafka, traffic, run):
    allow(kafka, traffic, "Every job", "Inline", "`--group-id`", "`--create-topics`")
    flags = f"--group-id={traffic.topic}", "--create-topics", f"--late-topic={traffic.topic_of('missing')}"

    def replica():
        return run(traffic, *flags, config=limited(kafka), address=kafka.sasl_address)

    active = replica()
    assert active.outputs(first := events()) == {"unique"}
    broker, parts = Broker(ClientSettings(kafka.address)), [(traffic.topic, 0), (traffic.topic, 1)]
    active.wait_for(
        "the group's offsets", lambda: sum(broker.committed(traffic.topic, parts).values()) == 100
    )
    (standby := replica()).wait_until_standing_by()
    active.stop()
    assert standby.outputs(first) == {"duplicates"}
    standby.stop()
    kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
    assert (taking_over := replica()).outputs(first) == {"duplicates"}
    assert "uthoriz" not in active.output() + standby.output() + taking_over.output()


def test_the_manual_s_acls_are_enough_for_lanes(kafka, traffic):
    broker = Broker(ClientSettings(kafka.sasl_address, limited(kafka)))
    with pytest.raises(JobError, match="authorization failed"):
        open_lanes(broker, traffic)
    allow(kafka, traffic, "Every job", "Several lanes")
    for lanes in (2, 3):
        plan = open_lanes(broker, traffic, lanes)
    fence = Fence(broker, plan, 2)
    fence.commit(fence.last.next())


def test_the_manual_s_acls_are_enough_beside_the_job(kafka, traffic, run, tmp_path):
    (file := tmp_path / "limited").write_text(
        "".join(f"{name}={own}\n" for name, own in limited(kafka).items())
    )
    flags = *traffic.flags(kafka.sasl_address), *PATIENT, f"--kafka-config={file}"
    job = run(traffic)
    for partition in range(2):
        job.outputs(events(), partition=partition)
    assert job.outputs(events(1, age=86_400)) == {"late"}
    job.stop()
    for command, uses in [
        (["kafka", "--dry-run"], ["`--dry-run` or `audit`"]),
        (["audit"], ["`audit`"]),
        (["recover"], ["Every job", "`recover`"]),
    ]:
        allow(kafka, traffic, *uses)
        done = proving.run(*command, *flags)
        assert done.status == 0, done.err
    assert "1 recovered" in done.err


def test_a_refusal_in_a_large_batch_has_the_brokers_reason(kafka, traffic):
    unique = traffic.topic_of("unique")
    allow(kafka, traffic, "Every job", but=(unique, "Write"))
    transactor = Broker(ClientSettings(kafka.sasl_address, limited(kafka))).transactor(
        f"dedup-transforms-{unique}", [unique]
    )

    def keep_sending():
        for _ in range(1000):
            transactor.send(unique, Columns(*([part] * 10_000 for part in (None, b"paid", 0, None))))

    with pytest.raises(JobError, match="Topic authorization failed"):
        keep_sending()


def test_batches_fit_their_topic(kafka, traffic, run):
    kafka.configure(traffic.topic_of("unique"), {"max.message.bytes": "100000"})
    rng = random.Random(0)
    traffic.send([Message(b"%d" % n, rng.randbytes(1000), now_ms()) for n in range(2000)])
    job = run(traffic, rules=BY_KAFKA_KEY, config={"compression.type": "lz4"})
    job.wait_for("all came out", traffic.has_come_out)
    kafka.configure(traffic.topic_of("unique"), {"max.message.bytes": "20000"})
    assert job.outputs([Message(b"more %d" % n, rng.randbytes(1000), now_ms()) for n in range(500)]) == {
        "unique"
    }
    check(traffic, LATENESS)


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_record_that_fitted_the_input_by_its_codec_fits_the_output(kafka, new_traffic, run, codec):
    traffic, rng = new_traffic({"max.message.bytes": "1000000"}), random.Random(0)
    traffic.renew_producer({"compression.type": codec, "batch.size": 100_000})
    kafka.configure(traffic.topic_of("unique"), {"max.message.bytes": "1016384"})
    large = [Message(b"large %d" % n, rng.randbytes(850_000).hex().encode(), now_ms()) for n in range(2)]
    job = run(traffic, rules=BY_KAFKA_KEY, config=NO_EXPIRY)
    assert job.outputs([*events(), large[0], *events(), large[1], *events()]) == {"unique"}
    assert job.output().count("Started, with") == 1

    kafka.configure(traffic.topic_of("unique"), {"max.message.bytes": "500000"})
    traffic.send([*events(), large[0]._replace(key=b"too large"), *events()])
    job.stops_saying(f"offset 402 in partition 0 of '{traffic.topic}'", "max.message.bytes")
    kafka.configure(traffic.topic_of("unique"), {"max.message.bytes": "1016384"})
    run(traffic, rules=BY_KAFKA_KEY).wait_for("all came out", traffic.has_come_out)
    check(traffic, LATENESS)


def test_keys_from_librdkafka_keep_their_partitions_with_its_partitioner(kafka, new_traffic, run):
    traffic, broker = new_traffic(partitions=4), Broker(ClientSettings(kafka.address))
    kafka.create_topics({(output := f"{traffic.topic}-wide"): 4})

    def places(topic):
        parts = [(topic, number) for number in range(4)]
        fetches = list(scan(broker, broker.starts(parts), broker.ends(parts, stable=True)))
        return {
            key: run.partition[1] for f in fetches for run, own in f.slices() for key in f.records.keys[own]
        }

    traffic.send(events())
    job = run(traffic, f"--output-topic={output}", config={"partitioner": "consistent_random"})
    job.wait_for("all came out", lambda: len(places(output)) == 100)
    assert places(output) == places(traffic.topic)


@pytest.mark.long
@pytest.mark.parametrize(("copies", "partitions"), [(1, 1), (1, 256), (10, 1)])
def test_a_compressible_backlog_takes_bounded_memory(kafka, new_traffic, run, copies, partitions):
    traffic, count = new_traffic(partitions=partitions), 140_000
    settings = {"compression.type": "zstd", "linger.ms": 1000, "sticky.partitioning.linger.ms": 0}
    producer = Producer({"bootstrap.servers": kafka.address, **settings})
    for number in range(count * copies):
        producer.produce(traffic.topic, b"x" * 10_000, b"%d" % (number % count))
        if number % 20_000 == 0:
            producer.flush()
    producer.flush()
    job = run(traffic, "--duplicates-topic=", rules=BY_KAFKA_KEY)
    done = f"{count:,} unique, {count * (copies - 1):,} duplicates"
    job.wait_for("all came out", lambda: done in job.output(), timeout=1800)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())[1]) // 1000
    stored = sum(os.path.getsize(kafka.nodes[0].segment(traffic.topic, n)) for n in range(partitions))
    print(f"\n{stored / 1e6:.1f} MB on disk in {partitions} partitions took {peak} MB")
    assert peak < 600
