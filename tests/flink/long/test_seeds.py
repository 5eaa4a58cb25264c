"""`seen=` on a stream, from a real bounded source."""

from cluster.traffic import now_ms
from tests.flink.steps import connector_program, crash, events, outputs, wait_for_watermark


def test_seeds_are_in_before_any_record_and_outlast_restores(flink, traffic, layout, tmp_path):
    earlier, new, lateness = events(age=60), events(), "--allowed-lateness=3600"
    (tmp_path / "seen.jsonl").write_bytes(b"\n".join(each.value for each in [*events(20_000, 60), *earlier]))
    seeds = [f"--seen={tmp_path / 'seen.jsonl'}", f"--seen-since={now_ms() // 1000 - 600}"]
    waiting = traffic.send(earlier)
    with connector_program(flink, traffic, layout, lateness, *seeds) as job:
        assert outputs(job, traffic, new) == {"unique"}
        job.wait_for("the first came out", lambda: traffic.has_come_out(waiting))
        assert traffic.outputs_of(waiting) == {"duplicates"}
        assert outputs(job, traffic, events(age=900)) == {"late"}
        wait_for_watermark(job, traffic)
        job.wait_for_checkpoint()
        crash(job, traffic, flink.kill_python_workers)
        assert outputs(job, traffic, earlier + new) == {"duplicates"}
        restore = f"--savepoint_path={job.savepoint()}"
    with connector_program(flink, traffic, layout, lateness, restore) as job:
        assert "not available in the new program" in job.first_failure()
    for flags in (seeds, ["--allow_non_restored_state"]):
        with connector_program(flink, traffic, layout, lateness, restore, *flags) as job:
            assert outputs(job, traffic, earlier + new) == {"duplicates"}
            assert outputs(job, traffic, events(age=900)) == {"late"}
            assert outputs(job, traffic, events()) == {"unique"}
            wait_for_watermark(job, traffic)
