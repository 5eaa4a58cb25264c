"""The rules, on each layout, for elements and Arrow batches, on every local runner that can run the case."""

import itertools

import apache_beam as beam
import pyarrow as pa
import pytest

from dedup_transforms import CONTENT, DeduplicateBatches, DeduplicateEvents, KeepLatest
from dedup_transforms.testing import watermark
from tests.beam.runners import Runner

DAY = 86_400
LAYOUTS = ("sharded", "per_key", "by_time")
ACROSS_TIMES = ["sharded", "per_key", "sharded batches", "per_key batches", "latest"]
BY_TIME = ["by_time", "by_time batches"]
# by_time takes a record with another time for another record. It has its own forms of these tests.
across_times = pytest.mark.parametrize("dedup", ACROSS_TIMES, indirect=True)
by_time = pytest.mark.parametrize("dedup", BY_TIME, indirect=True)


class ThroughBatches(beam.PTransform):
    def __init__(self, transform):
        self.transform = transform

    def expand(self, records):
        outputs = records | beam.Map(lambda r: pa.RecordBatch.from_pylist([r])) | self.transform
        invalid = outputs.pop("invalid") | beam.Map(
            lambda row: beam.Row(element=row.element.to_pylist()[0], reason=row.reason)
        )
        return {
            name: out | name >> beam.FlatMap(lambda b: b.to_pylist()) for name, out in outputs.items()
        } | {"invalid": invalid}


class LatestOfOneVersion(beam.PTransform):
    """Where all records have the same version, the latest is the first."""

    def __init__(self, key, event_time, **settings):
        settings = {"compare": "payload", **settings}
        self.transform = KeepLatest(key, event_time, order_by=lambda _: 1, **settings)

    def expand(self, records):
        outputs = dict(records | self.transform)
        return {"unique": outputs.pop("latest"), **outputs}


@pytest.fixture(params=[*ACROSS_TIMES, *BY_TIME])
def dedup(request):
    layout, _, batches = request.param.partition(" ")

    def build(key="id", event_time="t", **settings):
        if layout == "latest":
            if key is CONTENT or settings.keys() & {"lifetime", "max_keys"}:
                pytest.skip("KeepLatest has no such setting")
            return LatestOfOneVersion(key, event_time, **{"shards": 2, **settings})
        if "max_keys" in settings and layout == "per_key":
            pytest.skip("only the sharded layout has a cap")
        kind = DeduplicateBatches if batches else DeduplicateEvents
        transform = kind(key, event_time, layout=layout, **{"shards": 2, **settings})
        return ThroughBatches(transform) if batches else transform

    return build


def check(runner, transform, script):
    """A step is a watermark's time, or (key, time, the output that it must leave by[, payload])."""
    steps, expected = [], {}
    for n, step in enumerate(script):
        if isinstance(step, tuple):
            steps.append({"n": n, "id": step[0], "t": step[1], "payload": step[3] if len(step) > 3 else ""})
            expected.setdefault(step[2], []).append(n)
        else:
            steps.append(watermark(step))
    result = runner.stream(transform, steps)
    assert result.ids() == expected
    if runner.counts:
        for name in ("unique", "duplicates", "late", "conflicts", "invalid"):
            is_latest = name == "unique" and isinstance(transform, LatestOfOneVersion)
            assert result.counter("latest" if is_latest else name) == len(expected.get(name, []))
    return result


def test_the_boundary_is_exact_after_every_step(stream_runner, dedup):
    script = []
    for now in (700, 701, 705, 705 + DAY, 1_700_000_000):
        script += [now, (f"at {now}", now - 10, "unique"), (f"under {now}", now - 10.000001, "late")]
    check(stream_runner, dedup(allowed_lateness=10), script)


def test_a_retry_is_a_duplicate_until_it_is_late(stream_runner, dedup):
    script = [("a", 5, "unique"), ("a", 5, "duplicates"), 15, ("a", 5, "duplicates"), 16, ("a", 5, "late")]
    script += [DAY, ("a", 5, "late"), ("never seen", 5, "late"), ("a", DAY, "unique")]
    check(stream_runner, dedup(allowed_lateness=10), script)


@across_times
def test_a_duplicate_renews_its_key_and_a_late_record_does_not(stream_runner, dedup):
    script = [("a", 1, "unique"), ("a", 9, "duplicates"), 14, ("a", 9, "duplicates")]
    script += [("b", 3, "late"), ("b", 14, "unique")]
    check(stream_runner, dedup(allowed_lateness=10), script)


def test_no_lateness_at_a_fine_resolution(stream_runner, dedup):
    script = [
        5.25,
        ("a", 5.25, "unique"),
        ("b", 5.25, "unique"),
        ("a", 5.25, "duplicates"),
        ("c", 5.24, "late"),
    ]
    check(stream_runner, dedup(allowed_lateness=0, resolution="250ms"), script)


@across_times
def test_timers_release_the_keys_of_a_quiet_stream(stream_runner, dedup):
    script = [*((key, 5, "unique") for key in "abcde"), 100, 101]
    result = check(stream_runner, dedup(allowed_lateness=10), script)
    if stream_runner.counts:
        assert (result.counter("keys_forgotten"), result.counter("keys_held")) == (5, 0)
    else:
        assert result.state_names() == {"user/header"}


def test_keys_are_held_until_then():
    result = Runner("BundleBasedDirectRunner").stream(
        DeduplicateEvents("id", "t", 10), [{"id": 1, "t": 5}, watermark(15)]
    )
    assert result.state_names() == {"user/header", "user/marks"}


def test_invalid_records_change_nothing(stream_runner, dedup):
    script = [(None, 1, "invalid"), (None, 1, "invalid"), ("", 1, "invalid"), ("a", "soon", "invalid")]
    script += [("a", 9_000_000_000, "invalid"), ("a", 1, "unique")]
    result = check(stream_runner, dedup(allowed_lateness=10), script)
    assert sorted(row.reason for row in result["invalid"]) == [
        "bad_time",
        "future_time",
        *["missing_key"] * 3,
    ]


@pytest.mark.parametrize("name", ["BundleBasedDirectRunner", "DirectRunner"])
def test_a_gate_pins_its_keys_where_timers_hold_nothing_back(name):
    transform = DeduplicateEvents("id", "t", 10, layout="per_key", shards=1)
    result = Runner(name).stream(transform, [{"id": 1, "t": 5}, watermark(15)])
    assert result.state_names() == {"user/header", "user/marks", "user/cell"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_watermark_far_in_the_future_lets_no_retry_through(stream_runner, layout):
    steps = [{"n": 0, "id": "a", "t": 5}, watermark(9_000_000_000)]
    steps += [{"n": n, "id": key, "t": t} for n, key, t in [(1, "a", 5), (2, "b", 50), (3, "b", 50)]]
    result = stream_runner.stream(DeduplicateEvents("id", "t", 10, layout=layout, shards=1), steps)
    assert result.ids()["unique"] == [0, 2]
    assert sum(map(len, result.values())) == 4


@pytest.mark.parametrize(("expiry", "at_150"), [("fixed", "unique"), ("sliding", "duplicates")])
@across_times
def test_lifetimes(stream_runner, dedup, expiry, at_150):
    script = [("a", 0, "unique"), 50, ("a", 50, "duplicates"), 100, ("a", 100, "duplicates"), 150]
    script += [("a", 150, at_150), 269, ("a", 270, "unique"), ("a", 269, "duplicates"), ("a", 150, "late")]
    check(stream_runner, dedup(allowed_lateness=1, lifetime=120, expiry=expiry), script)


@across_times
def test_a_full_set_calls_retries_late(stream_runner, dedup):
    script = [
        ("a", 1, "unique"),
        ("b", 2, "unique"),
        ("c", 3, "unique"),
        ("a", 1, "late"),
        ("b", 2, "duplicates"),
    ]
    result = check(stream_runner, dedup(allowed_lateness=100, max_keys=2, shards=None), script)
    assert not stream_runner.counts or result.counter("keys_evicted") == 1


@across_times
def test_a_reused_id_is_a_conflict(stream_runner, dedup):
    script = [("a", 1, "unique", "x"), ("a", 2, "conflicts", "y"), ("a", 3, "duplicates", "x")]
    script += [("a", 9, "conflicts", "y"), 19, ("a", 9, "conflicts", "y")]
    check(stream_runner, dedup(allowed_lateness=10, compare="payload"), script)


@across_times
def test_content_as_the_key(stream_runner, dedup):
    script = [("", 1, "unique", "x"), ("", 2, "duplicates", "x"), ("", 1, "unique", "y")]
    check(stream_runner, dedup(CONTENT, allowed_lateness=10, ignore=["n", "t"]), script)


@across_times
def test_bounded_input_forgets_nothing(runner, dedup):
    records = [{"n": n, "id": n % 20, "t": n * DAY * (-1) ** n} for n in range(60)] + [{"n": 60, "t": 0}]
    result = runner.batch(transform := dedup(), records)
    assert sorted(record["id"] for record in result["unique"]) == list(range(20))
    assert sorted(result["unique"] + result["duplicates"], key=lambda r: r["n"]) == records[:60]
    assert result.ids().keys() == {"unique", "duplicates", "invalid"}
    if runner.counts and not isinstance(transform, LatestOfOneVersion):  # which has no state here
        assert result.counter("keys_held") == 20


@across_times
def test_bounded_input_with_a_lifetime_keeps_emitted_records_apart(runner, dedup):
    result = runner.batch(dedup(lifetime=10), [{"n": n, "id": "a", "t": n} for n in range(40)])
    emitted = result.ids()["unique"]
    assert all(later - earlier >= 10 for earlier, later in itertools.pairwise(emitted))
    assert all(any(abs(n - e) < 10 for e in emitted) for n in result.ids()["duplicates"])
    assert sum(map(len, result.values())) == 40


def test_keys_that_other_tools_confuse(runner, layout):
    distinct = [2**53, 2**53 + 1, 10**29 + 1, 10**29 + 2, [1, 2], [2, 1], "007", "7", 7, {"a": 1, "b": 2}]
    records = [{"id": key} for key in [*distinct, {"b": 2, "a": 1}]] + [{}, {"id": None}, {"id": ""}] * 2
    result = runner.batch(DeduplicateEvents("id", layout=layout), records)
    assert all({"id": key} in result["unique"] for key in distinct)
    assert [len(result[name]) for name in ("unique", "duplicates", "invalid")] == [10, 1, 6]


@by_time
def test_by_time_a_record_is_its_key_and_its_exact_time(stream_runner, dedup):
    script = [("a", 1, "unique", "x"), ("a", 1.000001, "unique", "y"), ("a", DAY, "unique", "x")]
    script += [29 * DAY, ("a", 1, "duplicates", "x"), ("a", 1, "conflicts", "y"), ("b", 1, "unique", "x")]
    script += [31 * DAY, ("a", 1, "late", "x"), ("a", DAY, "duplicates", "x")]
    check(stream_runner, dedup(allowed_lateness="30d", compare="payload"), script)


@by_time
def test_by_time_timers_drop_the_buckets_of_a_quiet_stream(stream_runner, dedup):
    script = [*((key, 5, "unique") for key in "abcde"), ("a", 1800, "unique"), 3610, 3612, 3614]
    result = check(stream_runner, dedup(allowed_lateness=10), script)
    if stream_runner.counts:
        assert (result.counter("keys_forgotten"), result.counter("keys_held")) == (6, 0)
    else:
        assert result.state_names() == {"user/header"}


@by_time
def test_by_time_on_bounded_input(runner, dedup):
    records = [{"n": n, "id": n % 10, "t": n % 20 * DAY * (-1) ** n} for n in range(60)]
    result = runner.batch(dedup(), records)
    assert sorted(record["n"] % 20 for record in result["unique"]) == list(range(20))
    assert sorted(result["unique"] + result["duplicates"], key=lambda r: r["n"]) == records
