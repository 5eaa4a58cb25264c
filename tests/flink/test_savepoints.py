"""Stopping a job, changing it, and carrying on."""

import pytest

from cluster.processes import ClusterError
from tests.flink.checker import check
from tests.flink.steps import (
    LATENESS,
    command,
    events,
    outputs,
    program,
    wait_for_watermark,
    wait_until_forgotten,
)

LONG = 600


def test_a_restored_job_remembers(flink, traffic, layout):
    lateness = f"--allowed-lateness={LONG}"
    restores = [
        lambda path: command(flink, traffic, layout, lateness, path),
        lambda path: program(flink, traffic, layout, f"--lateness={LONG}", "--change=added-step", path),
        lambda path: command(flink, traffic, layout, lateness, "--parallelism=3", path),
    ]
    known = events()
    with command(flink, traffic, layout, lateness) as job:
        assert outputs(job, traffic, known) == {"unique"}
        savepoint = job.savepoint()
    for restore in restores:
        retries, new = traffic.send(known), events()  # The retries come while no job runs.
        with restore(f"--savepoint_path={savepoint}") as job:
            assert outputs(job, traffic, new) == {"unique"}
            job.wait_for("the retries came out", traffic.has_come_out)
            assert traffic.outputs_of(retries) == {"duplicates"}
            wait_until_forgotten(job, traffic, new, lateness=-1)  # The saved timers fire.
            assert outputs(job, traffic, events(age=2 * LONG)) == {"late"}
            savepoint = job.savepoint()
            assert job.failures() == []
        known += new
    check(traffic, LONG)


@pytest.mark.long
def test_lateness_may_be_lowered_and_raised(flink, traffic, layout):
    old, recent = events(age=60), events()
    with command(flink, traffic, layout, f"--allowed-lateness={LONG}") as job:
        assert outputs(job, traffic, old + recent) == {"unique"}
        savepoint = job.savepoint()
    with command(flink, traffic, layout, "--allowed-lateness=40", f"--savepoint_path={savepoint}") as job:
        wait_for_watermark(job, traffic)
        assert outputs(job, traffic, old) == {"late"}
        newer = events()
        assert outputs(job, traffic, newer) == {"unique"}
        savepoint = job.savepoint()
    with command(
        flink, traffic, layout, f"--allowed-lateness={LONG}", f"--savepoint_path={savepoint}"
    ) as job:
        assert outputs(job, traffic, old + recent) <= {"late", "duplicates"}
        assert outputs(job, traffic, newer) == {"duplicates"}
    check(traffic, 40)


def test_the_job_survives_a_stop_and_refuses_a_drain(flink, traffic):
    """Its reader holds the watermark, so a stop sends no final one."""
    known, lateness = events(), f"--allowed-lateness={LONG}"
    with command(flink, traffic, "sharded", lateness) as job:
        assert outputs(job, traffic, known) == {"unique"}
        wait_for_watermark(job, traffic)
        restore = f"--savepoint_path={job.stop()}"
        assert job.wait_for_exit() == 0
    with command(flink, traffic, "sharded", lateness, restore) as job:
        assert outputs(job, traffic, known) == {"duplicates"}
        job.may_fail = True
        with pytest.raises(ClusterError, match="the savepoint failed"):
            job.stop(drain=True)
        assert "can't be drained" in job.first_failure()
        assert outputs(job, traffic, known) == {"duplicates"}
        assert outputs(job, traffic, events(age=LONG / 2)) == {"unique"}
    check(traffic, LONG)


def test_settings_that_would_misread_the_state_are_refused(flink, traffic):
    known = events()
    with command(flink, traffic, "sharded") as job:
        outputs(job, traffic, known)
        restore = f"--savepoint_path={job.savepoint()}"
    traffic.send(known)
    for cause, start in {
        "layout was sharded": lambda: command(flink, traffic, "per_key", restore),
        "key was ['event_id']": lambda: command(flink, traffic, "sharded", restore, key="--key=amount"),
        "key_version was None": lambda: command(flink, traffic, "sharded", restore, "--key-version=2"),
        "shards was": lambda: command(flink, traffic, "sharded", restore, "--shards=100"),
        "state format was": lambda: program(flink, traffic, "sharded", restore, "--change=state-format"),
    }.items():
        with start() as job:
            assert cause in job.why_refused()
    assert len(traffic.received()) == len(known)
    with command(flink, traffic, "sharded", restore) as job:
        job.wait_for("the retries came out", traffic.has_come_out)
    check(traffic, LATENESS)


def test_a_savepoint_of_the_per_key_layout_is_refused_under_another(flink, traffic):
    with command(flink, traffic, "per_key") as job:
        outputs(job, traffic, events())
        restore = f"--savepoint_path={job.savepoint()}"
    with command(flink, traffic, "sharded", restore) as job:
        assert job.wait_for_exit() == 1
        assert "--layout per_key" in job.client.output()
