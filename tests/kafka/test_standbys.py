"""Several replicas of the inline command, on a real broker."""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from dataclasses import replace

import pytest

from cluster.processes import wait_for
from cluster.traffic import Message, now_ms
from dedup_transforms.cli import kafka as command
from dedup_transforms.cli.main import main
from dedup_transforms.clock import wall_clock
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Fenced, Interrupted
from dedup_transforms.kafka.inline import InlineJob
from tests.flink.steps import events
from tests.kafka.inline import LATENESS, RULES, history_faults, pair

BLIND_STANDBY = (
    "-c",
    "import sys; from dedup_transforms.cli.main import main"
    "\nfrom dedup_transforms.kafka.inline import InlineJob"
    "\nfollow = InlineJob.follow"
    "\nInlineJob.follow = lambda job, found: follow(job, [own.next(number=own.number) for own in found])"
    "\nsys.exit(main())",
    "kafka",
)


def active_one(replicas):
    def found():
        assert [own.output() for own in replicas if own.exit_code is not None] == []
        return next((own for own in replicas if own.metrics().get("active")), None)

    return wait_for("one to be active", found)


@pytest.mark.parametrize("turns", [8, pytest.param(200, marks=pytest.mark.long)])
def test_kills_freezes_and_rolling_restarts_lose_and_double_nothing(start, traffic, turns):
    rng = random.Random(int(os.environ.get("KILLS_SEED", 0)))
    turns = int(os.environ.get("KILLS", turns))
    deeds = rng.sample(["kill", "kill any", "freeze", "roll"] * turns, 4 * turns)[: turns - 4]
    deeds = rng.sample([*deeds, "kill", "kill any", "freeze", "roll"], turns)
    replicas = [start() for _ in range(3)]

    def renew(old, how):
        old.stop(how)
        assert old.exit_code == (0 if how == signal.SIGTERM else -how), old.output()
        assert "Traceback" not in old.output()
        replicas[replicas.index(old)] = new = start()
        return new

    with traffic.load(per_second=500, reach=1500 * LATENESS, restamp=True):
        for deed in deeds:
            # One that is killed at random may be restoring, or in the middle of taking over.
            victim = rng.choice(replicas) if deed == "kill any" else active_one(replicas)
            time.sleep(rng.uniform(0, 2 if deed == "kill any" else 0.8))
            if deed == "freeze":
                victim.send_signal(signal.SIGSTOP)
                if rng.random() < 0.5:
                    active_one([own for own in replicas if own is not victim])
                time.sleep(rng.uniform(0, 2.5))
                victim.send_signal(signal.SIGCONT)
            elif deed == "roll":
                for old in rng.sample(replicas, 3):
                    old.wait_for("it was ready", lambda old=old: old.status("/readyz") == 200)
                    renew(old, signal.SIGTERM)
            else:
                renew(victim, signal.SIGKILL)
    active_one(replicas)
    wait_for("all to come out", traffic.has_come_out)
    print(f"\n{dict(Counter(deeds))}")
    assert history_faults(traffic) == {}


@pytest.mark.parametrize(("more", "output"), [({}, "duplicates"), ({"program": BLIND_STANDBY}, "unique")])
def test_a_standby_takes_over_with_the_keys_that_it_has_followed(start, more, output):
    """One that follows no changes emits them again, so they are not read anew at the takeover."""
    first, second = pair(start, "--allowed-lateness=1h", rules=RULES[:2], **more)
    sent = events()
    assert first.outputs(sent, partition=0) == first.outputs(events(), partition=1) == {"unique"}
    second.wait_until("watermark_ms", bool)
    first.send_signal(signal.SIGTERM)
    assert first.last_words() == (0, "The job has ended.")
    assert second.outputs(sent) == {output}


def test_a_standby_follows_versions(start, traffic):
    def version(number):
        return [Message(b"7", json.dumps({"id": 7, "at": now_ms(), "v": number}).encode(), now_ms())]

    rules = ["--key=id", "--time=at", "--allowed-lateness=1h", "--keep=latest", "--order-by=v"]
    first, second = pair(start, f"--superseded-topic={traffic.topic_of('superseded')}", rules=rules)
    assert first.outputs(version(1)) == first.outputs(version(5)) == {"unique"}
    first.wait_until("latest_total", lambda count: count == 2)
    first.stop()
    assert (second.outputs(version(3)), second.outputs(version(6))) == ({"superseded"}, {"unique"})


def test_one_that_wakes_becomes_a_standby(start, traffic):
    first, second = pair(start)
    with traffic.load(per_second=500, restamp=True):
        first.wait_for("records came out", traffic.received)
        first.send_signal(signal.SIGSTOP)
        second.wait_until_started()
        first.send_signal(signal.SIGCONT)
        first.wait_until_standing_by()
        assert (first.metrics()["standby"], first.status("/readyz")) == (1, 200)
        second.stop()
    first.wait_for("all came out", traffic.has_come_out)
    assert history_faults(traffic) == {}


@pytest.fixture
def patient(tmp_path):
    """A flag under which a busy machine causes no change of roles."""
    (path := tmp_path / "patient.properties").write_text("session.timeout.ms=60000")
    return f"--kafka-config={path}"


def test_a_replica_with_other_settings_is_refused_and_disturbs_nobody(start, traffic, patient):
    first, second = pair(start, patient)
    (early := start("--lifetime=1h")).wait_until_standing_by()  # until a record is read, any settings do
    first.outputs(events())
    for status, words in (early.last_words(), start("--lifetime=1h").last_words()):
        assert (status, "lifetime was None and is now 1h" in words) == (2, True)
    assert first.outputs(events()) == {"unique"}
    assert (first.output().count("Started"), second.output().count("Started")) == (1, 0)


def test_a_job_with_another_input_is_no_standby(start, kafka, traffic, patient, monkeypatch):
    (first := start(patient)).wait_until_started()
    kafka.create_topics({f"{traffic.topic}-other": 1})
    monkeypatch.setattr(traffic, "flags", lambda _, usual=traffic.flags(): [usual[0], *usual[2:]])  # noqa: B008
    status, words = start(f"--topic={traffic.topic}-other").last_words()
    assert (status, f"a job that reads '{traffic.topic}'" in words) == (2, True)
    assert first.outputs(events()) == {"unique"}
    assert first.output().count("Started") == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_it_stops_beside_a_job_that_a_runner_restarts(start, traffic, monkeypatch, is_first):
    """That job is the same protocol under a name of its own, as on Flink."""
    requests = []
    monkeypatch.setattr(command, "run", lambda args, _: requests.append(command.read_request(args, [])))
    main(["kafka", *traffic.flags(), *RULES])
    other = InlineJob(Broker(requests[0].client), replace(requests[0].plan, job="on-flink"), wall_clock)
    replicas = list(pair(start)) if is_first else []

    def have_ended():
        if not replicas and other.is_active:
            replicas.append(start())
        return bool(replicas) and all(own.exit_code is not None for own in replicas)

    def take_a_turn():
        with contextlib.suppress(Fenced, Interrupted):
            other.run(have_ended)
        return have_ended()

    with traffic.load(per_second=100):
        wait_for("the replicas to end", take_a_turn)
    assert all("a job on Flink" in own.last_words()[1] for own in replicas)
    # Once that job has ended, the same command takes over from it.
    start().wait_for("all came out", traffic.has_come_out)
    assert history_faults(traffic) == {}
