"""A DataFrame where records or Arrow are expected is met with what to give in its place."""

import subprocess
import sys

import apache_beam as beam
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.dataframe.convert import to_dataframe, to_pcollection
from apache_beam.testing.util import assert_that, equal_to

from dedup_transforms import CONTENT, ContentDeduplicator, DeduplicateBatches, DeduplicateEvents, Expression

FRAME = pd.DataFrame({"id": ["a", "b", "a"]})
ADVICE = 'give its rows, as df.to_dict("records") does, or give DeduplicateBatches Arrow tables'


def ids_of(tables):
    return tables | beam.FlatMap(lambda table: table["id"].to_pylist())


def test_a_frame_that_is_an_element_is_invalid_whole_and_says_what_to_give():
    keys = ["id", "other", 0, ["id", "other"], CONTENT, Expression("id"), lambda record: record["id"]]
    transforms = [*map(DeduplicateEvents, keys), DeduplicateEvents(len, "time"), DeduplicateBatches("id")]
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        frames = pipeline | beam.Impulse() | beam.Map(lambda _: FRAME)
        invalid = [(frames | str(at) >> each).invalid for at, each in enumerate(transforms)] | beam.Flatten()
        found = invalid | beam.Map(lambda row: (row.element.equals(FRAME), ADVICE in row.msg))
        assert_that(found, equal_to([(True, True)] * len(transforms)))


def test_a_function_may_still_take_a_whole_frame_as_one_record():
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        frames = pipeline | beam.Impulse() | beam.FlatMap(lambda _: [FRAME, FRAME, FRAME[:1]])
        out = frames | DeduplicateEvents(lambda frame: frame.to_csv())
        assert_that(out.unique | beam.Map(len), equal_to([3, 1]))


def test_the_advice_works():
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        frame = to_dataframe(pipeline | beam.Create([beam.Row(id=key) for key in "aba"]))
        rows = to_pcollection(frame) | DeduplicateEvents("id")
        tables = (
            to_pcollection(frame, yield_elements="pandas") | beam.Map(pa.table) | DeduplicateBatches("id")
        )
        assert_that(rows.unique | beam.Map(lambda row: row.id), equal_to(["a", "b"]), label="rows")
        assert_that(ids_of(tables.unique), equal_to(["a", "b"]), label="tables")


def test_a_frame_is_no_message():
    with pytest.raises(TypeError, match="a pandas DataFrame holds many records"):
        ContentDeduplicator("1m").is_new(FRAME)


def test_pandas_is_not_imported_to_read_records_or_arrow():
    program = """
import sys, numpy, pyarrow as pa
from dedup_transforms.core.records import arrow_rows, frames
from tests.core.records.helpers import read_batch
ids = pa.Array.from_buffers(pa.int64(), 2, [None, pa.py_buffer(numpy.arange(2))])
batch = arrow_rows.take_rows(pa.RecordBatch.from_arrays([ids], ["id"]), numpy.array([1]))
print(read_batch(batch, "id").keys, frames.frame_advice(batch))
print("pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[b'i1'] None\nFalse\n"
