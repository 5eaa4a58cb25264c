"""An inline job of release 0.2.0 goes on under this one with the same flags, on a real broker."""

import json
import signal

import pytest

from cluster.traffic import Message, now_ms, restamped
from tests.flink.checker import check
from tests.flink.steps import events
from tests.kafka.inline import Inline
from tests.released import checkout, program_in

LATENESS = 3600
RULES = ("--runner=inline", "--key=event_id", "--time=created_at", f"--allowed-lateness={LATENESS}")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    code = checkout(tmp_path_factory.mktemp("release"), "0.2.0")
    return {"program": (*program_in(code), "kafka")}


def test_every_key_is_kept_and_the_old_release_refuses_the_new_format(tmp_path, traffic, released):
    first = events(age=60)
    again = list(map(restamped, first))
    with Inline(tmp_path, traffic, rules=RULES, **released) as old:
        assert (old.outputs(first), old.outputs(again)) == ({"unique"}, {"duplicates"})
        with traffic.load(per_second=500):
            old.wait_for("more came out", lambda: len(traffic.received()) > 1000)
            old.send_signal(signal.SIGKILL)
    for _ in range(2):
        with Inline(tmp_path, traffic, rules=RULES) as job:
            assert (job.outputs(first + again), job.outputs(events())) == ({"duplicates"}, {"unique"})
            job.wait_for("all came out", traffic.has_come_out)
    check(traffic, LATENESS)
    with Inline(tmp_path, traffic, rules=RULES, **released) as old:
        status, words = old.last_words()
    assert (status, "has format version 2" in words) == (2, True)


def test_the_latest_versions_are_kept(tmp_path, traffic, released):
    def version(number):
        value = {"event_id": "k", "created_at": start, "v": number}
        return [Message(b"k", json.dumps(value).encode(), start)]

    start = now_ms()
    flags = "--keep=latest", "--order-by=v", f"--superseded-topic={traffic.topic_of('superseded')}"
    with Inline(tmp_path, traffic, *flags, rules=RULES, **released) as old:
        assert (old.outputs(version(9)), old.outputs(version(2))) == ({"unique"}, {"superseded"})
    with Inline(tmp_path, traffic, *flags, rules=RULES) as job:
        found = [job.outputs(version(number)) for number in (5, 9, 10)]
    assert found == [{"superseded"}, {"duplicates"}, {"unique"}]
