"""Carrying a released job's state over to today's code."""

import re
from pathlib import Path

import pytest

from cluster.flink import ROOT
from cluster.jobs import KAFKA_COMMAND
from cluster.traffic import now_ms
from tests.flink.checker import check
from tests.flink.panes import Panes
from tests.flink.steps import (
    command,
    connector,
    events,
    events_at,
    outputs,
    program,
    table_flags,
    table_keys,
    wait_until_forgotten,
)

LATENESS = 3600


class Succession:
    """Jobs that each start from the savepoint of the one before."""

    def __init__(self, flink, traffic, layout, start, *flags):
        self._flink, self._traffic, self._layout, self._start = flink, traffic, layout, start
        self._flags = [f"--allowed-lateness={LATENESS}", *flags]
        self.known, self.restore = [], []

    def start(self, *flags, code=ROOT):
        """A release runs its `kafka` command."""
        run = {} if code == ROOT else {"run": KAFKA_COMMAND, "code": code}
        flags = [*self._flags, *self.restore, *flags]
        return self._start(self._flink, self._traffic, self._layout, *flags, **run)

    def carry_on(self, parallelism, *flags, code=ROOT):
        """Runs the next job, which must know every key so far."""
        flink, traffic = self._flink, self._traffic
        logged = len(flink.worker_log())
        retries, new = traffic.send(self.known), events()
        with self.start(f"--parallelism={parallelism}", *flags, code=code) as job:
            assert outputs(job, traffic, new) == {"unique"}
            job.wait_for("the retries came out", traffic.has_come_out)
            assert traffic.outputs_of(retries) == ({"duplicates"} if retries else set())
            wait_until_forgotten(job, traffic, new, lateness=-1)  # The saved timers fire.
            assert outputs(job, traffic, events(age=2 * LATENESS)) == {"late"}
            job.wait_for("all came out", traffic.has_come_out)
            judges = job.wait_for("a worker warned", lambda: warners_of_late(flink.worker_log()[logged:]))
            assert judges == {code}
            assert max(vertex["parallelism"] for vertex in job.rest()["vertices"]) == parallelism
            self.restore = [f"--savepoint_path={job.savepoint()}"]
            assert job.failures() == []
        self.known += new
        check(traffic, LATENESS)


def warners_of_late(log):
    """The checkouts whose code judged late records: a worker's warning comes with its source file's path."""
    return set(map(Path, re.findall(r"(\S+)/dedup_transforms/\S+ - Records are arriving late", log)))


@pytest.mark.parametrize(
    ("release", "layout", "parallelism"),
    [
        ("0.1.0", "per_key", 1),
        ("0.2.0", "sharded", 2),
        pytest.param("0.1.0", "sharded", 2, marks=pytest.mark.long),
        pytest.param("0.2.0", "per_key", 2, marks=pytest.mark.long),
        pytest.param("0.2.0", "by_time", 1, marks=pytest.mark.long),
    ],
)
def test_a_connector_jobs_savepoint_is_restored_by_the_program(
    flink, postgres, traffic, releases, release, layout, parallelism
):
    table = table_flags(postgres, traffic)
    jobs = Succession(flink, traffic, layout, connector, *table)
    jobs.carry_on(parallelism, code=releases[release])
    jobs.carry_on(parallelism)
    rows = table_keys(postgres, traffic)
    assert set(rows.values()) == {1}
    assert rows.keys() >= {event.key for event in jobs.known}


@pytest.mark.parametrize("release", ["0.2.0", pytest.param("0.1.0", marks=pytest.mark.long)])
def test_a_connector_jobs_savepoint_is_refused_by_the_command(flink, traffic, releases, release):
    with connector(flink, traffic, "sharded", run=KAFKA_COMMAND, code=releases[release]) as job:
        outputs(job, traffic, events())
        restore = f"--savepoint_path={job.savepoint()}"
    unread = traffic.send(events())
    with command(flink, traffic, "sharded", restore, run=KAFKA_COMMAND) as job:
        assert job.wait_for_exit() != 0
        advice = job.client.output()
    assert "pipelines/beam_connector.py" in advice
    assert "take" in advice
    assert traffic.outputs_of(unread) == set()


@pytest.mark.long
def test_a_connector_job_scales_from_parallelism_one(flink, traffic, releases):
    jobs = Succession(flink, traffic, "sharded", connector)
    jobs.carry_on(1, code=releases["0.1.0"])
    with jobs.start("--parallelism=2") as job:
        assert job.wait_for_exit() == 1
        assert "Cannot map checkpoint/savepoint state" in job.client.output()
    jobs.carry_on(2, "--allow_non_restored_state")  # The manual's way out.
    jobs.carry_on(1, "--scalable")
    jobs.carry_on(2, "--scalable")


def test_an_exactly_once_job_goes_on_with_the_same_flags_and_can_then_grow(flink, traffic, releases, layout):
    jobs = Succession(flink, traffic, layout, command, "--exactly-once")
    jobs.carry_on(2, code=releases["0.2.0"])
    jobs.carry_on(2)
    jobs.carry_on(3, "--lanes=auto")


def test_an_exactly_once_jobs_further_steps_keep_their_state(flink, traffic, releases, tmp_path):
    """A third of each sum is in the savepoint, a third was committed after it, and a third is new."""
    panes, time = Panes(tmp_path), now_ms() - 300_000
    saved, committed = events_at(time), events_at(time)
    with program(flink, traffic, "sharded", panes.flag, code=releases["0.2.0"]) as job:
        assert outputs(job, traffic, saved) == {"unique"}
        restore = f"--savepoint_path={job.savepoint()}"
        assert outputs(job, traffic, committed) == {"unique"}
    with program(flink, traffic, "sharded", panes.flag, restore) as job:
        assert outputs(job, traffic, saved + committed) == {"duplicates"}
        assert outputs(job, traffic, events_at(time)) == {"unique"}
        panes.wait_and_check(job, traffic)
        job.wait_for("all came out", traffic.has_come_out)
        assert job.failures() == []
    assert {total for *_, total in panes.fired()} == {300}
    check(traffic, 10)
