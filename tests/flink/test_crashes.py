"""kill -9 under load, with a Kafka sink and PostgreSQL."""

import json
from collections import Counter

import pytest

from tests.flink.checker import check
from tests.flink.steps import (
    LATENESS,
    command,
    connector,
    crash,
    replace_task_manager,
    table_flags,
    table_keys,
    table_rows,
)

# A periodic checkpoint could land just before a kill, which would then have nothing to replay.
ONLY_ON_REQUEST = f"--checkpointing_interval={10**12}"


def write_past_a_checkpoint(job, postgres, traffic):
    job.take_checkpoint()
    acknowledged = len(traffic.sent)
    job.wait_for("the batch in flight was sent", lambda: len(traffic.sent) > acknowledged)
    covered = [sent.message.key for sent in traffic.sent]
    job.wait_for("a later record came out", lambda: traffic.has_come_out([len(covered)]))
    job.wait_for("a later row was written", lambda: len(table_rows(postgres, traffic)) > len(set(covered)))


@pytest.mark.parametrize("start", [command, connector])
def test_each_key_is_in_the_table_once(flink, kafka, postgres, traffic, layout, start):
    """Only Beam's connector replays what came out, and has the shards judge it again from a checkpoint."""
    flags = [*table_flags(postgres, traffic), f"--kafka-config={kafka.sasl_config}", ONLY_ON_REQUEST]
    flags += ["--lanes=2"] * (start is command)
    with start(flink, traffic, layout, *flags, address=kafka.sasl_address) as job:
        early = traffic.send_events(100)
        job.wait_for("the first records came out", traffic.has_come_out)
        with traffic.load(per_second=50 if layout == "per_key" else 500):
            for kill in (lambda: replace_task_manager(flink), flink.kill_python_workers):
                write_past_a_checkpoint(job, postgres, traffic)
                crash(job, traffic, kill)
        job.wait_for("all came out", traffic.has_come_out)
        job.take_checkpoint()
        shown = json.dumps([job.rest(), job.rest("/plan"), job.rest("/config"), job.failures()])

    check(traffic, LATENESS, replays=start is connector)
    times_out = Counter(record.serial for record in traffic.received())
    has_replayed = start is command or max(times_out.values()) > 1
    assert has_replayed, "no crash replayed anything, so the table proves nothing"
    assert max(times_out[serial] for serial in early) == 1, "a checkpoint had covered these"
    assert table_keys(postgres, traffic) == Counter({sent.message.key for sent in traffic.sent})
    for text in [shown, *(log.read_text(errors="replace") for log in flink.folder.glob("*.log"))]:
        leaked = kafka.password in text or postgres.password in text
        assert not leaked
