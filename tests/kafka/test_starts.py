"""What a start reads, takes over and refuses, in the simulator."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol import entry
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.plan import Source
from dedup_transforms.kafka.records import parse_json
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.committer import Committer, CommitterState
from tests.kafka.simulator import Stored
from tests.kafka.world import PROGRESS, World

DAY = 86_400


@pytest.mark.parametrize("layout", ["sharded", "per_key"])
def test_a_start_knows_the_times_of_duplicates(layout):
    world = World(lateness=10)
    world.send("k", 100)
    world.send("k", 105)
    world.send_in_order(100, 124)
    world.run()
    world.send("k", 105)
    world.run(world.job(layout))
    assert [world.verdicts()[n] for n in (0, 1, -1)] == ["unique", "duplicates", "duplicates"]


def test_a_job_may_move_to_the_layout_by_time_and_back():
    world = World(lateness=10)
    by_key = world.settings
    for world.settings, time in [(by_key, 100), (by_key.by_time(), 101)] * 2:
        world.send("k", time)
        world.send("k", 100)
        world.run()
    assert world.verdicts() == ["unique", "duplicates", "unique", *["duplicates"] * 5]


def run_live(world, start, end):
    """A second of records in each second."""
    times = iter(range(start, end))

    def send_or_stop():
        world.kafka.now += SECOND
        if (time := next(times, None)) is not None:
            world.send_in_order(time, time + 1)
        return time is None

    world.run_inline(send_or_stop)
    world.run()


def test_a_start_reads_no_more_of_a_longer_history_and_none_of_the_unique_topic():
    costs = []
    for length in (200, 2000):
        world = World()
        run_live(world, 0, length)
        world.kafka.records_read, world.kafka.down = 0, {("unique", 0), ("unique", 1)}
        world.send(f"{length - 1}/0", length - 1)
        world.run()
        costs.append(world.kafka.records_read)
        assert world.verdicts()[-1] == "duplicates"
    assert costs[1] < 1.5 * costs[0]


def test_no_key_is_in_the_progress_topic():
    world = World()
    world.send("a secret", 100)
    world.send("a secret", 101)
    world.run(world.job("per_key"))
    assert world.verdicts() == ["unique", "duplicates"]
    assert not any(b"secret" in stored.value for stored in world.kafka.logs[PROGRESS][0] if stored)


def test_a_takeover_takes_the_keys_of_a_job_that_left_no_positions():
    world = World()
    for key in "abc":
        world.send(key, 100)
    world.kafka.logs["unique"][1] += world.kafka.logs["in"][0][:2] * 2
    world.run(world.job(lanes=2))
    world.send("a", 100)
    world.run()
    assert world.verdicts() == ["duplicates", "duplicates", "unique", "duplicates"]


@pytest.mark.parametrize(
    ("start", "cause"), [(0, "timestamp 1970-01-01T00:00:50Z, can't be read now"), (1, "removed records")]
)
def test_a_takeover_that_lacks_a_key_stops_until_it_is_told_from_when(start, cause):
    world = World()
    world.kafka.logs["unique"][0].append(Stored(None, b"?", 50_000))
    world.kafka.logs["unique"][0].start = start
    with pytest.raises(JobError, match=f"{cause}.*--seen-since"):
        world.run()
    world.send("a", 100)
    world.send("b", 59)
    world.run(world.job(seen_since=60 * SECOND))
    assert world.verdicts() == ["unique", "late"]


def cut(world, topic):
    for log in world.kafka.logs[topic]:
        log.start = len(log)


def cut_progress(world, *job_and_checkpoint):
    """All but the entries that another start has written. Returns its checkpoint."""
    log = world.kafka.logs[PROGRESS][0]
    start, checkpoint = len(log), world.run(*job_and_checkpoint)
    log.start = start
    return checkpoint


def test_a_start_that_lacks_keys_stops_until_it_is_told_from_when():
    world = World(lateness=100)
    for time in (100, 150):
        world.send(f"old {time}", time)
        earlier = world.job(seen_since=101 * SECOND if time > 100 else None)
        world.run(earlier)
        cut_progress(world, earlier)
        with pytest.raises(JobError, match=r"removed entries of.*--seen-since"):
            world.run(world.job(seen_since=(time - 10) * SECOND))
    world.send("old 150", 150)
    world.send("new", 151)
    world.run(world.job(seen_since=151 * SECOND))
    assert world.verdicts() == ["unique", "unique", "late", "unique"]


def test_a_savepoint_excuses_the_entries_whose_keys_it_holds():
    world = World(lateness=100)
    world.send("old", 100)
    savepoint = cut_progress(world, world.job(), world.run())
    for _ in range(2):
        world.send("old", 100)
        savepoint = world.run(world.job(lanes=2), savepoint)
    assert world.verdicts() == ["unique", "duplicates", "duplicates"]
    with pytest.raises(JobError, match="removed entries"):
        world.run()


def test_retention_may_take_the_outputs_and_the_entries_that_are_forgotten():
    world = World()
    run_live(world, 0, 300)
    cut(world, "unique")
    world.kafka.logs[PROGRESS][0].start = len(world.kafka.logs[PROGRESS][0]) // 2
    world.send("299/0", 299)
    world.run()
    assert world.verdicts()[-1] == "duplicates"


def test_keys_outlast_their_entries_retention_while_the_watermark_stands_still():
    world = World(lateness=100)
    world.send("k", 100)
    world.run()
    log, days = world.kafka.logs[PROGRESS][0], []

    def pass_a_day():
        world.kafka.now += DAY * SECOND
        days.append(len(log))
        log.start = days[-8] if len(days) >= 8 else 0
        return len(days) > 30

    world.run_inline(pass_a_day)
    world.send("k", 100)
    world.run()
    assert (log.start > days[10], world.verdicts()) == (True, ["unique", "duplicates"])


def test_the_progress_topic_is_as_durable_as_the_unique_one():
    world = World()
    world.kafka.make_anew("unique", 1, {"min.insync.replicas": "2"}, replicas=3)
    world.run()
    config = world.kafka.configs[PROGRESS]
    assert world.kafka.replicas[PROGRESS] == 3
    assert (config["min.insync.replicas"], config["unclean.leader.election.enable"]) == ("2", "false")


def test_the_progress_topics_retention_is_raised_or_the_job_says_what_to_set():
    def refuse(*_):
        raise JobError("not allowed")

    world = World(lateness=30 * DAY)
    world.kafka.make_anew(PROGRESS, config={"retention.ms": str(7 * DAY * 1000)})
    world.kafka.configure = refuse
    with pytest.raises(JobError, match=r"must keep keys for 30d.*set retention\.ms=\d+ on it"):
        world.run()
    del world.kafka.configure
    world.run()
    assert int(world.kafka.configs[PROGRESS]["retention.ms"]) > 60 * DAY * 1000


def test_an_emptied_progress_topic_is_refused():
    world = World()
    world.run()
    cut(world, PROGRESS)
    with pytest.raises(JobError, match="place in the input is lost"):
        world.run(world.job(seen_since=SECOND))


@pytest.mark.parametrize("topic", ["in", "unique"])
def test_a_topic_id_of_zero_is_unknown_and_any_other_counts(topic):
    world = World()
    for world.kafka.ids[topic] in ("A" * 22, "given on an upgrade"):
        world.send("k", 100)
        world.run()
    assert world.verdicts() == ["unique", "duplicates"]
    world.kafka.ids[topic] = "another"
    with pytest.raises(JobError, match=f"'{topic}' was deleted and made anew"):
        world.run()


def test_a_topic_that_is_left_out_for_one_run_keeps_its_place():
    world = World()
    world.kafka.make_anew("other")
    world.send("a", 100)
    for topic in ("in", "other", "in"):
        world.run(world.job(source=Source((topic,))))
    assert world.verdicts() == ["unique"]


def test_an_entry_in_many_pieces_is_read_whole(monkeypatch):
    monkeypatch.setattr(entry, "_PIECE", 40)
    world = World(lateness=10)
    world.send("k", 100)
    world.send_in_order(100, 104)
    world.run()
    world.send("k", 105)
    world.run()
    assert len(world.kafka.commits[0]) > 10
    assert (len(world.verdicts()), world.verdicts()[-1]) == (len(world.sent), "duplicates")


def test_other_settings_are_refused_by_name_and_fence_nobody():
    world = World()
    world.send("k", 100)
    world.run()
    writers = dict(world.kafka.writers)
    world.settings = Settings.of("n", "t", 5, parse=parse_json)
    with pytest.raises(JobError, match=r"key was \['id'\] and is now \['n'\]"):
        world.run()
    assert world.kafka.writers == writers


def test_a_job_that_was_replaced_may_not_start_again():
    world = World()
    old = world.job()
    checkpoint = world.run(old)
    world.run()
    with pytest.raises(JobError, match="has replaced this one"):
        world.run(old, checkpoint)


@pytest.mark.parametrize("had_writer", [True, False])
def test_a_savepoint_of_other_outputs_is_refused(had_writer):
    world = World()
    world.send("a", 100)
    job = world.job()
    savepoint = world.run(job if had_writer else replace(job, plan=replace(job.plan, target=None)))
    world.kafka.make_anew(PROGRESS)
    with pytest.raises(JobError, match="don't account for"):
        world.run(checkpoint=savepoint)


def test_a_checkpoint_with_records_in_flight_is_refused():
    with pytest.raises(JobError, match="in flight"):
        Committer(None, World().job(), 0, "new", None).check(CommitterState(attempt="old", held=1))


def test_a_unique_topic_that_replaces_the_event_times_is_not_taken_over():
    world = World()
    world.settings = Settings.of("id", allowed_lateness=5, parse=parse_json)
    world.kafka.make_anew("unique", config={"message.timestamp.type": "LogAppendTime"})
    world.kafka.logs["unique"][0].append(Stored(None, b'{"id": 1}', 1))
    with pytest.raises(JobError, match="replaces timestamps"):
        world.run()


def load_sample(world, name):
    """Never regenerate a sample: add one."""
    sample = json.loads((Path(__file__).parents[1] / "samples" / f"{name}.json").read_text())
    for topic, logs in sample.get("logs", sample).items():
        world.kafka.create(topic, len(logs), {}, 1)
        for log, values in zip(world.kafka.logs[topic], logs, strict=True):
            log += [value and Stored(None, bytes.fromhex(value), 1) for value in values]
    return sample


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_whole(version, lanes):
    """It saw "k" at 100 and 105, and a watermark of 113."""
    world = World(lateness=10)
    sample = load_sample(world, f"kafka-progress-v{version}")
    checkpoint = ReaderCheckpoint.decode(bytes.fromhex(sample["place"]))
    committer = msgspec.msgpack.decode(bytes.fromhex(sample["desk"]), type=CommitterState)
    assert (checkpoint.watermark, committer.held) == (113 * SECOND, 0)
    checkpoint.check(world.kafka, world.job().plan.target)
    for key, time in [("k", 105), ("never seen", 102), ("123/1", 123), ("new", 103)]:
        world.send(key, time)
    world.run(world.job(lanes=lanes))
    assert world.verdicts() == ["duplicates", "late", "duplicates", "unique"]


def test_a_restore_that_was_stopped_does_not_count_though_the_replica_is_chosen_again():
    world = World(lateness=1000)
    run_live(world, 100, 110)
    job, last = world.inline_job(), Changelog(world.kafka, (PROGRESS, 0)).last()
    answers = iter([False, True])
    job.restore(last, lambda: next(answers, False))
    assert len(job.ledger) < 20
    job.restore(last, lambda: False)
    assert len(job.ledger) == 20


def test_the_advice_for_a_lost_unique_topic_has_its_records_written_again():
    world = World()
    world.send_in_order(100, 105)
    world.run()
    world.kafka.groups["lag"] = {("in", 0): 5, ("in", 1): 5}
    world.kafka.make_anew("unique", 2)
    with pytest.raises(JobError, match=f"delete the topic '{PROGRESS}', and start once with no --group-id"):
        world.run(world.job(source=Source(("in",), "lag")))
    del world.kafka.logs[PROGRESS]
    world.run()
    assert sum(stored is not None for log in world.kafka.logs["unique"] for stored in log) == 10
