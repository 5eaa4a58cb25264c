"""Random kills for a long time. SOAK_MINUTES and SOAK_SEED change the run."""

import os
import random
import statistics
import time
from collections import Counter

from tests.flink.checker import check
from tests.flink.steps import LATENESS, command, crash, replace_task_manager, table_flags, table_keys

MINUTES = float(os.environ.get("SOAK_MINUTES", 20))
PER_SECOND = 200


def test_nothing_is_lost_or_doubled_and_state_stays_flat(flink, postgres, traffic):
    rng = random.Random(int(os.environ.get("SOAK_SEED", 0)))

    def restart_database():
        postgres.stop()
        postgres.start()

    kills = Counter()
    sizes = []
    with command(flink, traffic, "sharded", *table_flags(postgres, traffic)) as job:
        traffic.send_events(100)
        job.wait_for("the first records came out", traffic.has_come_out)
        ending = time.monotonic() + 60 * MINUTES
        # Retries reach twice as far back as the lateness, so many come after their key is forgotten.
        with traffic.load(PER_SECOND, reach=2 * LATENESS * PER_SECOND):
            while time.monotonic() < ending:
                for _ in range(rng.randrange(5, 12)):
                    job.wait_for_checkpoint()
                    sizes.append(job.checkpoints()[-1]["state_size"])
                time.sleep(rng.uniform(0, 2))  # Anywhere between two checkpoints.
                victim = rng.choice(["TaskManager", "Python worker", "PostgreSQL"])
                kills[victim] += 1
                if victim == "TaskManager":
                    crash(job, traffic, lambda: replace_task_manager(flink))
                elif victim == "Python worker":
                    crash(job, traffic, flink.kill_python_workers)
                else:
                    restart_database()
        job.wait_for("all came out", traffic.has_come_out)
        job.wait_for_checkpoint()

    quarter = len(sizes) // 4
    medians = [statistics.median(sizes[start : start + quarter]) for start in range(0, 4 * quarter, quarter)]
    outputs = Counter(record.output for record in traffic.received())
    print(f"\n{len(traffic.sent)} records sent; out: {dict(outputs)}; kills: {dict(kills)}")
    print(f"Checkpoint bytes: medians by quarter {medians}, largest {max(sizes)}")

    check(traffic, LATENESS)
    emitted = {record.message.key for record in traffic.received() if record.output == "unique"}
    assert table_keys(postgres, traffic) == Counter(emitted)
    assert emitted == {sent.message.key for sent in traffic.sent}
    assert outputs["late"] > 0
    assert medians[-1] < 1.25 * medians[0]
