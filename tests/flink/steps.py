"""What the scenarios have in common."""

import json
import uuid
from collections import Counter
from datetime import datetime
from pathlib import Path

import psycopg

from cluster.flink import ROOT
from cluster.jobs import KAFKA_COMMAND, Job
from cluster.traffic import Message, new_event, restamped

LATENESS = 10
OPTIONS = ("--parallelism=2", "--checkpointing_interval=2000")


def command(flink, traffic, layout, *flags, key="--key=event_id", address=None, run=KAFKA_COMMAND, code=ROOT):
    rules = [key, "--time=created_at", f"--allowed-lateness={LATENESS}", f"--layout={layout}"]
    return Job(flink, [*run, *traffic.flags(address), *rules, *OPTIONS, *flags], code=code)


def connector(flink, traffic, layout, *flags, run=("pipelines/beam_connector.py",), **more):
    """A job with Beam's Kafka connector, whose watermark and restores are Beam's own."""
    service = f"--expansion-service={flink.expansion_service}"
    return command(flink, traffic, layout, service, *flags, run=run, **more)


def connector_program(flink, traffic, layout, *flags):
    return connector(flink, traffic, layout, *flags, run=["-m", "tests.flink.connector_program"])


def program(flink, traffic, layout, *flags, code=ROOT):
    # With -c, the package comes from the working folder, which may be a release's.
    run = ["-c", Path(__file__).with_name("program.py").read_text()]
    rules = [f"--lateness={LATENESS}", f"--layout={layout}"]
    return Job(flink, [*run, *traffic.flags()[:2], *rules, *OPTIONS, *flags], code=code)


def outputs(job, traffic, messages):
    """Sends the messages, and returns the outputs that they left by."""
    serials = traffic.send(messages)
    job.wait_for("the records came out", lambda: traffic.has_come_out(serials))
    return traffic.outputs_of(serials)


def events(count=100, age=0):
    """By default, enough to reach every shard and partition."""
    return [new_event(age) for _ in range(count)]


def events_at(time, count=100):
    """Events of one time, in ms, which therefore close no window of each other's."""
    ids = [str(uuid.uuid4()) for _ in range(count)]
    values = (json.dumps({"event_id": own, "created_at": time, "amount": 1}) for own in ids)
    return [Message(own.encode(), value.encode(), time) for own, value in zip(ids, values, strict=True)]


def as_time_passes(job, traffic, what, condition):
    """With --time, only records move ReadKafka's watermark."""

    def check_or_send():
        if not (result := condition()):
            traffic.send([new_event(amount=0) for _ in range(10)])
        return result

    return job.wait_for(what, check_or_send)


def wait_for_watermark(job, traffic):
    as_time_passes(job, traffic, "it knew the watermark", job.knows_watermark)


def wait_until_forgotten(job, traffic, messages, lateness=LATENESS):
    due = max(message.timestamp for message in messages) + (lateness + 2) * 1000
    as_time_passes(
        job, traffic, "the horizon passed", lambda: min(job.metrics("watermark_ms"), default=0) > due
    )


def table_flags(postgres, traffic):
    return [f"--output-db={postgres.url}", f"--output-table={traffic.topic}"]


def table_rows(postgres, traffic):
    with psycopg.connect(postgres.url) as connection:
        return [
            json.loads(record) for (record,) in connection.execute(f'SELECT record FROM "{traffic.topic}"')
        ]


def table_keys(postgres, traffic):
    """How many rows each key has."""
    return Counter(row["event_id"].encode() for row in table_rows(postgres, traffic))


def crash(job, traffic, kill):
    """Kills something under load, and waits until the job has restored a checkpoint and caught up."""
    restores = job.rest("/checkpoints")["counts"]["restored"]
    job.may_fail = True
    kill()
    job.wait_for("a restore", lambda: job.rest("/checkpoints")["counts"]["restored"] > restores)
    sent = len(traffic.sent)
    job.wait_for("it caught up", lambda: traffic.has_come_out(range(sent)))


def replace_task_manager(flink, second=False):
    flink.kill_task_manager(second)
    flink.start_task_manager(second)


def check_explanation(send, traffic):
    """`send` gives the outputs that some messages left by."""
    first = new_event(age=1)._replace(headers=(("trace", b"1"),))
    assert (send([first]), send([restamped(first)])) == ({"unique"}, {"duplicates"})
    unique, duplicate = (dict(record.message.headers) for record in traffic.received()[-2:])
    held = datetime.fromisoformat(duplicate.pop("dedup-held-time").decode().replace("Z", "+00:00"))
    assert round(held.timestamp() * 1000) == first.timestamp
    assert duplicate.pop("dedup-source").startswith(f"{traffic.topic}:".encode())
    assert (unique, duplicate) == ({"trace": b"1"}, {"trace": b"1", "dedup-key": first.key})
