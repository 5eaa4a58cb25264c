"""Many seeded kills of the Kafka job, with re-stamped retries. KILLS_SEED changes the run."""

import os
import random
import time
from collections import Counter

from tests.flink.checker import check
from tests.flink.steps import LATENESS, command, events, outputs, replace_task_manager

SEED = int(os.environ.get("KILLS_SEED", 0))


def test_30_kills_on_flink(flink, traffic):
    rng, kills = random.Random(SEED), Counter()
    with command(flink, traffic, "sharded") as job:
        outputs(job, traffic, events())
        job.may_fail = True
        with traffic.load(per_second=500, reach=1500 * LATENESS, restamp=True):
            for _ in range(30):
                time.sleep(rng.uniform(0, 3))  # Anywhere between two checkpoints.
                kills[victim := rng.choice(["TaskManager", *["Python worker"] * 3])] += 1
                replace_task_manager(flink) if victim == "TaskManager" else flink.kill_python_workers()
                sent = len(traffic.sent) + 100
                job.wait_for("it caught up", lambda sent=sent: traffic.has_come_out(range(sent)))
        job.wait_for("all came out", traffic.has_come_out)
        sizes = [checkpoint["state_size"] for checkpoint in job.checkpoints()]
    received = traffic.received()
    print(
        f"\n{len(traffic.sent)} sent; out: {dict(Counter(r.output for r in received))}; kills: {dict(kills)}"
    )
    print(f"Checkpoint bytes, every tenth: {sizes[::10]}")
    check(traffic, LATENESS)
    emitted = {record.message.key for record in received if record.output == "unique"}
    assert emitted == {sent.message.key for sent in traffic.sent}
