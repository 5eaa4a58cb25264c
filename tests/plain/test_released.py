"""Today's classes beside the released code, which runs in a process of its own."""

import ast
import os
import random
import subprocess
import sys
import time
from collections import namedtuple

import pytest

from dedup_transforms import BoundedDedupe, ContentDeduplicator, NearDuplicateFilter, StreamDeduplicator
from tests.plain.test_claims import deliver, entered, fail
from tests.plain.test_redis import shared
from tests.released import COMMITS, checkout

MESSAGES = [*range(100), "é", b"\xff", [None], 0.1, 1e22, {"order": 7, "lines": [1, (2, True)]}]


@pytest.fixture(scope="module", params=COMMITS)
def released(request, tmp_path_factory):
    """Runs a program on the released code, and returns the literal that it prints."""
    folder = checkout(tmp_path_factory.mktemp("released"), request.param)
    check = f"import dedup_transforms as old; assert old.__file__.startswith({str(folder)!r})\n"

    def run(program):
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        printed = subprocess.check_output(
            [sys.executable, "-c", check + program], cwd=folder, env=environment
        )
        return ast.literal_eval(printed.decode())

    return run


def old_filter(url, messages):
    return f"print(ascii(old.ContentDeduplicator('1h', 'é {{a}}', {url!r}).filter({messages!a})))"


@shared
def test_redis_keys_that_the_release_wrote_are_honoured(released, url):
    assert released(old_filter(url, MESSAGES)) == MESSAGES
    with ContentDeduplicator("1h", "é {a}", url) as seen:
        assert seen.filter([*MESSAGES, "new"]) == ["new"]
        assert {deliver(seen, message) for message in MESSAGES} == {"duplicate"}
        seen.forget(7)
        assert seen.filter(MESSAGES) == [7]


@shared
def test_the_release_honours_today_s_marks_and_takes_a_leased_message_as_unmarked(released, url):
    with ContentDeduplicator("1h", "é {a}", url) as seen:
        seen.filter(MESSAGES)
        deliver(seen, "handled")
        block = entered(seen.claim("leased", lease="10m"))
        assert released(old_filter(url, [*MESSAGES, "handled", "leased"])) == ["leased"]
        fail(block)
        assert deliver(seen, "leased") == "duplicate"


def test_keys_stored_with_no_namespace_are_those_of_default(released, server):
    pair = "__import__('collections').namedtuple('Pair', 'a b')(1, 2)"
    assert released(f"print(old.ContentDeduplicator('1h', redis={server.url!r}).is_new({pair}))")
    with ContentDeduplicator("1h", "default", server.url) as seen:
        assert not seen.is_new(namedtuple("Pair", "a b")(1, 2))


def test_the_other_classes_snapshots_catch_their_retries(released):
    snapshots = released(
        "a, b, c = old.ContentDeduplicator('1h'), old.BoundedDedupe(5), old.NearDuplicateFilter('1h')\n"
        f"a.filter([None, 'NULL', *{MESSAGES!a}]), b.try_mark_seen('a'), c.is_new('the disk is full')\n"
        "print([each.snapshot() for each in (a, b, c)])"
    )
    content, bounded, near = ContentDeduplicator("1h"), BoundedDedupe(5), NearDuplicateFilter("1h")
    for seen, snapshot in zip((content, bounded, near), snapshots, strict=True):
        seen.restore(snapshot)
    assert (content.filter(MESSAGES), "a" in bounded, near.is_new("the disk is full")) == ([], True, False)
    with pytest.raises(ValueError, match="allow_placeholders"):
        content.is_new("NULL")


def restored(snapshot, lateness):
    """Twice, so that today's snapshot is seen to carry the older one's reading on."""
    for _ in range(2):
        stream = StreamDeduplicator(lateness)
        stream.restore(snapshot)
        snapshot = stream.snapshot()
    return stream


@pytest.mark.parametrize("lateness", ["10m", 600])
@pytest.mark.parametrize("start", [0, 1.7e9, 4e9, 1.7e12], ids=["small", "seconds", "future", "milliseconds"])
def test_a_restored_stream_goes_on_as_the_release_would(released, lateness, start):
    rng = random.Random(0)
    records = [(rng.randrange(400), start + step * 5 - rng.randrange(900)) for step in range(1000)]
    before, after = records[:500], records[300:]
    snapshot, answers = released(
        f"s = old.StreamDeduplicator({lateness!r}); [s.process(*each) for each in {before}]\n"
        f"print((s.snapshot(), [s.process(*each) for each in {after}]))"
    )
    stream = restored(snapshot, lateness)
    assert [stream.judge(*record) == "unique" for record in after] == answers
    assert stream.invalid == 0


def test_an_older_snapshot_gains_what_changes_none_of_its_times(released):
    empty, in_seconds = released(
        "s = old.StreamDeduplicator('10m'); empty = s.snapshot(); s.process(None, 1.7e9)\n"
        "print((empty, s.snapshot()))"
    )
    assert restored(empty, "10m").process("a", 1.7e12)
    stream = restored(in_seconds, "10m")
    records = [(None, 1.7e9), ("a", 1.7e12), ("a", time.time() + 7200), ("a", 1.7e9)]
    assert [stream.judge(*record) for record in records] == ["invalid", "invalid", "invalid", "unique"]
