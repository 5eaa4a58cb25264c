"""Keys, times and versions that may not mean what they seem to give no wrong result by default."""

import json

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.yaml.yaml_provider import InlineProvider
from apache_beam.yaml.yaml_transform import YamlTransform

from dedup_transforms import DeduplicateBatches, DeduplicateEvents, KeepLatest, SplitLate, yaml
from dedup_transforms.testing import run_stream, watermark
from tests.beam.runners import Runner

FN_API = Runner("FnApiRunner")


def sizes(result):
    return {name: len(rows) for name, rows in result.items() if rows}


def in_yaml(kind):
    def build(key, **config):
        spec = json.dumps({"type": kind, "config": {"key": key, **config}})
        return YamlTransform(spec, providers={kind: [InlineProvider({kind: getattr(yaml, kind)})]})

    return build


def judge(kind, records, **settings):
    if kind is DeduplicateBatches:
        return FN_API.batch(kind("id", **settings), [pa.Table.from_pylist([record]) for record in records])
    return FN_API.batch(kind("id", **settings), [beam.Row(**record) for record in records])


KEEP_FIRST = [DeduplicateEvents, DeduplicateBatches, in_yaml("DeduplicateEvents")]
KEEP_LATEST = [KeepLatest, in_yaml("KeepLatest")]


@pytest.mark.parametrize("kind", KEEP_FIRST + KEEP_LATEST)
def test_a_placeholder_is_no_key_unless_it_is_allowed(kind):
    records = [{"id": key, "t": 1} for key in ("NA", "NA", "4.56789E+17")]
    result = judge(kind, records, event_time="t")
    assert sizes(result) == {"invalid": 3}
    assert all("allow_placeholders" in row.msg for row in result["invalid"])
    first = "unique" if kind in KEEP_FIRST else "latest"
    assert sizes(judge(kind, records, event_time="t", allow_placeholders=True)) == {first: 2, "duplicates": 1}


@pytest.mark.parametrize("kind", KEEP_LATEST)
def test_text_is_no_version_unless_its_order_is_asked_for(kind):
    records = [{"id": 1, "v": version} for version in ("7", "beta", "alpha")]
    result = judge(kind, records, order_by="v")
    assert [row.v for row in result["latest"]] == ["7"]
    assert [row.reason for row in result["invalid"]] == ["bad_version"] * 2
    assert [row.v for row in judge(kind, records, order_by="v", text_versions=True)["latest"]] == ["beta"]


@pytest.mark.parametrize("kind", KEEP_LATEST)
def test_one_version_with_other_content_is_a_conflict_unless_that_is_ignored(kind):
    records = [{"id": 1, "v": 1, "attempt": attempt} for attempt in (1, 2)]
    assert sizes(judge(kind, records, order_by="v")) == {"latest": 1, "conflicts": 1}
    assert sizes(judge(kind, records, order_by="v", ignore="attempt")) == {"latest": 1, "duplicates": 1}


def test_yaml_raises_for_a_record_that_nothing_keeps_unless_it_is_discarded():
    def run(**config):
        with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
            pipeline | beam.Create([beam.Row(id="")]) | in_yaml("DeduplicateEvents")("id", **config)

    run(discard=["invalid"])
    with pytest.raises(Exception, match="went to the invalid output"):
        run()


def test_a_version_that_is_the_time_keeps_its_nanoseconds():
    old, new = ({"id": 1, "t": f"2023-03-04T05:06:07.00000000{last}Z"} for last in (1, 2))
    out = run_stream(KeepLatest("id", "t", "1m"), [old, new, old])
    assert (out.latest, out.superseded) == ([old, new], [old])


@pytest.mark.parametrize("kind", KEEP_FIRST)
@pytest.mark.parametrize(
    ("times", "unit"), [((20_089, 20_090), "days"), ((6387 * 10**14, 6388 * 10**14), "ticks")]
)
def test_with_a_lifetime_a_doubtful_number_needs_its_unit(kind, times, unit):
    records = [{"id": 1, "t": time} for time in times]
    result = judge(kind, records, event_time="t", lifetime="1h")
    assert [(row.reason, unit in row.msg) for row in result["invalid"]] == [("bad_time", True)] * 2
    assert sizes(judge(kind, records, event_time="t", lifetime="1h", time_unit=unit)) == {"unique": 2}


@pytest.mark.parametrize("kind", [DeduplicateEvents, SplitLate])
def test_a_time_in_a_repeated_hour_is_not_late(kind):
    settings = {"event_time": "t", "allowed_lateness": "1m", "timezone": "Europe/Rome", "shards": 1}
    transform = kind(**settings) if kind is SplitLate else kind("id", **settings)
    out = run_stream(transform, [watermark("2024-10-27T01:10:00Z"), {"id": 1, "t": "2024-10-27 02:15"}])
    assert sizes(out) == {"on_time" if kind is SplitLate else "unique": 1}


def test_a_lost_connection_is_not_the_record_s_fault():
    def key(record):
        record["calls"] += 1
        if record["calls"] == 1:
            raise ConnectionResetError
        return record["id"]

    assert sizes(FN_API.batch(DeduplicateEvents(key), [{"id": 1, "calls": 0}])) == {"unique": 1}
