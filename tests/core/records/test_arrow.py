"""Arrow's less usual types."""

import random
from datetime import datetime

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dedup_transforms import CONTENT
from dedup_transforms.core.records.arrow_rows import filter_rows, take_rows
from dedup_transforms.core.records.keys import encode_key
from tests.core.records.helpers import read_batch

NOW = 1_800_000_000 * 10**6
VIEW = pa.string_view()
TEXTS = [None if n % 7 == 3 else f'"{n:0100}"' for n in range(500)]


def nested(wrap, kind):
    return pa.array([None if n % 5 == 1 else wrap(text, n) for n, text in enumerate(TEXTS)], kind)


SHARING = {
    "view": pa.array(TEXTS, VIEW),
    "binary view": pa.array(TEXTS, pa.binary_view()),
    "dictionary": pa.array(TEXTS).dictionary_encode(),
    "dictionary of views": pa.DictionaryArray.from_arrays(range(500), pa.array(TEXTS, VIEW)),
    "extension": pa.array(TEXTS, pa.json_(VIEW)),
    "runs": pc.run_end_encode(pa.array(TEXTS)),
    "list": nested(lambda text, n: [text] * (n % 3), pa.list_(VIEW)),
    "lists": nested(lambda text, n: [[text], None] * (n % 2), pa.large_list(pa.list_(VIEW))),
    "list of a dictionary": nested(lambda text, n: [text], pa.list_(pa.dictionary(pa.int16(), pa.string()))),
    "fixed list": nested(lambda text, n: [text, str(n)], pa.list_(VIEW, 2)),
    "map": nested(lambda text, n: [(str(n), text)] * (n % 2), pa.map_(VIEW, VIEW)),
    "struct": nested(lambda text, n: {"a": text, "n": n}, pa.struct({"a": VIEW, "n": pa.int64()})),
}


@pytest.mark.parametrize("name", SHARING)
def test_rows_are_picked_whole_and_travel_light(name):
    batch = pa.record_batch({"a": SHARING[name]}, metadata={"origin": "a test"})[13:]
    rng = random.Random(0)
    for count in [0, 1, 1, 1, 1, 2, 5, 5, 9]:
        positions = np.array(rng.sample(range(len(batch)), count), np.intp)
        piece = take_rows(batch, positions)
        piece.validate(full=True)
        assert piece.schema.equals(batch.schema, check_metadata=True)
        assert piece.to_pylist() == [batch[at : at + 1].to_pylist()[0] for at in positions]
        assert piece.get_total_buffer_size() < 100 + 400 * count


PLAIN = {
    "text": pa.array(TEXTS),
    "nulls": pa.nulls(500),
    "extension of text": pa.array(TEXTS, pa.json_()),
    "list of text": nested(lambda text, n: [text] * (n % 3), pa.list_(pa.string())),
    "map of text": nested(lambda text, n: [(str(n), text)] * (n % 2), pa.map_(pa.string(), pa.string())),
    "list view": nested(lambda text, n: [n] * (n % 3), pa.list_view(pa.int64())),
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1] * 250, "int8"), [pa.array(TEXTS), pa.array(range(500))]
    ),
}


@pytest.mark.parametrize("name", SHARING | PLAIN)
@pytest.mark.parametrize("share", [0.02, 0.9, 1])
def test_a_mask_keeps_its_rows(name, share):
    batch = pa.record_batch({"a": (SHARING | PLAIN)[name]}, metadata={"origin": "a test"})[13:]
    mask = np.random.default_rng(0).random(len(batch)) < share
    piece = filter_rows(batch, mask)
    piece.validate(full=True)
    assert piece.schema.equals(batch.schema, check_metadata=True)
    assert piece.to_pylist() == [row for row, stays in zip(batch.to_pylist(), mask, strict=True) if stays]


@pytest.mark.parametrize(("categories", "ordered"), [(["b", "a", "c"], False), (TEXTS[4:], True)])
def test_categories_stay_whole(categories, ordered):
    column = pa.DictionaryArray.from_arrays([1, 0], categories, ordered=ordered)
    assert take_rows(pa.record_batch({"a": column}), np.array([0]))["a"].dictionary.to_pylist() == categories


def test_a_dictionary_of_views_gives_keys():
    column = pa.DictionaryArray.from_arrays([1, 0], pa.array(["a", "b"], VIEW))
    assert read_batch(pa.record_batch({"a": column}), "a").keys == [b"sb", b"sa"]


@pytest.mark.parametrize("key", ["a", CONTENT])
def test_a_column_name_that_is_there_twice_is_not_guessed_at(key):
    batch = pa.RecordBatch.from_arrays([pa.array([1, 1]), pa.array([1, 2])], ["a", "a"])
    problems = read_batch(batch, key).problems
    assert ["same name" in str(problem) for problem in problems.values()] == [True, True]


@pytest.mark.parametrize(
    ("kind", "encoded"),
    [
        (pa.timestamp("ns"), b"T3e9"),
        (pa.timestamp("ns", "Asia/Tokyo"), b"T3e9"),
        (pa.time64("ns"), b"H3e9"),
        (pa.duration("ns"), b"P3e9"),
    ],
)
def test_nanoseconds_count_at_any_depth(kind, encoded):
    columns = {
        "plain": pa.array([1001], kind),
        "dictionary": pa.array([1001], kind).dictionary_encode(),
        "list.0": pa.array([[1001]], pa.list_(kind)),
        "map.k": pa.array([[("k", 1001)]], pa.map_(pa.string(), kind)),
        "struct.k": pa.array([{"k": 1001}], pa.struct({"k": kind, "other": pa.string()})),
    }
    batch = pa.record_batch({path.split(".")[0]: column for path, column in columns.items()})
    for path in columns:
        assert read_batch(batch, path).keys == [encoded], path


@pytest.mark.parametrize("nanos", [-1001, 1, 1_700_000_000_123_456_789])
def test_nanoseconds_give_the_key_that_pandas_does(nanos):
    for kind, same in [(pa.timestamp("ns"), pandas.Timestamp), (pa.duration("ns"), pandas.Timedelta)]:
        batch = pa.record_batch({"a": pa.array([nanos], kind)})
        assert read_batch(batch, "a").keys == [encode_key(same(nanos))]


def test_the_timezone_applies_to_nanoseconds():
    noon = (datetime(2024, 1, 1, 12) - datetime(1970, 1, 1)).total_seconds()
    batch = pa.record_batch({"t": pa.array([int(noon) * 10**9 + n for n in (0, 1)], pa.timestamp("ns"))})
    reading = read_batch(batch, "t", "t", timezone="+02:00")
    assert reading.rows[:, 2].tolist() == [(noon - 7200) * 10**6] * 2


def test_arrow_nanoseconds_tell_keys_apart():
    batch = pa.record_batch({"t": pa.array([1001, 1002, 1001], pa.timestamp("ns"))})
    for key in ("t", CONTENT):
        reading = read_batch(batch, key, "t")
        assert reading.keys[0] == reading.keys[2] != reading.keys[1]
        assert reading.rows[:, 2].tolist() == [1, 1, 1]


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("key", ["a", CONTENT])
@pytest.mark.parametrize(
    "odd",
    [
        {"t": pa.array([1, 1_700_000_000_000, 2], pa.timestamp("s"))},
        {"t": pa.array([1, 2**63 - 1, 2], pa.timestamp("s"))},
        {"t": pa.array([1, 2**31 - 1, 2], pa.date32())},
        {"a": pa.array([b"a", b"\xff", b"b"]).view(pa.string())},
    ],
)
def test_a_cell_that_python_can_t_hold_spoils_only_its_row(odd, key, zone):
    batch = pa.record_batch({"a": ["a", "b", "c"], "t": [1, 2, 3], **odd})
    reading = read_batch(batch, key, "t", timezone=zone)
    assert list(reading.problems) == [1]


def test_the_order_of_an_arrow_map_does_not_matter():
    maps = pa.array([[("a", 1), ("b", 2)], [("b", 2), ("a", 1)]], pa.map_(pa.string(), pa.int64()))
    first, second = read_batch(pa.record_batch({"m": maps}), CONTENT).keys
    assert first == second
