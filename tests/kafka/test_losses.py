"""Ways in which Kafka itself loses or changes records, on a real broker."""

import signal

from cluster.traffic import new_event, now_ms
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from tests.flink.checker import check
from tests.flink.steps import events
from tests.kafka.inline import LATENESS

HOUR = 3_600_000


def end_of(kafka, topic):
    return Broker(ClientSettings(kafka.address)).ends([(topic, 0)])[topic, 0]


def cut_logs(kafka, offsets):
    kafka.kill()
    try:
        for topic, offset in offsets.items():
            kafka.nodes[0].cut_log(topic, 0, offset)
    finally:
        kafka.start()


def test_timestamps_in_seconds_are_invalid(run, traffic):
    job = run(traffic, "--allow-invalid-start", rules=["--key=event_id", "--allowed-lateness=1h"])
    assert job.outputs([new_event()._replace(timestamp=now_ms() // 1000)]) == {"invalid"}
    assert b"is in seconds" in dict(traffic.received()[0].message.headers)["dedup-message"]
    assert job.outputs(events()) == {"unique"}


def test_a_cut_in_the_input_stops_the_job_which_may_go_on_from_there(kafka, run, new_traffic):
    """One job sees the short log. The others, one frozen and one stopped, see it only when it has grown."""
    jobs = watching, frozen, stopped = [run(new_traffic()) for _ in range(3)]
    for job in jobs:
        for _ in range(2):
            job.outputs(events(50))
    frozen.send_signal(signal.SIGSTOP)
    stopped.stop()
    cut_logs(kafka, {job.traffic.topic: 50 for job in jobs})
    cause = "was cut from offset 100 to 50", "partition 0", "--allow-lost-input"
    watching.stops_saying(*cause)
    for job in jobs:
        job.traffic.renew_producer()
        job.traffic.send(events(80))
    frozen.send_signal(signal.SIGCONT)
    frozen.stops_saying(*cause)
    run(stopped.traffic).stops_saying(*cause)

    for job in [run(job.traffic, "--allow-lost-input") for job in jobs]:
        job.wait_for("all came out", job.traffic.has_come_out)
        job.stop()
    assert run(stopped.traffic).outputs(events(10)) == {"unique"}
    for job in jobs:
        check(job.traffic, LATENESS)


def test_a_cut_in_the_unique_topic_stops_the_job(kafka, run, new_traffic):
    """The last topic has grown past its old end when its job looks."""
    jobs, cuts = [run(new_traffic()) for _ in range(3)], {}
    for job in jobs:
        job.outputs(events(50))
        cuts[job.traffic.topic_of("unique")] = end_of(kafka, job.traffic.topic_of("unique"))
        job.outputs(events(50))
        job.outputs([job.traffic.sent[0].message])  # so no transaction is left open in the unique topic
    running, stopped, regrown = jobs
    stopped.stop()
    regrown.stop()
    cut_logs(kafka, cuts)
    running.traffic.send(events(80))
    other = new_traffic()
    other.topic = regrown.traffic.topic_of("unique")
    other.send(events(80))

    for job in (running, run(stopped.traffic), run(regrown.traffic)):
        topic = job.traffic.topic_of("unique")
        job.stops_saying(f"partition 0 of '{topic}' was cut", f"to {cuts[topic]},", "--allow-lost-output")
    with run(stopped.traffic, "--allow-lost-output") as job:
        job.wait_until_started()
        assert "Going on, though the log of partition 0" in job.output()
    job, topic = run(stopped.traffic), stopped.traffic.topic_of("unique")
    stopped.traffic.send(events(10))
    job.wait_for("it wrote", lambda: end_of(kafka, topic) == cuts[topic] + 11)


def test_the_progress_topic_has_no_unclean_elections(kafka, run, traffic):
    run(traffic).wait_until_started()
    progress = f"{traffic.topic_of('unique')}-dedup-progress"
    assert kafka.own_config(progress)["unclean.leader.election.enable"] == "false"


def test_a_timestamp_that_its_topic_would_delete_or_refuse_moves_to_a_header(kafka, run, new_traffic):
    accepting = {"message.timestamp.after.max.ms": str(24 * HOUR)}
    traffic = new_traffic(accepting)
    kafka.configure(traffic.topic_of("unique"), {"retention.ms": str(4 * HOUR)})
    began = now_ms()
    sent = [new_event()._replace(timestamp=began + hours * HOUR) for hours in (-5, -3, 2, -1, 0)]
    rules = ["--key=event_id", "--allowed-lateness=1d", "--max-future=1d"]
    with run(traffic, rules=rules) as job:
        assert job.outputs(sent) == {"unique"}
    received = [record.message for record in traffic.received()]
    assert received[3:] == sent[3:]
    for before, after in zip(sent[:3], received, strict=False):
        assert after.headers == (("dedup-timestamp", b"%d" % before.timestamp),)
        assert began <= after.timestamp <= now_ms()

    # A takeover holds each key at its own time.
    kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
    job = run(traffic, "--start-from=latest", "--lifetime=2h", rules=rules)
    job.wait_until_started()
    assert job.outputs(sent[:1]) == {"duplicates"}
    assert job.outputs([sent[0]._replace(timestamp=now_ms())]) == {"unique"}


def test_a_takeover_is_not_misled_by_an_upstream_jobs_header(kafka, run, new_traffic):
    traffic, rules = new_traffic(), ["--key=event_id", "--allowed-lateness=1h"]
    sent = new_event()._replace(headers=(("dedup-timestamp", b"%d" % (now_ms() - 24 * HOUR)),))
    with run(traffic, rules=rules) as job:
        assert job.outputs([sent]) == {"unique"}
    kafka.delete_topic(f"{traffic.topic_of('unique')}-dedup-progress")
    job = run(traffic, "--start-from=latest", rules=rules)
    job.wait_until_started()
    assert (job.outputs(events()), job.outputs([sent])) == ({"unique"}, {"duplicates"})


def test_a_changed_byte_stops_the_job(kafka, run, new_traffic):
    traffic = new_traffic()
    first = new_event()._replace(key=b"\x8f\x01order-1")
    for message in (first, new_event()._replace(key=b"\x8f\x01order-2")):
        traffic.send([message])
    with kafka.nodes[0].segment(traffic.topic, 0).open("r+b") as segment:
        segment.seek(segment.read().index(b"order-2"))
        segment.write(b"order-1")
    job = run(traffic, rules=["--kafka-key", "--allowed-lateness=1h"])
    job.stops_saying(f"partition 0 of '{traffic.topic}'", "offset 1", "CRC")
    assert "duplicates" not in traffic.outputs_of(range(2))


def test_a_refused_start_leaves_the_healthy_job_alone(kafka, run, traffic):
    healthy = run(traffic)
    healthy.outputs(events())
    kafka.create_topics({f"{traffic.topic}-compacted": 1}, {"cleanup.policy": "compact"})
    refused = {
        "other settings": run(traffic, "--lifetime=1h"),
        "is compacted": run(traffic, f"--late-topic={traffic.topic}-compacted"),
    }
    for cause, job in refused.items():
        job.stops_saying(cause)
    assert healthy.outputs(events()) == {"unique"}
    assert healthy.output().count("Started, with") == 1
