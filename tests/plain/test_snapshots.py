import enum
import math
from collections import namedtuple
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from dedup_transforms import BoundedDedupe, ContentDeduplicator, NearDuplicateFilter, StreamDeduplicator
from dedup_transforms.core.snapshot import seal

SAMPLES = Path(__file__).parents[1] / "samples"
TEXTS = ["the disk is full", "né à Paris"]
CLASSES = {
    "StreamDeduplicator": (lambda: StreamDeduplicator(10), lambda seen, text: seen.process(text, 5)),
    "BoundedDedupe": (lambda: BoundedDedupe(10), BoundedDedupe.try_mark_seen),
    "ContentDeduplicator": (lambda: ContentDeduplicator(10, clock=lambda: 5), ContentDeduplicator.is_new),
    "NearDuplicateFilter": (lambda: NearDuplicateFilter(10, clock=lambda: 5), NearDuplicateFilter.is_new),
}
each_class = pytest.mark.parametrize("kind", CLASSES)


def filled(kind, texts=TEXTS):
    make, is_new = CLASSES[kind]
    seen = make()
    assert all(is_new(seen, text) for text in texts)
    return seen


@each_class
def test_a_stored_sample_replaces_the_state(kind):
    sample = (SAMPLES / f"{kind}-v1.snapshot").read_bytes()
    assert kind == "StreamDeduplicator" or filled(kind).snapshot() == sample
    seen, is_new = filled(kind, ["something else"]), CLASSES[kind][1]
    seen.restore(memoryview(sample))
    assert [is_new(seen, text) for text in [*TEXTS, "something else"]] == [False, False, True]


def partitioned():
    stream = StreamDeduplicator(10, time_unit="ms", partitions=[0, ("orders", 1)])
    for record in [("a", 20_000, 0), ("b", 90_000, ("orders", 1)), ("c", None, 0)]:
        stream.judge(*record)
    return stream


@pytest.mark.parametrize("version", [2, 3])
def test_the_samples_with_partitions_and_a_time_unit(version):
    sample = (SAMPLES / f"StreamDeduplicator-v{version}.snapshot").read_bytes()
    assert (partitioned().snapshot() == sample) == (version == 3)
    stream = StreamDeduplicator(10, time_unit="ms")
    stream.restore(sample)
    assert stream.judge("b", 95_000, ("orders", 1)) == "duplicates"
    assert (stream.watermark, stream.invalid) == (10, 1)


@each_class
def test_any_damage_is_refused_and_changes_nothing(kind):
    data, seen = filled(kind).snapshot(), filled(kind, ["something else"])
    before = seen.snapshot()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError, match="damaged"):
                seen.restore(damaged)
    with pytest.raises(ValueError, match="version 4"):
        seen.restore(seal(kind, 4, b""))
    for other in CLASSES.keys() - {kind}:
        with pytest.raises(ValueError, match=f"snapshot of {other}"):
            seen.restore(filled(other).snapshot())
    assert seen.snapshot() == before


@pytest.mark.parametrize(
    ("seen", "named"),
    [
        (StreamDeduplicator(10, time_unit="ms"), "time_unit was s and is now ms"),
        (BoundedDedupe(10, seed=1), "seed was 0 and is now 1"),
        (BoundedDedupe(1), "max_size is 1"),
        (ContentDeduplicator(11), "lifetime was 10s"),
        (ContentDeduplicator(10, "other"), "namespace was default"),
        (ContentDeduplicator(10, expiry="sliding"), "expiry was fixed"),
        (NearDuplicateFilter(), "lifetime was 10s"),
        (NearDuplicateFilter(10, expiry="sliding"), "expiry was fixed"),
    ],
)
def test_settings_that_would_misread_it_are_named(seen, named):
    before = seen.snapshot()
    with pytest.raises(ValueError, match=named):
        seen.restore(filled(type(seen).__name__).snapshot())
    assert seen.snapshot() == before


@pytest.mark.parametrize("unit", ["s", "ms"])
def test_times_that_were_read_by_size_are_not_restored_under_a_unit(unit):
    old = StreamDeduplicator("10m")
    old.process("a", 1_700_000_000_000)
    with pytest.raises(ValueError, match="time_unit was None"):
        StreamDeduplicator("10m", time_unit=unit).restore(old.snapshot())


def test_keys_of_every_supported_type_come_back():
    keys = [
        *(
            True,
            2,
            -(10**5000),
            0.1,
            math.inf,
            Decimal("1.10"),
            "a\n",
            "\ud83d\ude00",
            "😀",
            b"\xff",
        ),
        *(UUID(int=5), datetime(2020, 1, 2), datetime(2020, 1, 2, tzinfo=timezone.utc), date(2020, 1, 2)),
        *(time(1, 2), timedelta(-1, 0, 1), ("str", "61"), (1, (b"a", frozenset([2, "x", "", None, ()])))),
        namedtuple("Pair", "a b")(3, 4),
    ]
    old, new = StreamDeduplicator(10), StreamDeduplicator(10)
    assert all(old.process(key, 0) for key in keys)
    new.restore(old.snapshot())
    assert not any(new.process(key, 0) for key in keys)


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize(
    ("key", "named"),
    [(object(), "type object"), ((1, Colour.RED), "type Colour"), (frozenset([math.nan]), "float nan")],
)
def test_a_key_or_label_that_could_not_be_restored_is_refused_by_name(key, named):
    stream, texts = StreamDeduplicator(10), NearDuplicateFilter()
    stream.process(key, 0)
    texts.check("some text", label=key)
    for seen in (stream, texts):
        with pytest.raises(TypeError, match=named):
            seen.snapshot()
