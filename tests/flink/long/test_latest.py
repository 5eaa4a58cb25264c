"""Keeping the latest version on Flink: the program that mirrors a table, and the command."""

import json
import random
import time

import psycopg

from cluster.jobs import Job
from cluster.traffic import Message, now_ms
from tests.flink.steps import LATENESS, OPTIONS, command, crash, outputs, replace_task_manager


class Shop:
    """A table of orders, and a connector that delays, reorders and repeats its changes."""

    def __init__(self, traffic):
        self.traffic, self.rng = traffic, random.Random(0)
        self.rows, self.log, self.delayed = {}, [], []

    def change(self, key):
        before, rng = self.rows.pop(key, None), self.rng
        if before is None or rng.random() < 0.75:
            self.rows[key] = {"id": key, "status": rng.choice(["new", "paid"]), "cents": rng.randrange(10**6)}
        after, now = self.rows.get(key), now_ms()
        op = "c" if before is None else "u" if after else "d"
        value = {"op": op, "before": before, "after": after, "source": {"lsn": len(self.log), "ts_ms": now}}
        self.log.append(Message(None, json.dumps(value).encode(), now))  # with no key, on any partition
        return [self.log[-1], *[Message(None, None, now)] * (op == "d")]

    def work(self, seconds=0):
        until = time.monotonic() + seconds
        while True:
            self.delayed += [message for _ in range(20) for message in self.change(self.rng.randrange(2000))]
            self.delayed += self.rng.sample(self.log, 3) + self.rng.sample(self.log[-100:], 3)
            self.rng.shuffle(self.delayed)
            for partition in (0, 1):
                self.traffic.send(self.delayed[40 + partition :: 2], partition=partition)
            del self.delayed[40:]
            time.sleep(0.2)
            if time.monotonic() >= until:
                return


def test_the_mirror_ends_equal_to_its_source(flink, kafka, postgres, traffic):
    shop, table = Shop(traffic), traffic.topic.replace("-", "_")

    def read(query):
        try:
            with psycopg.connect(postgres.url) as connection:
                return connection.execute(query).fetchall()
        except psycopg.errors.UndefinedTable:
            return []

    def mirror():
        names = ("id", "status", "cents")
        return {
            row[0]: dict(zip(names, row, strict=True))
            for row in read(f"SELECT id, status, cents FROM {table}")
        }

    def work_until(what, condition):
        job.wait_for(what, lambda: shop.work() or condition(), timeout=180)

    def catch_up():
        shop.traffic.send(shop.change(key := 10_000 + len(shop.log)))
        work_until("it caught up", lambda: key in mirror())

    flags = [f"--database={postgres.url}", f"--table={table}", f"--allowed-lateness={LATENESS}"]
    with Job(flink, ["pipelines/mirror_table.py", *traffic.flags()[:2], *flags, *OPTIONS]) as job:
        catch_up()
        job.wait_for_checkpoint()
        job.may_fail = True
        # One connector is cut off until the end. Nothing else touches its rows.
        cut_off = [message for key in [*range(5000, 5100)] * 3 for message in shop.change(key)]
        traffic.send(cut_off[:100])
        for kill in (flink.kill_python_workers, lambda: replace_task_manager(flink)):
            shop.work(3)
            kill()
            catch_up()
        flink.kill_task_manager()
        shop.work(LATENESS + 5)
        flink.start_task_manager()
        catch_up()
        due = cut_off[-1].timestamp + (LATENESS + 2) * 1000
        work_until("the horizon passed", lambda: min(job.metrics("watermark_ms"), default=0) > due)
        assert {key: row for key, row in mirror().items() if 5000 <= key < 5100} != {
            key: row for key, row in shop.rows.items() if 5000 <= key < 5100
        }
        traffic.send([*cut_off[::-1], *shop.delayed, Message(None, b"{", now_ms())])
        job.wait_for("the table equalled its source", lambda: mirror() == shop.rows)
        job.wait_for("the broken change was kept", lambda: read(f"SELECT 1 FROM {table}_rejected"))
        job.wait_for_checkpoint()
        restores = job.rest("/checkpoints")["counts"]["restored"]
    print(f"\n{len(shop.log)} changes in {len(traffic.sent)} records; {len(shop.rows)} rows")
    assert restores >= 3
    assert mirror() == shop.rows
    [(rejected,)] = read(f"SELECT record FROM {table}_rejected")
    assert json.loads(rejected)["change"] == "{"


def test_the_command_remembers_versions_through_a_crash(flink, traffic):
    start = now_ms()

    def version(number):
        values = ({"event_id": key, "created_at": start, "v": number} for key in range(50))
        return [Message(None, json.dumps(value).encode(), start) for value in values]

    flags = ["--keep=latest", "--order-by=v", f"--superseded-topic={traffic.topic_of('superseded')}"]
    with command(flink, traffic, "sharded", *flags, "--lanes=2", "--allowed-lateness=1h") as job:
        assert outputs(job, traffic, version(9)) == {"unique"}
        assert outputs(job, traffic, version(10)) == {"unique"}
        job.wait_for_checkpoint()
        crash(job, traffic, flink.kill_python_workers)
        assert outputs(job, traffic, version(9)) == {"superseded"}
        assert outputs(job, traffic, version(10)) == {"duplicates"}
        assert outputs(job, traffic, version(11)) == {"unique"}
