"""`KeepLatest`, where versions differ. The conformance suite has the rules that it shares."""

import json
import random
import tracemalloc

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.window import FixedWindows, GlobalWindows, TimestampedValue
from apache_beam.yaml.yaml_provider import InlineProvider
from apache_beam.yaml.yaml_transform import YamlTransform

from dedup_transforms import CONTENT, Expression, KeepLatest, yaml
from dedup_transforms.core.records.keys import encode_content
from dedup_transforms.core.records.versions import encode_part
from dedup_transforms.core.rules.ledger import make_rows, rows_to_bytes
from dedup_transforms.core.rules.rules import Rules, Verdict
from dedup_transforms.core.shard.messages import Pack, encode
from dedup_transforms.core.shard.winners import judge_group
from dedup_transforms.testing import run_stream, watermark
from tests.beam.runners import Runner

FAST = Runner("FnApiRunner")


def test_the_rule_on_a_stream(stream_runner):
    script = [("a", 5, "9", "latest"), ("a", 6, "10", "latest"), ("a", 5, 9, "superseded")]
    script += [("a", 6, 10.0, "duplicates"), ("a", 6, 10, "conflicts"), ("a", 6, None, "invalid")]
    script += [("a", 12, 3, "superseded"), 20, ("a", 11, 4, "superseded"), ("a", 9, 99, "late")]
    script += [("a", 11, 11, "latest"), 23, ("a", 12, 3, "late"), ("b", 23, 1, "latest")]
    steps, expected, now = [], {}, 0
    for n, step in enumerate(script):
        if isinstance(step, int):
            now = step
        else:
            steps.append({"n": n, "id": step[0], "t": step[1], "v": step[2], "p": step[3] == "conflicts"})
            expected.setdefault(step[3], []).append(n)
        steps.append(watermark(now + n / 1000))  # so that no runner takes two records out of order
    result = stream_runner.stream(KeepLatest("id", "t", 10, order_by="v", compare="p", shards=2), steps)
    assert result.ids() == expected
    assert [row.reason for row in result["invalid"]] == ["missing_version"]
    if stream_runner.counts:
        assert {name: result.counter(name) for name in expected} == {k: len(v) for k, v in expected.items()}


@pytest.mark.parametrize(
    "order_by",
    [None, "s.t", ["s.file", "s.pos"], Expression("[s.file, s.pos]"), lambda record: record["s"]["t"]],
    ids=["the event time", "a path", "two fields", "an expression", "a function"],
)
def test_each_kind_of_order_by(order_by):
    old, new = ({"id": 1, "s": {"t": t, "file": 3, "pos": pos}} for t, pos in [(5, "9"), (6, "10")])
    out = run_stream(KeepLatest("id", "s.t", "1m", order_by=order_by), [old, new, old, new])
    assert (out.latest, out.superseded, out.duplicates) == ([old, new], [old], [new])
    assert list(out) == ["latest", "superseded", "duplicates", "conflicts", "late", "invalid"]


def test_a_version_that_can_t_be_used_makes_the_record_invalid():
    versions = [None, "", float("nan"), True, [1], {"a": 1}, b"1", 7]
    records = [{"id": 1, "v": version} for version in versions] + [{"id": 1}, {"v": 9}]
    result = FAST.batch(KeepLatest("id", order_by="v"), records)
    assert result["latest"] == [{"id": 1, "v": 7}]
    reasons = ["bad_version"] * 4 + ["missing_key"] + ["missing_version"] * 4
    assert sorted(row.reason for row in result["invalid"]) == reasons


def test_elements_with_no_version_and_no_timestamp_stop_the_run():
    with pytest.raises(Exception, match=r"no timestamps.*give order_by or event_time"):
        FAST.batch(KeepLatest("id"), [{"id": 1}])


@pytest.mark.parametrize("windows", [GlobalWindows(), FixedWindows(60)])
def test_bounded_input_draws_no_warning_from_beam(caplog, windows):
    beam.Pipeline(argv=[]) | beam.Create([{}]) | beam.WindowInto(windows) | KeepLatest("id", order_by="v")
    assert not caplog.messages


def test_bounded_input_has_one_result_in_any_order_on_any_runner(runner):
    rng = random.Random(runner.name)
    records = [{"id": n % 7, "v": n * 5 % 3, "p": n % 2, "x": n % 4} for n in range(168)]
    rng.shuffle(records)
    expected = {"latest": [], "superseded": [], "duplicates": [], "conflicts": []}
    winners = {}
    for record in sorted(records, key=lambda record: (-record["v"], encode_content(record))):
        if (winner := winners.setdefault(record["id"], record)) is record:
            expected["latest"].append(record)
        elif record["v"] < winner["v"]:
            expected["superseded"].append(record)
        else:
            expected["duplicates" if record["p"] == winner["p"] else "conflicts"].append(record)
    halves = lambda p: [p | f"{n}" >> beam.Create(records[n::2]) for n in (0, 1)]  # noqa: E731
    result = runner.run(lambda p: halves(p) | beam.Flatten() | KeepLatest("id", order_by="v", compare="p"))
    for name, wanted in expected.items():
        assert sorted(result[name], key=encode_content) == sorted(wanted, key=encode_content) != []


@pytest.mark.parametrize("order", [1, -1])
def test_ties_go_by_the_parsed_content_and_then_by_the_element(order):
    lines = ['{"id": 1, "v": 1, "x": "b"}', '{"x": "a", "id": 1, "v": 1}', '{"x":"a", "id": 1, "v": 1 }']
    result = FAST.batch(KeepLatest("id", order_by="v", parse=json.loads), lines[::order])
    assert result["latest"] == [lines[1]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_record_with_no_content_loses_a_tie_and_is_not_lost(order):
    records = [{"id": 1, "v": 1, "x": {1}}, {"id": 1, "v": 1, "x": "z"}]
    result = FAST.batch(KeepLatest("id", order_by="v", ignore="x"), records[::order])
    assert (result["latest"], result["duplicates"]) == (records[1:], records[:1])


def test_bounded_winners_keep_their_windows_and_reach_a_later_grouping(runner):
    def build(pipeline):
        stamped = pipeline | beam.Create([("a", 10), ("a", 70), ("b", 20), ("c", 30)])
        stamped |= beam.Map(lambda record: TimestampedValue(record, record[1]))
        latest = (stamped | beam.WindowInto(FixedWindows(60)) | KeepLatest(0)).latest
        keyed = latest | beam.Map(lambda record: (0, record[0]))
        return {"groups": keyed | beam.GroupByKey() | beam.MapTuple(lambda _, keys: sorted(keys))}

    assert sorted(runner.run(build)["groups"]) == [["a"], ["b", "c"]]


def test_a_hot_key_s_ties_are_judged_a_pack_at_a_time():
    class Packs:
        """As a runner pages through a large group: 20 MB of it."""

        def __iter__(self):
            rows = rows_to_bytes(make_rows(b"k" * 16 * 50, 0))
            for start in range(2000, 0, -50):
                items = [(b"%010000d" % (start - n), 0, b"") for n in range(50)]
                yield encode(Pack(rows, items, versions=[encode_part(1)] * 50))

    tracemalloc.start()
    won = [
        int(item[0][-9:])
        for emit in judge_group(Packs(), Rules(), lambda item: item)
        for verdict, item in zip(emit.verdicts, emit.items, strict=True)
        if verdict != Verdict.DUPLICATES
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert won == [1]
    assert peak < 5_000_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_lateness": 1, "order_by": "v"}, "give event_time"),
        ({"event_time": "t"}, "give allowed_lateness"),
        ({"key": CONTENT}, "would be another key"),
        ({"order_by": []}, "order_by must be"),
        ({"shards": 0}, "shards must be"),
        ({"lifetime": 1}, "lifetime"),
    ],
)
def test_wrong_settings_are_refused_by_name(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_stream(KeepLatest(**{"key": "id", **settings}), [])


def test_in_beam_yaml():
    config = {"key_expr": "fold(id)", "order_by": ["v"], "error_handling": {"output": "bad"}}
    providers = {"KeepLatest": [InlineProvider({"KeepLatest": yaml.KeepLatest})]}
    rows = [beam.Row(id="a", v="10"), beam.Row(id="A", v="9"), beam.Row(id="b", v="")]
    with beam.Pipeline("FnApiRunner") as pipeline:
        transform = YamlTransform(json.dumps({"type": "KeepLatest", "config": config}), providers=providers)
        out = pipeline | beam.Create(rows) | transform
        for name, field, value in [
            ("latest", 1, "10"),
            ("superseded", 1, "9"),
            ("bad", 3, "missing_version"),
        ]:
            values = out[name] | name >> beam.Map(lambda row, at: tuple(row)[at], field)
            assert_that(values, equal_to([value]), label=f"check {name}")
    with pytest.raises(ValueError, match="would be another key"):
        yaml.KeepLatest(content=True)
