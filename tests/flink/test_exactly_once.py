"""The Kafka job through handovers, a zombie, crashes and odd partitions."""

import contextlib
from collections import Counter

import pytest

from cluster.jobs import KAFKA_COMMAND
from cluster.traffic import Traffic, new_event, now_ms
from tests.flink.checker import check
from tests.flink.panes import Panes
from tests.flink.steps import (
    LATENESS,
    command,
    connector,
    crash,
    events,
    events_at,
    outputs,
    program,
    wait_for_watermark,
)
from tests.kafka.inline import Inline

LONG = "--allowed-lateness=600"
DAY = 86_400


def test_its_topics_carry_a_job_through_any_change(flink, traffic, releases, tmp_path):
    """From release 0.1.0, to other shards and layouts, to one process, and back to an old savepoint."""
    known = events()
    first = {"run": KAFKA_COMMAND, "code": releases["0.1.0"]}
    with connector(flink, traffic, "sharded", LONG, "--group-id=handover", **first) as job:
        assert outputs(job, traffic, known) == {"unique"}
        job.wait_for_checkpoint()
        job.stop()

    def carry_on(outputs_of):
        new = events(50)
        assert (outputs_of(known), outputs_of(new)) == ({"duplicates"}, {"unique"})
        known.extend(new)

    with command(flink, traffic, "sharded", LONG, "--group-id=handover", "--parallelism=1") as job:
        carry_on(lambda messages: outputs(job, traffic, messages))
        savepoint = f"--savepoint_path={job.savepoint()}"
    with command(flink, traffic, "per_key", LONG, "--shards=3", "--lanes=2") as job:
        carry_on(lambda messages: outputs(job, traffic, messages))
    with Inline(tmp_path, traffic, rules=["--key=event_id", "--time=created_at", LONG]) as inline:
        carry_on(inline.outputs)
    with command(flink, traffic, "sharded", LONG, savepoint) as job:
        carry_on(lambda messages: outputs(job, traffic, messages))
    check(traffic, 600)


def test_a_frozen_worker_wakes_after_its_replacement(flink, traffic, tmp_path):
    with command(flink, traffic, "sharded") as job:
        outputs(job, traffic, events())
        job.may_fail = True
        with traffic.load(per_second=500, restamp=True), contextlib.ExitStack() as stack:
            job.wait_for_checkpoint()
            with flink.frozen_python_workers():
                replacement = stack.enter_context(Inline(tmp_path, traffic))
                sent = len(traffic.sent)
                replacement.wait_for("it caught up", lambda: traffic.has_come_out(range(sent)))
            assert "another job may be running" in job.first_failure()
            status, words = replacement.last_words()  # Flink's restart fences it in turn.
            assert (status, "a job on Flink" in words) == (1, True)
        job.wait_for("all came out", traffic.has_come_out)
    check(traffic, LATENESS)


@pytest.mark.long
def test_two_task_managers_and_a_broker_restart(flink, kafka, traffic):
    def restart_broker():
        kafka.kill()
        kafka.start()

    with flink.second_task_manager(), command(flink, traffic, "sharded", LONG, "--parallelism=4") as job:
        outputs(job, traffic, events())
        assert len(flink.python_workers()) >= 2
        job.may_fail = True
        with traffic.load(per_second=500, restamp=True):
            job.wait_for_checkpoint()
            restart_broker()
            sent = len(traffic.sent)
            job.wait_for("it went on", lambda: traffic.has_come_out(range(sent + 500)))
            crash(job, traffic, lambda: flink.kill_task_manager(second=True))
        job.wait_for("all came out", traffic.has_come_out)
    check(traffic, 600)


@pytest.mark.long
def test_further_steps_miss_nothing_that_was_committed_before_a_crash(flink, traffic, tmp_path):
    """The windows close only at the end, so their totals are written once."""
    panes, time = Panes(tmp_path), now_ms() - 300_000
    flags = [panes.flag, "--lanes=2", f"--checkpointing_interval={10**12}"]
    with program(flink, traffic, "sharded", *flags) as job:
        job.may_fail = True
        for has_checkpoint in (False, True):
            assert outputs(job, traffic, events_at(time)) == {"unique"}
            if has_checkpoint:
                job.take_checkpoint()
                assert outputs(job, traffic, events_at(time)) == {"unique"}
            flink.kill_python_workers()
            job.wait_for("it failed", lambda failures=1 + has_checkpoint: len(job.failures()) >= failures)
        panes.wait_and_check(job, traffic)


def test_added_empty_and_idle_partitions_and_a_stray_in_a_backlog(flink, kafka):
    """Partition 0 has a backlog, 1 is never written, and 2 is added. One reader never has any."""
    with contextlib.closing(Traffic(kafka)) as traffic:
        backlog = [new_event(age=DAY - n / 10) for n in range(20_000)]
        backlog[1000] = new_event(age=DAY - 1900)
        traffic.send(backlog, partition=0)
        with command(flink, traffic, "sharded", "--parallelism=4", "--lanes=auto") as job:
            job.wait_for("the backlog came out", traffic.has_come_out)
            job.wait_for("it forgot keys", lambda: sum(job.metrics("keys_forgotten")) > 19_000)
            assert max(job.metrics("watermark_ms")) <= backlog[-1].timestamp
            traffic.grow_to(3)
            traffic.send(events(), partition=2)
            job.wait_for("the new partition was read", traffic.has_come_out, timeout=30)
            wait_for_watermark(job, traffic)
            job.wait_for("all came out", traffic.has_come_out)
        assert Counter(record.output for record in traffic.received()) == {"unique": len(traffic.sent)}
