import math
import random
import time as wall
from datetime import datetime, timedelta, timezone
from uuid import UUID

import pytest

from dedup_transforms import StreamDeduplicator


def emitted(stream, records):
    return [key for key, time in records if stream.process(key, time)]


def test_duplicates_are_dropped_and_state_covers_the_lateness_only():
    stream = StreamDeduplicator(10)
    assert emitted(stream, [("a", 1), ("b", 2), ("a", 1), ("c", 5), ("b", 2)]) == ["a", "b", "c"]
    assert len(emitted(stream, [(f"k{time}", time) for time in range(100, 1100) for _ in range(2)])) == 1000
    assert stream.state_size() <= 12
    assert (stream.duplicates, stream.late, stream.watermark) == (1002, 0, 1089)
    assert stream.process("a", 1) is False
    assert (stream.duplicates, stream.late) == (1002, 1)


def test_a_duplicate_keeps_its_key_remembered():
    assert emitted(StreamDeduplicator(10), [("a", 1), ("a", 9), ("x", 12), ("a", 9)]) == ["a", "x"]


def test_a_record_at_the_watermark_is_on_time():
    stream = StreamDeduplicator(0)
    assert stream.watermark == -math.inf
    assert emitted(stream, [("a", 5), ("b", 5), ("a", 5), ("c", 4.999999)]) == ["a", "b"]
    assert (stream.duplicates, stream.late) == (1, 1)


def test_keys_are_any_hashables_compared_as_python_does():
    thing = object()
    keys = [1, "1", b"1", 0, (1, "a"), (thing, 1), frozenset([1]), thing]
    assert emitted(StreamDeduplicator(10), [(key, 0) for key in [*keys, 1.0, True, *keys]]) == keys
    with pytest.raises(TypeError, match="unhashable"):
        StreamDeduplicator(10).process([], 0)


MISSING = [None, "", b"", " ", math.nan, ("shop", None), ("", 7)]
PLACEHOLDERS = ["NULL", b"undefined", "NA", UUID(int=0), "1.23457E+15", ("shop", "NULL")]


@pytest.mark.parametrize("lateness", [10, "10s"])
@pytest.mark.parametrize("key", MISSING + PLACEHOLDERS)
def test_what_is_no_key_is_invalid_and_never_a_duplicate(lateness, key):
    stream, lenient = StreamDeduplicator(lateness), StreamDeduplicator(lateness, allow_placeholders=True)
    with pytest.raises(ValueError, match="key" if key in MISSING else "allow_placeholders"):
        stream.process(key, 5)
    assert [stream.judge(key, 5) for _ in range(2)] == ["invalid"] * 2
    assert (stream.invalid, stream.state_size(), stream.horizon) == (2, 0, -math.inf)
    expected = ["invalid"] * 2 if key in MISSING else ["unique", "duplicates"]
    assert [lenient.judge(key, 5) for _ in range(2)] == expected


def test_only_null_s_spellings_spoil_a_key_of_several_parts():
    assert StreamDeduplicator(10).process(("NA", 7), 5)


@pytest.mark.parametrize("discard", [(), "late", "invalid", ["late", "invalid"]])
def test_process_drops_only_duplicates_and_what_discard_names(discard):
    stream = StreamDeduplicator("10s", discard=discard)
    assert emitted(stream, [("a", 100), ("a", 100)]) == ["a"]
    for output, record in [("late", ("b", 1)), ("invalid", (None, 100)), ("invalid", ("b", 4e9))]:
        if output in discard:
            assert stream.process(*record) is False
        else:
            with pytest.raises(ValueError, match=f'judge.*discard="{output}"'):
                stream.process(*record)


def test_datetimes_and_numbers_are_one_scale():
    stream = StreamDeduplicator(timedelta(seconds=10))
    assert stream.process("a", datetime(1970, 1, 1, 0, 1))
    assert stream.horizon == stream.watermark == 50
    assert stream.judge("b", datetime(1970, 1, 1, 1, 0, 49, tzinfo=timezone(timedelta(hours=1)))) == "late"
    assert stream.process("b", 50)


@pytest.mark.parametrize("lateness", [10, 10.0, " 10"])
def test_with_a_bare_lateness_no_unit_is_guessed_and_no_time_is_too_far_ahead(lateness):
    stream = StreamDeduplicator(lateness)
    assert stream.process("a", 1_700_000_000_000)
    assert stream.watermark == 1_699_999_999_990


@pytest.mark.parametrize("time", [math.nan, math.inf, None, "5", b"5", True, [5], datetime.min.date()])
def test_any_other_time_is_refused_and_changes_nothing(time):
    stream = StreamDeduplicator(10)
    stream.process("a", 1)
    before = stream.snapshot()
    with pytest.raises(ValueError, match="event_time"):
        stream.process("b", time)
    assert stream.snapshot() == before


@pytest.mark.parametrize("lateness", [-1, math.nan, None, "soon"])
def test_a_wrong_lateness_is_refused(lateness):
    with pytest.raises(ValueError, match="allowed_lateness"):
        StreamDeduplicator(lateness)


def test_an_event_does_not_look_at_the_other_keys():
    class Key(int):
        hashed = 0

        def __hash__(self):
            Key.hashed += 1
            return int(self)

    stream = StreamDeduplicator(2000)
    emitted(stream, [(Key(time % 2500), time) for time in range(6000)])
    assert stream.state_size() == 2001
    assert Key.hashed < 10 * 6000


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_a_naive_model_across_restores(seed):
    rng = random.Random(seed)
    lateness = rng.choice([0, 3, 20])
    stream, on_time, duplicates = StreamDeduplicator(lateness), [], 0
    for step in range(300):
        key, time = rng.choice([*range(12), "a", 0.5, (1, 2)]), step // 3 - rng.choice([0, 0, 1, 4, 25])
        horizon = max((at for _, at in on_time), default=-math.inf) - lateness
        remembered = any(held == key and at >= horizon for held, at in on_time)
        assert stream.process(key, time) == (time >= horizon and not remembered)
        if time >= horizon:
            on_time.append((key, time))
            duplicates += remembered
        if rng.random() < 0.1:
            data, stream = stream.snapshot(), StreamDeduplicator(lateness)
            stream.restore(data)
        assert stream.watermark == max(horizon, time - lateness)
        assert stream.state_size() == len({held for held, at in on_time if at >= stream.watermark})
        assert (stream.duplicates, stream.late) == (duplicates, step + 1 - len(on_time))


@pytest.mark.parametrize(("lateness", "watermark"), [(1000, 90), (2, 98)])
def test_another_lateness_after_a_restore_emits_nothing_twice(lateness, watermark):
    records = [("a", 1), ("b", 95), ("c", 100)]
    old, new = StreamDeduplicator(10), StreamDeduplicator(lateness)
    emitted(old, records)
    new.restore(old.snapshot())
    assert new.watermark == watermark
    assert emitted(new, records) == []


@pytest.mark.parametrize(("unit", "second"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_a_time_unit_applies_to_numbers_only(unit, second, caplog):
    stream = StreamDeduplicator("10m", time_unit=unit)
    times = [(1_700_000_000 - behind) * second for behind in (0, 1, 600, 601)]
    assert [stream.judge(time, time) for time in times] == ["unique", "unique", "unique", "late"]
    assert stream.process("a", datetime.fromtimestamp(1_700_000_010, timezone.utc))
    assert stream.watermark == 1_700_000_010 - 600
    assert not caplog.text


@pytest.mark.parametrize("lateness", ["10m", timedelta(minutes=10)])
@pytest.mark.parametrize("second", [1, 1.0, 10**3, 10**6, 10**9])
def test_a_lateness_with_a_unit_reads_numbers_by_their_size_across_a_restore(lateness, second):
    old, stream = StreamDeduplicator(lateness), StreamDeduplicator(lateness)
    assert old.process("a", "2023-11-14T22:13:20Z")
    stream.restore(old.snapshot())
    times = [(1_700_000_000 - behind) * second for behind in (0, 1, 600, 601)]
    assert [stream.judge(time, time) for time in times] == ["unique", "unique", "unique", "late"]
    assert stream.horizon == 1_700_000_000 - 600


@pytest.mark.parametrize(
    ("settings", "outputs"),
    [
        ({}, ["invalid", "unique"]),
        ({"time_unit": "s"}, ["invalid", "unique"]),
        ({"max_future": "3h"}, ["unique", "late"]),
        ({"max_future": None}, ["unique", "late"]),
    ],
)
def test_by_default_a_time_from_the_future_makes_nothing_late(settings, outputs):
    stream, now = StreamDeduplicator("10m", **settings), wall.time()
    assert [stream.judge("a", now + 7200), stream.judge("b", now)] == outputs


def test_an_invalid_time_is_counted_and_moves_nothing():
    stream, now = StreamDeduplicator(10, max_future="1h"), wall.time()
    assert [stream.judge("a", time, 0) for time in (now + 7200, math.nan, None)] == ["invalid"] * 3
    with pytest.raises(ValueError, match="ahead of the clock"):
        stream.process("a", now + 7200)
    assert (stream.invalid, stream.watermark, stream.state_size()) == (3, -math.inf, 0)
    assert [stream.judge("a", now + 1800) for _ in range(2)] == ["unique", "duplicates"]


def test_a_forgotten_key_passes_once_more():
    stream = StreamDeduplicator(10)
    emitted(stream, [("a", 1), ("b", 1)])
    stream.forget("a")
    stream.forget("never seen")
    assert stream.state_size() == 1
    assert emitted(stream, [("b", 1), ("a", 9), ("c", 15), ("a", 9)]) == ["a", "c"]
    assert stream.state_size() == 2


BACKLOGS = [((partition, time), time, partition) for partition in (0, 1) for time in range(3600)]


def test_declared_partitions_backlogs_can_be_read_in_turn(caplog):
    stream = StreamDeduplicator("10m", partitions=[0, 1])
    assert {stream.judge(*record) for record in BACKLOGS} == {"unique"}
    assert (stream.watermark, stream.state_size(), caplog.text) == (2999, 1202, "")


def test_a_partition_that_comes_too_late_to_be_waited_for_is_named(caplog):
    stream = StreamDeduplicator("10m")
    assert [stream.judge(*record) for record in BACKLOGS].count("late") == 2999
    assert caplog.text.count("partition 1 was not declared") == 1


@pytest.mark.parametrize(("partitions", "watermark"), [(None, 5), ([0, 1], 5), ([1], 50), ([1, 3], 5)])
def test_a_restore_stops_waiting_only_for_a_declared_partition_that_is_left_out(partitions, watermark):
    old, new = StreamDeduplicator(0, partitions=[0, 1]), StreamDeduplicator(0, partitions=partitions)
    for time, partition in [(5, 0), (100, 1), (50, "undeclared")]:
        old.judge(time, time, partition)
    new.restore(old.snapshot())
    assert new.watermark == watermark


@pytest.mark.parametrize(
    "settings",
    [
        {"time_unit": "h"},
        {"max_future": -1},
        {"partitions": 2},
        {"partitions": "ab"},
        {"partitions": [None]},
        {"discard": "conflicts"},
        {"discard": True},
    ],
)
def test_wrong_settings_are_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        StreamDeduplicator(10, **settings)


@pytest.mark.parametrize("seed", range(30))
def test_partitions_and_forgetting_agree_with_a_naive_model_across_restores(seed):
    rng = random.Random(seed)
    declared = rng.choice([[], [0], [0, 1, 2]])
    stream = StreamDeduplicator(5, partitions=declared)
    newest, held, horizon = dict.fromkeys(declared, -math.inf), {}, -math.inf
    for step in range(200):
        key, partition = rng.randrange(12), rng.choice([0, 1, 2, None])
        time = step // 3 - rng.choice([0, 0, 1, 4, 25])
        expected = "late" if time < horizon else "duplicates" if key in held else "unique"
        assert stream.judge(key, time, partition) == expected
        if partition is not None:
            newest[partition] = max(newest.get(partition, time), time)
        if expected != "late":
            held[key] = max(held.get(key, time), time)
        horizon = max(horizon, min(newest.values(), default=time) - 5)
        held = {each: at for each, at in held.items() if at >= horizon}
        if rng.random() < 0.1:
            stream.forget(key)
            held.pop(key, None)
        if rng.random() < 0.1:
            data, stream = stream.snapshot(), StreamDeduplicator(5, partitions=declared)
            stream.restore(data)
        assert (stream.watermark, stream.state_size()) == (horizon, len(held))
