"""`windowed`, while a job works through a backlog and its watermark races ahead of what the shards know."""

import random

import pytest

from cluster.traffic import new_event, now_ms
from tests.flink.panes import Panes
from tests.flink.steps import LATENESS, connector_program, events_at, outputs, program


def backlog():
    """Half an hour of bursts. Some records are sent twice, and some delayed to either side of the horizon."""
    chance, events = random.Random(0), []
    for age in range(2100, 300, -1):
        for _ in range(60 * (age % 90 < 40)):
            bursts_back = chance.randrange(12) * (chance.random() < 0.05)
            delay = 90 * bursts_back + chance.choice([0, 0, 0, 5, LATENESS, 25])
            events.append(new_event(age + delay, chance.randrange(1, 100)))
            events += chance.choices(events[-20:], k=chance.random() < 0.2)
    return events


def three_lanes(*arguments):
    return program(*arguments, "--parallelism=3", "--lanes=3")


@pytest.mark.parametrize(
    "start",
    [
        three_lanes,
        pytest.param(program, marks=pytest.mark.long),
        pytest.param(connector_program, marks=pytest.mark.long),
    ],
)
def test_each_window_fires_once_with_all_its_records(flink, traffic, layout, start, tmp_path):
    events, panes = backlog(), Panes(tmp_path)
    # ReadKafka could take it all before its watermark moves. Beam's connector would follow the clock in a
    # pause.
    at_once = len(events) if start is connector_program else 5000
    traffic.send(events[:at_once])
    with start(flink, traffic, layout, panes.flag) as job:
        for at in range(at_once, len(events), at_once):
            job.wait_for("a part of the backlog came out", traffic.has_come_out)
            traffic.send(events[at : at + at_once])
        job.wait_for("the backlog came out", traffic.has_come_out)
        panes.wait_and_check(job, traffic)
        assert job.failures() == []
    left_by = [record.output for record in traffic.received() if record.serial < len(events)]
    assert left_by.count("unique") > 20_000
    assert "late" in left_by, "the watermark stood still during the backlog"


@pytest.mark.long
def test_a_stop_fires_no_window_and_other_lanes_go_on_with_them(flink, traffic, tmp_path):
    panes, time = Panes(tmp_path), now_ms() - 300_000
    with program(flink, traffic, "sharded", panes.flag, "--lanes=2") as job:
        assert outputs(job, traffic, events_at(time)) == {"unique"}
        restore = f"--savepoint_path={job.stop()}"
    assert panes.fired() == []
    traffic.send(events_at(time))
    with three_lanes(flink, traffic, "sharded", panes.flag, restore) as job:
        job.wait_for("all came out", traffic.has_come_out)
        panes.wait_and_check(job, traffic)
    assert {total for *_, total in panes.fired()} == {200}
