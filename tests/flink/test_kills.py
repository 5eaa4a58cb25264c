"""Kills and freezes on two TaskManagers, with copies in different partitions. KILLS_SEED changes them."""

import contextlib
import os
import random
import time
from collections import Counter

import pytest

from cluster.processes import wait_for
from cluster.traffic import Traffic
from tests.flink.checker import check
from tests.flink.steps import LATENESS, command, events, outputs, replace_task_manager
from tests.kafka.proving import audit_faults

SEED = int(os.environ.get("KILLS_SEED", 0))
PER_SECOND = 500


class Faults:
    def __init__(self, flink, traffic, rng):
        self._flink, self._traffic, self._rng = flink, traffic, rng

    def kill_a_worker(self, job):
        self._flink.kill_python_workers(self._some_worker())

    def kill_a_task_manager(self, job):
        replace_task_manager(self._flink, second=self._rng.random() < 0.5)

    def freeze_a_worker(self, job):
        with self._flink.frozen_python_workers(self._some_worker()):
            time.sleep(self._rng.uniform(1, 4))

    def wake_zombies(self, job):
        with self._flink.zombie_workers(second=self._rng.random() < 0.5):
            self.wait_until_caught_up(job)

    def wait_until_caught_up(self, job):
        sent = len(self._traffic.sent) + 100
        job.wait_for("it caught up", lambda: self._traffic.has_come_out(range(sent)))

    def _some_worker(self):
        workers = wait_for("a Python worker", self._flink.python_workers)
        return [workers[int(self._rng.random() * len(workers))]]


def wait_until_every_subtask_reads_and_writes(job, parallelism):
    for metric in ("kafka_lag", "kafka_commits"):
        job.wait_for(f"all had {metric}", lambda name=metric: len(job.metrics(name)) == parallelism)


KINDS = [Faults.kill_a_worker, Faults.kill_a_task_manager, Faults.freeze_a_worker, Faults.wake_zombies]


@pytest.mark.parametrize(
    ("parallelisms", "faults_at_each"),
    [
        pytest.param([4, 3], 2, id="4 faults"),
        pytest.param([4, 3, 4, 6, 4, 2], 5, id="30 faults", marks=pytest.mark.long),
    ],
)
def test_nothing_is_lost_or_doubled(flink, kafka, parallelisms, faults_at_each):
    """By turns, a job ends straight after a crash, or a while after the savepoint that the next restores."""
    rng, deck, restore, made = random.Random(SEED), [], [], Counter()
    with contextlib.closing(Traffic(kafka, 8, scatter=True)) as traffic, flink.second_task_manager():
        faults = Faults(flink, traffic, rng)

        def start(parallelism):
            return command(
                flink, traffic, "sharded", f"--parallelism={parallelism}", "--lanes=auto", *restore
            )

        with traffic.load(PER_SECOND, reach=3 * LATENESS * PER_SECOND, restamp=True):
            for turn, parallelism in enumerate(parallelisms):
                with start(parallelism) as job:
                    faults.wait_until_caught_up(job)
                    wait_until_every_subtask_reads_and_writes(job, parallelism)
                    job.may_fail = True
                    for _ in range(faults_at_each):
                        deck = deck or rng.sample(KINDS, len(KINDS))
                        time.sleep(rng.uniform(0, 3))  # Anywhere between two checkpoints.
                        made[deck[-1].__name__] += 1
                        deck.pop()(faults, job)
                        faults.wait_until_caught_up(job)
                    if turn % 2:
                        job.wait_for_checkpoint()
                        restore = [f"--savepoint_path={job.savepoint()}"]
                        faults.wait_until_caught_up(job)
                    else:
                        restore = []
                        flink.kill_python_workers()
        with start(4) as job:
            assert outputs(job, traffic, events()) == {"unique"}
            job.wait_for("all came out", traffic.has_come_out)
        received = traffic.received()
        print(f"\n{len(traffic.sent)} sent; out: {Counter(r.output for r in received)}; faults: {made}")
        check(traffic, LATENESS)
        assert audit_faults(traffic, LATENESS) == {}
    emitted = {record.message.key for record in received if record.output == "unique"}
    assert emitted == {sent.message.key for sent in traffic.sent}
