"""A month of keys in RocksDB. The other scenarios run on this layout in `make test-flink-long`."""

from cluster.traffic import new_event
from tests.flink.checker import check
from tests.flink.steps import as_time_passes, command, crash, outputs, wait_for_watermark

DAY = 86_400


def test_a_month_of_keys_survives_a_crash_and_a_stop_and_goes_by_buckets(flink, traffic):
    def start(days, *flags):
        own = ["--lanes=2", f"--allowed-lateness={days}d", *flags]
        return command(flink, traffic, "by_time", *flink.rocksdb_args, *own)

    month = [new_event(age=(days + 0.5) * DAY) for days in reversed(range(29)) for _ in range(3)]
    with start(30) as job:
        assert outputs(job, traffic, month) == {"unique"}
        wait_for_watermark(job, traffic)
        job.wait_for_checkpoint()
        crash(job, traffic, flink.kill_python_workers)
        assert outputs(job, traffic, month) == {"duplicates"}
        restore = f"--savepoint_path={job.stop()}"
    with start(20, restore) as job:
        as_time_passes(job, traffic, "nine days went", lambda: sum(job.metrics("keys_forgotten")) == 27)
        assert outputs(job, traffic, month[:27]) == {"late"}
        assert outputs(job, traffic, month[27:]) == {"duplicates"}
    check(traffic, 20 * DAY)
