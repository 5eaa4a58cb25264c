"""Parsers that reach Flink's workers."""

import contextlib

import pytest

from cluster.jobs import KAFKA_COMMAND, Job
from cluster.traffic import Message, now_ms
from tests.flink.steps import OPTIONS, outputs
from tests.kafka.test_registry import Producers

FLAGS = ("--key=id", "--key-topic", "--discard=tombstones", "--allowed-lateness=10m", *OPTIONS)


def test_a_function_of_ones_own_is_on_trial_until_any_reader_has_a_valid_record(flink, traffic):
    parse = "--parse=tests.kafka.values:split_fields"
    with Job(flink, [*KAFKA_COMMAND, *traffic.flags(), parse, *FLAGS]) as job:
        (tombstone,) = traffic.send([Message(b"k", None, now_ms())], valid=False)
        logged = len(flink.worker_log())
        traffic.send([Message(b"k", b"?", now_ms())], partition=0, valid=False)
        job.wait_for("it was held", lambda: "No record is valid yet" in flink.worker_log()[logged:])
        job.wait_for_checkpoint()
        assert not traffic.received()
        traffic.send([Message(b"k", b"a|1", now_ms())], partition=1)
        job.wait_for("another reader's record freed it", lambda: traffic.has_come_out([1, 2]))
        assert (traffic.outputs_of([1]), traffic.outputs_of([2])) == ({"invalid"}, {"unique"})
        for value, output in ((b"a|2", "duplicates"), (b"a", "invalid")):
            assert outputs(job, traffic, [Message(b"k", value, now_ms())]) == {output}
    assert not traffic.has_come_out([tombstone])


@pytest.mark.long
def test_a_registry_that_is_down_at_first(flink, traffic):
    with contextlib.closing(Producers()) as registry:
        values = [registry.avro({"id": "a"}, id=kind)[0] for kind in ("string", ["null", "string"])]
        registry.outage, registry.requests = 503, []
        traffic.send([Message(b"k", value, now_ms()) for value in values])
        with Job(flink, [*KAFKA_COMMAND, *traffic.flags(), *registry.flag.split(), *FLAGS]) as job:
            job.wait_for("it asked again", lambda: len(registry.requests) > 2)
            job.wait_for_checkpoint()
            assert not traffic.received()
            registry.outage = None
            job.wait_for("all came out", traffic.has_come_out)
            assert job.failures() == []
    assert sorted(record.output for record in traffic.received()) == ["duplicates", "unique"]
