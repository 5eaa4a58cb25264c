"""`recover` beside the real job."""

import contextlib
import random
import sqlite3
import time
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from confluent_kafka import Producer

from cluster.processes import wait_for
from cluster.traffic import Message, Traffic, now_ms
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.prove import recover as recovering
from tests.flink.steps import events
from tests.kafka.inline import RULES, Inline
from tests.kafka.proving import audit, run
from tests.kafka.test_audit import HOUR, START, event, filler

PROGRAM = ("-m", "dedup_transforms", "recover")


@pytest.fixture
def traffic(kafka):
    with contextlib.closing(Traffic(kafka, 1)) as made:
        yield made


@pytest.fixture
def start(tmp_path, traffic):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(Inline(tmp_path, traffic, *flags, **more))


def recover(traffic, *flags):
    done = run("recover", *traffic.flags(), *RULES, *flags)
    assert done.status == 0, done.err
    return done.err


def late(job, messages, *flags):
    """Returns once `recover` can see the commit that made them late."""
    assert job.outputs(messages) == {"late"}
    wait_for("the commit", lambda: not audit(*job.traffic.flags(), *RULES, *flags)["pending"])


def emitted(traffic, at_least):
    def keys():
        return Counter(own.message.key for own in traffic.received() if own.output == "unique")

    wait_for("the recovered records", lambda: keys().total() >= at_least)
    return keys()


def test_what_never_came_out_does_once_and_the_job_never_emits_it_again(start, kafka, traffic, tmp_path):
    flags = [f"--output-db=sqlite:///{tmp_path}/out.db", "--output-table=t", "--compare=amount"]
    flags.append(f"--conflicts-topic={traffic.topic_of('conflicts')}")
    seen, new = event("seen", 0), event("new", 0)
    with start(*flags) as job:
        job.outputs([seen, *filler(HOUR)])
        late(job, [seen, new, new, event("seen", 0, amount=2)], *flags)
        counts = "2 duplicates, 1 conflicts, 0 left\n"
        for table in ([], [flags[0], "--output-table=other"]):
            refused = run("recover", *traffic.flags(), *RULES, *table, *flags[2:])
            assert refused.status
            assert "the job fills the table 't'" in refused.err
        elsewhere = run("recover", *traffic.flags(), *RULES, flags[0] + "2", *flags[1:])
        assert elsewhere.status
        assert "is in another database" in elsewhere.err
        assert recover(traffic, *flags, "--dry-run") == f"4 late records: 1 to recover, {counts}"
        assert recover(traffic, *flags) == f"4 late records: 1 recovered, {counts}"
        assert recover(traffic, *flags).startswith("0 late records")
        late(job, [new], *flags)
        assert job.exit_code is None
    with start(*flags, rules=[*RULES[:2], "--allowed-lateness=30d"]) as job:
        late(job, [new], *flags)
    assert recover(traffic, *flags).startswith("2 late records: 0 recovered, 2 duplicates")
    report = audit(*traffic.flags(), *RULES, *flags)
    assert (report["status"], report["recovered"], report["outputs"]["late"]) == (0, 1, 6)
    story = audit(*traffic.flags(), *RULES, *flags, "--trace=new")["copies"]
    assert [own["output"] for own in story[:2]] == ["late", "unique"]
    assert story[1]["why"].startswith(f"recovered from {traffic.topic_of('late')}:0:1")

    kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
    assert start(*flags, rules=[*RULES[:2], "--allowed-lateness=30d"]).outputs([new]) == {"duplicates"}
    assert set(emitted(traffic, 32).values()) == {1}
    with contextlib.closing(sqlite3.connect(tmp_path / "out.db")) as table:
        assert table.execute("SELECT count(*) FROM t").fetchone() == (32,)


def test_with_a_lifetime_a_record_waits_until_the_job_could_emit_nothing_near_it(start, traffic):
    job = start(flag := "--lifetime=2h")
    job.outputs([event("a", 0), *filler(6 * HOUR)])
    late(job, [event("b", 5 * HOUR), event("a", HOUR), event("c", 5 * HOUR), event("a", 3 * HOUR)], flag)
    said = recover(traffic, flag)
    assert said.startswith("4 late records: 1 recovered, 1 duplicates, 2 left\n2 are left, from ")
    assert recover(traffic, flag).startswith("2 late records: 0 recovered, 0 duplicates, 2 left")
    assert job.outputs([event("b", 6 * HOUR), *filler(8 * HOUR)]) == {"unique"}
    late(job, [event("d", 0)], flag)
    assert recover(traffic, flag) == "3 late records: 2 recovered, 1 duplicates, 0 left\n"
    assert [emitted(traffic, 65)[key] for key in (b"a", b"b", b"c", b"d")] == [2, 1, 1, 1]
    assert audit(*traffic.flags(), *RULES, flag)["status"] == 0


def test_a_record_that_only_the_cap_made_late_waits_since_a_restart_can_take_its_retry(start, traffic):
    with start("--max-keys=5") as job:
        job.outputs([event(str(n), n) for n in range(10)])
        late(job, [event("new", 0)])
    assert "0 recovered, 0 duplicates, 1 left" in recover(traffic)
    assert start().outputs([event("new", 0)]) == {"unique"}


def test_records_whose_originals_retention_may_have_taken_are_left(start, kafka, traffic):
    job = start()
    job.outputs([event("gone", 0)])
    job.outputs([event("kept", HOUR), *filler(2 * HOUR)])
    kafka.delete_records(traffic.topic_of("unique"), 0, 1)
    late(job, [event("gone", 0), event("kept", HOUR), event("new", HOUR)])
    said = recover(traffic)
    assert said.startswith("3 late records: 1 recovered, 1 duplicates, 1 left\n")
    assert "retention" in said
    assert recover(traffic).endswith("Earlier runs left 1 for good.\n")


def test_records_from_before_seen_since_are_left_also_once_the_flag_is_gone(start, traffic):
    job = start(f"--seen-since={START + HOUR}")
    job.outputs(filler(3 * HOUR))
    late(job, [event("elsewhere", 0), event("new", 2 * HOUR)])
    assert recover(traffic).startswith("2 late records: 1 recovered, 0 duplicates, 1 left\n")


def test_a_run_that_cant_read_the_jobs_records_leaves_them_for_one_that_can(start, traffic):
    job = start()
    job.outputs(filler(HOUR))
    late(job, [event("new", 0)])
    done = run("recover", *traffic.flags(), *RULES, "--parse=tests.kafka.values:split_fields")
    assert (done.status, "though the job could read it" in done.err) == (1, True)
    assert recover(traffic) == "1 late records: 1 recovered, 0 duplicates, 0 left\n"


def test_records_that_are_not_the_jobs_are_left_or_refused(start, kafka, traffic):
    job = start()
    job.outputs(filler(HOUR))
    late(job, [event("new", 0)])
    producer = Producer({"bootstrap.servers": kafka.address})
    producer.produce(traffic.topic_of("late"), b"?")
    producer.produce(traffic.topic_of("late"), event("x", 0).value, headers={"dedup-source": "other:0:0"})
    producer.produce(traffic.topic_of("unique"), b"?", timestamp=START - HOUR)
    producer.flush(60)
    done = run("recover", *traffic.flags(), *RULES)
    assert (done.status, "can't be read, so its key could come out again" in done.err) == (1, True)
    assert recover(traffic, f"--seen-since={START}").startswith(
        "3 late records: 1 recovered, 0 duplicates, 2 left"
    )


@pytest.mark.parametrize("meanwhile", ["another recover", "was deleted"])
def test_a_run_that_was_overtaken_commits_nothing(start, kafka, traffic, monkeypatch, meanwhile):
    with start() as job:
        job.outputs(filler(HOUR))
        late(job, [event("new", 0)])
    look_up = recovering.Recovery._look_up

    def overtaken(*arguments):
        monkeypatch.undo()
        found = look_up(*arguments)
        if meanwhile == "another recover":
            recover(traffic)
        else:
            kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
            start(rules=[*RULES[:2], "--allowed-lateness=30d"]).outputs([event("last", HOUR)])
        return found

    monkeypatch.setattr(recovering.Recovery, "_look_up", overtaken)
    done = run("recover", *traffic.flags(), *RULES)
    assert (done.status, meanwhile in done.err) == (1, True), done.err
    assert "0 recovered" in recover(traffic)
    assert emitted(traffic, 31)[b"new"] == 1


@pytest.mark.parametrize("kills", [3, pytest.param(60, marks=pytest.mark.long)])
def test_kills_beside_the_job_and_a_second_recover(start, kafka, traffic, kills):
    """Each kill comes soon after the run has written, in its transaction or just after it."""
    rng, job = random.Random(0), start()
    broker, unique = Broker(ClientSettings(kafka.address)), [(traffic.topic_of("unique"), 0)]
    job.outputs(first := events())
    for _ in range(kills):
        old = events(300, age=600)
        traffic.send(events(30))  # not waited for, as a killed transaction may hold the unique topic up
        assert job.outputs([*old, *old[::3]]) == {"late"}
        job.outputs([Message(None, b"?", now_ms())], valid=False)
        end = broker.ends(unique)
        with start(program=PROGRAM) as one, start(program=PROGRAM) as other:
            while broker.ends(unique) == end and None in (one.exit_code, other.exit_code):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
    recover(traffic)
    keys = {sent.message.key for sent in traffic.sent if sent.valid}
    assert emitted(traffic, len(keys)) == Counter(keys)
    report = audit(*traffic.flags(), *RULES)
    assert (report["findings"], report["recovered"]) == ([], len(keys) - len(first) - 30 * kills)
    wait_for(
        "the duplicates", lambda: sum(own.output == "duplicates" for own in traffic.received()) == 100 * kills
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--keep=latest"], "--keep latest"),
        (["--lifetime=1h", "--expiry=sliding"], "--expiry sliding"),
        (["--time="], "needs --time"),
        (["--late-topic=", "--discard=late"], "needs --late-topic"),
        (["--late-topic=bad"], "takes no other output"),
    ],
)
def test_what_it_cant_be_sure_of_is_refused_by_name(flags, cause):
    topics = ["--topic=in", "--output-topic=out", "--late-topic=late", "--invalid-topic=bad"]
    done = run("recover", "--bootstrap-servers=127.0.0.1:1", *topics, *RULES, *flags)
    assert (done.status, cause in done.err) == (2, True), done.err


def test_the_stored_state_of_format_1_opens():
    sample = (Path(__file__).parents[1] / "samples" / "kafka-recovered-v1.msgpack").read_bytes()
    bookmark = recovering.Bookmark(("late", 0), "id", 5, [(9, 1_700_000_000_000_000)])
    assert msgspec.msgpack.decode(sample, type=recovering.State) == recovering.State(1, [bookmark], 2)
