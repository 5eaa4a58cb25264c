"""A shard of five million keys, which the first release kept in one bag of 120 MB."""

import contextlib
from pathlib import Path

from cluster.flink import ROOT
from cluster.traffic import Message, now_ms
from tests.flink.steps import connector

PROGRAM = Path(__file__).with_name("large_shard.py").read_text()
KEYS = 5_000_000
FOR_ONE_LAST_READ = 256 + 3 * 120


@contextlib.contextmanager
def more_direct_memory(flink, megabytes):
    flink.kill_task_manager()
    flink.start_task_manager(direct_megabytes=megabytes)
    try:
        yield
    finally:
        flink.kill_task_manager()
        flink.start_task_manager()


def test_it_needs_more_direct_memory_once_and_never_again(flink, traffic, releases):
    def start(*flags, code=ROOT):
        # With -c, the package comes from the working folder.
        return connector(flink, traffic, "sharded", *flags, run=["-c", PROGRAM, str(ROOT)], code=code)

    def send_all():
        traffic.send([Message(b"%d" % n, b"%d" % n, now_ms()) for n in range(KEYS // 100_000)])

    def wait_for_all(job, output):
        job.wait_for(f"all were {output}", lambda: sum(job.metrics(f"dedup_transforms_{output}")) == KEYS)

    send_all()
    with start(code=releases["0.1.0"]) as job:
        wait_for_all(job, "unique")
        restore = f"--savepoint_path={job.savepoint()}"
    send_all()
    logged = len(flink.worker_log())
    with start(restore) as job:
        job.first_failure()
        assert "Server sendMessage() failed with Error" in flink.worker_log()[logged:]
    with more_direct_memory(flink, FOR_ONE_LAST_READ), start(restore) as job:
        wait_for_all(job, "duplicates")
        restore = f"--savepoint_path={job.savepoint()}"
    send_all()
    with start(restore) as job:
        wait_for_all(job, "duplicates")
