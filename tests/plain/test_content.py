import asyncio
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass
from types import MappingProxyType
from uuid import UUID

import pytest

from dedup_transforms import AsyncContentDeduplicator, ContentDeduplicator
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import UNIQUE, Rules
from dedup_transforms.core.rules.seen import SeenSet


@dataclass
class Order:
    a: int
    b: int


def test_the_first_receipt_hides_its_copies_until_it_is_forgotten(url):
    with ContentDeduplicator("1h", "default", url) as seen:
        assert [seen.is_new("a"), seen.is_new("a"), seen.is_new("b")] == [True, False, True]
        seen.forget("a")
        seen.forget("never seen")
        assert seen.filter(iter("cabca")) == ["c", "a"]
        assert seen.filter([]) == []


def test_messages_are_compared_by_the_key_encoding(url):
    distinct = [
        {"a": 1, "b": 2},
        "é",
        1,
        "1",
        True,
        [None],
        {},
        [1, 2],
        [2, 1],
        2**64,
        2**64 + 1,
        Order(1, 2),
    ]
    with ContentDeduplicator("1h", "default", url) as seen:
        assert seen.filter(distinct) == distinct
        assert seen.filter([{"b": 2, "a": 1}, Order(1, 2), "é".encode(), 1.0]) == []


def test_a_large_batch_keeps_its_order(url):
    with ContentDeduplicator("1h", "default", url) as seen:
        seen.filter(range(0, 5000, 2))
        assert seen.filter([*range(5000), *range(5000)]) == list(range(1, 5000, 2))


def test_a_batch_with_an_unreadable_message_marks_nothing(url):
    with ContentDeduplicator("1h", "default", url) as seen:
        with pytest.raises(TypeError, match="type object"):
            seen.filter(["a", object()])
        for one in ("a", bytearray(b"a"), MappingProxyType({"a": 1})):
            with pytest.raises(TypeError, match="is_new"):
                seen.filter(one)
        assert seen.is_new("a")


@pytest.mark.parametrize("message", [None, "", b"", "NULL", b"undefined", UUID(int=0), "1.23457E+15"])
def test_what_is_no_key_is_refused_and_marks_nothing(message):
    async def main():
        async with AsyncContentDeduplicator("1h") as seen:
            for call in (seen.is_new, seen.submit, lambda each: seen.claim(each).__aenter__()):
                with pytest.raises(ValueError, match=named):
                    await call(message)
        async with AsyncContentDeduplicator("1h", allow_placeholders=True) as lenient:
            assert not message or await lenient.is_new(message)

    named = "allow_placeholders" if message else "key"
    seen, lenient = ContentDeduplicator("1h"), ContentDeduplicator("1h", allow_placeholders=True)
    for call in (
        seen.is_new,
        lambda each: seen.filter(["a", each]),
        lambda each: seen.claim(each).__enter__(),
    ):
        with pytest.raises(ValueError, match=named):
            call(message)
    assert len(seen.filter(["a", {"id": message}, (7, message)])) == 3
    if message:
        assert lenient.filter([message] * 2) == [message]
    else:
        with pytest.raises(ValueError, match=named):
            lenient.is_new(message)
    asyncio.run(main())


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError])
def test_a_source_or_a_clock_that_fails_marks_nothing(error):
    def source():
        yield "a"
        raise error

    readings = [0]
    seen = ContentDeduplicator("1h", clock=lambda: readings[0] if readings else list(source()))
    with pytest.raises(error):
        seen.filter(source())
    with pytest.raises(error), seen.claim("a"):
        readings.clear()
    readings.append(0)
    with seen.claim("a") as is_new:
        assert is_new


def test_exactly_one_racing_thread_wins(url):
    with ContentDeduplicator("1h", "default", url) as seen, ThreadPoolExecutor(4) as pool:
        won = pool.map(seen.filter, [range(start, start + 50) for start in range(0, 1000, 10)])
        assert sorted(message for part in won for message in part) == list(range(1040))


@pytest.mark.parametrize(("expiry", "emitted"), [("fixed", [0, 150]), ("sliding", [0])])
def test_copies_renew_only_a_sliding_lifetime(clock, expiry, emitted):
    seen = ContentDeduplicator(120, expiry=expiry, clock=clock)
    assert [clock.now for clock.now in (0, 50, 100, 150) if seen.is_new("a")] == emitted


@pytest.mark.parametrize("expiry", ["fixed", "sliding"])
def test_agrees_with_the_rules_across_restores(clock, expiry):
    rng = random.Random(0)
    seen = ContentDeduplicator(7, expiry=expiry, clock=clock)
    rules = SeenSet(Rules.from_settings(lifetime=7, expiry=expiry))
    for _ in range(200):
        clock.now += rng.choice([0, 1, 1, 2, 7])
        now, batch = clock.now * SECOND, rng.choices(range(2000), k=200)  # enough for some to share a bucket
        assert seen.filter(batch) == [each for each in batch if rules.judge(each, now, now) is UNIQUE]
        if rng.random() < 0.1:
            data, seen = seen.snapshot(), ContentDeduplicator(7, expiry=expiry, clock=clock)
            seen.restore(data)


def test_a_clock_that_is_set_back_hides_no_new_message(clock):
    seen = ContentDeduplicator(10, clock=clock)
    clock.now = 1000
    seen.filter(range(1000))
    clock.now = 0
    assert not seen.is_new(0)
    assert len(seen.filter(range(1000, 3000))) == 2000
    clock.now = 10
    assert len(seen.filter(range(1000, 3000))) == 2000


def test_memory_is_released_after_a_burst(clock):
    seen = ContentDeduplicator(10, clock=clock)
    tracemalloc.start()
    seen.filter(range(10_000))
    full = tracemalloc.get_traced_memory()[0]
    clock.now = 10
    seen.is_new("one")
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert after < full / 10


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lifetime": None}, "lifetime"),
        ({"lifetime": 0}, "lifetime"),
        ({"expiry": "never"}, "expiry"),
        ({"namespace": ""}, "namespace"),
        ({"redis": "127.0.0.1"}, "redis://"),
        ({"redis": 6379}, "URL or a redis-py client"),
        ({"redis": "redis://127.0.0.1:1", "clock": float}, "server's clock"),
    ],
)
def test_wrong_settings_are_refused(settings, named):
    with pytest.raises((ValueError, TypeError), match=named):
        ContentDeduplicator(**{"lifetime": 1, "namespace": "a", **settings})


def test_a_url_in_the_namespace_s_place_is_refused():
    with pytest.raises(ValueError, match="pass the URL as redis="):
        ContentDeduplicator("10m", "redis://127.0.0.1")


def test_messages_of_different_classes_differ():
    created, cancelled = (make_dataclass(name, ["order"])(1) for name in ("Created", "Cancelled"))
    assert ContentDeduplicator("10m").filter([created, cancelled, created]) == [created, cancelled]
