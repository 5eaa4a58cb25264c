"""The transform on a source that isn't ours: pipelines/beam_connector.py, with Beam's own watermark."""

import pytest

from cluster.traffic import Message, now_ms
from pipelines import beam_connector
from tests.flink.checker import check
from tests.flink.panes import Panes, panes_of
from tests.flink.steps import LATENESS, connector, connector_program, events, outputs

LONG = 600
MOST_STOPS = 12


def test_it_follows_the_sources_watermark_once_each_partition_has_had_a_record(flink, traffic, layout):
    logged = len(flink.worker_log())
    with connector(flink, traffic, layout) as job:

        def passes_records_on_and_has_stalled():
            serials = traffic.send(events(20), partition=0)
            job.wait_for("they came out", traffic.has_come_out)
            assert traffic.outputs_of(serials) == {"unique"}
            return max(job.metrics("watermark_stalled_seconds"), default=0) >= 30

        job.wait_for("the stall showed", passes_records_on_and_has_stalled)
        warning = "Kafka partition, or another input, that is idle or has never had a record"
        job.wait_for("it warned", lambda: warning in flink.worker_log()[logged:])

        traffic.send(events(1), partition=1)
        job.wait_for("it knew the watermark", job.knows_watermark)
        job.wait_for("the stall ended", lambda: max(job.metrics("watermark_stalled_seconds")) == 0)
        assert outputs(job, traffic, [traffic.sent[0].message, *events(age=LATENESS + 10)]) == {"late"}
        traffic.send([Message(b"gone", None, now_ms(), (("trace", b"\xff\0"),))], valid=False)
        job.wait_for("all came out", traffic.has_come_out)
        if layout != "by_time":  # Its keys go half an hour at a time.
            job.wait_for("no key was held", lambda: set(job.metrics("keys_held")) == {0})
    check(traffic, LATENESS)
    assert dict(traffic.received()[-1].message.headers)["dedup-reason"] == b"tombstone"


def test_a_stop_fires_no_window_and_a_drain_fires_all(flink, traffic, layout, tmp_path):
    """Whether a stop sends a final watermark is a race inside Flink, so it is stopped until one has."""
    panes = Panes(tmp_path)
    flags, known = [f"--allowed-lateness={LONG}", panes.flag], []
    for _ in range(MOST_STOPS):
        logged = len(flink.worker_log())
        with connector_program(flink, traffic, layout, *flags) as job:
            known += events(age=1)
            assert outputs(job, traffic, known[-100:]) == {"unique"}
            job.wait_for("it knew the watermark", job.knows_watermark)
            flags.append(f"--savepoint_path={job.stop()}")
        if "reached the end of time" in flink.worker_log()[logged:]:
            break
    else:
        pytest.fail(f"none of {MOST_STOPS} stops sent a final watermark")
    assert panes.fired() == []

    # These are the first that it reads, before it has a new watermark. Their windows closed before the stop.
    too_old = traffic.send(events(age=2 * LONG))
    with connector_program(flink, traffic, layout, *flags) as job:
        job.wait_for("they came out", traffic.has_come_out)
        assert traffic.outputs_of(too_old) == {"late"}
        assert outputs(job, traffic, known) == {"late" if layout == "per_key" else "duplicates"}
        if layout != "per_key":
            assert outputs(job, traffic, events(age=(now_ms() - known[0].timestamp) / 1000)) == {"unique"}
        assert outputs(job, traffic, events()) == {"unique"}
        assert panes.fired() == []
        drained = f"--savepoint_path={job.stop(drain=True)}"
        assert (job.state(), job.wait_for_exit()) == ("FINISHED", 0)
    assert panes.fired() == panes_of(traffic) != []
    check(traffic, LONG, excused=range(len(traffic.sent) * (layout == "per_key")))

    traffic.send(known)
    with connector_program(flink, traffic, layout, *flags, drained) as job:
        assert "the job was drained" in job.first_failure()
    assert len(traffic.received()) == len(traffic.sent) - len(known)


def test_no_password_is_in_the_display_data(flink, kafka, traffic):
    flags = [f"--kafka-config={kafka.sasl_config}", f"--expansion-service={flink.expansion_service}"]
    rules = ["--key=event_id", "--allowed-lateness=1m"]
    pipeline, args = beam_connector.start([*traffic.flags(kafka.sasl_address), *flags, *rules])
    beam_connector.build(pipeline, args)
    graph = pipeline.to_runner_api()
    assert any("KafkaIO" in step.unique_name for step in graph.components.transforms.values())
    # Java serialises the connector, with its settings, into its steps and into its records' coder.
    for part in [*graph.components.transforms.values(), *graph.components.coders.values()]:
        part.spec.ClearField("payload")
    leaked = kafka.password in graph.SerializeToString().decode("latin-1") + str(
        pipeline.options.get_all_options()
    )
    assert not leaked
