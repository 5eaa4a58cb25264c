"""Stopping a job, changing it, and carrying on."""

import pytest

from cluster.traffic import now_ms
from tests.flink.checker import check
from tests.flink.steps import LATENESS, command, events, outputs, program, wait_until_forgotten

LONG = 600


def test_a_restored_job_remembers(flink, traffic, layout):
    lateness = f"--allowed-lateness={LONG}"
    restores = [
        lambda path: command(flink, traffic, layout, lateness, path),
        lambda path: program(flink, traffic, layout, f"--lateness={LONG}", "--change=step-upstream", path),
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
            wait_until_forgotten(job, new, lateness=-1)  # The saved timers fire.
            assert outputs(job, traffic, events(age=2 * LONG)) == {"late"}
            savepoint = job.savepoint()
            assert job.failures() == []
        known += new
    check(traffic, LONG)


def test_lateness_may_be_lowered_and_raised(flink, traffic, layout):
    old, recent = events(age=60), events()
    with command(flink, traffic, layout, f"--allowed-lateness={LONG}") as job:
        assert outputs(job, traffic, old + recent) == {"unique"}
        savepoint = job.savepoint()
    with command(flink, traffic, layout, "--allowed-lateness=40", f"--savepoint_path={savepoint}") as job:
        job.wait_for("it knew the watermark", job.knows_watermark)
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


@pytest.mark.parametrize("drain", [False, True], ids=["stop", "drain"])
def test_a_final_watermark_is_survived(flink, traffic, layout, drain):
    """A plain stop sends one now and then. A drain always does, and must end."""
    before = events()
    with command(flink, traffic, layout, f"--allowed-lateness={LONG}") as job:
        assert outputs(job, traffic, before) == {"unique"}
        job.wait_for("it knew the watermark", job.knows_watermark)
        savepoint = job.stop(drain)
        assert job.state() == "FINISHED"
        assert job.client.wait_for("the command ended", lambda: job.client.exit_code is not None)
        assert job.client.exit_code == 0

    logged = len(flink.worker_log())
    with command(
        flink, traffic, layout, f"--allowed-lateness={LONG}", f"--savepoint_path={savepoint}"
    ) as job:
        retried = outputs(job, traffic, before)
        assert outputs(job, traffic, events()) == {"unique"}
        behind = outputs(job, traffic, events(age=(now_ms() - before[0].timestamp) / 1000 + 5))
        job.wait_for("it knew the watermark again", job.knows_watermark)
        assert outputs(job, traffic, events(age=2 * LONG)) == {"late"}
        if layout == "sharded":
            assert (retried, behind) == ({"duplicates"}, {"unique"})
        elif drain or "late" in retried:
            assert (retried, behind) == ({"late"}, {"late"})
            job.wait_for("a warning", lambda: "take a savepoint and cancel" in flink.worker_log()[logged:])
    check(traffic, LONG, excused=range(len(traffic.sent)) if layout == "per_key" else ())


def test_settings_that_would_misread_the_state_are_refused(flink, traffic, layout):
    known = events()
    with command(flink, traffic, layout) as job:
        outputs(job, traffic, known)
        restore = f"--savepoint_path={job.savepoint()}"
    traffic.send(known)
    other_layout = "per_key" if layout == "sharded" else "sharded"
    changes = {"layout": lambda: command(flink, traffic, other_layout, restore)}
    if layout == "sharded":  # The layouts share the check.
        changes |= {
            "key was": lambda: command(flink, traffic, layout, restore, key="--key=amount"),
            "key_version": lambda: command(flink, traffic, layout, restore, "--key-version=2"),
            "shards": lambda: command(flink, traffic, layout, restore, "--shards=100"),
            "state format": lambda: program(flink, traffic, layout, restore, "--change=state-format"),
        }
    for setting, start in changes.items():
        with start() as job:
            assert setting in job.first_failure()
    assert len(traffic.received()) == len(known)
    with command(flink, traffic, layout, restore) as job:
        job.wait_for("the retries came out", traffic.has_come_out)
    check(traffic, LATENESS)
