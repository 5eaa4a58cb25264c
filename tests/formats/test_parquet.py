from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dedup_transforms.formats.blocks import ReadOptions
from dedup_transforms.formats.detect import open_reader
from tests.files.conftest import write

FAR = {
    "micros": pa.array([2**62, 2**62 + 1, 2**62, 0, None], pa.timestamp("us")),
    "zoned millis": pa.array([2**63 - 1, -(2**62), 2**63 - 1, 0, None], pa.timestamp("ms", "Asia/Tokyo")),
    "days": pa.array([3_000_000, 3_000_001, 3_000_000, 0, None], pa.date32()),
}
NESTINGS = {
    "flat": lambda cells: cells,
    "struct": lambda cells: pa.StructArray.from_arrays([cells, pa.repeat("x", len(cells))], ["at", "note"]),
    "list": lambda cells: pa.ListArray.from_arrays(range(len(cells) + 1), cells),
    "map": lambda cells: pa.MapArray.from_arrays(range(len(cells) + 1), pa.repeat("k", len(cells)), cells),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("kind", FAR)
def test_times_past_9999_are_values_like_any_other(dedup, kind, nesting):
    pq.write_table(pa.table({"until": NESTINGS[nesting](FAR[kind])}), "a.parquet")
    result = dedup("a.parquet --content")
    assert result.counts == (4, 1, 0, 0)
    assert pq.read_table(result.folder / "duplicates.parquet").equals(pq.read_table("a.parquet")[:1])


@pytest.mark.parametrize("kind", FAR)
def test_a_time_past_9999_is_a_key_but_no_event_time(dedup, kind):
    pq.write_table(pa.table({"id": list("abc"), "until": FAR[kind][:3]}), "a.parquet")
    assert dedup("a.parquet --key until").counts == (2, 1, 0, 0)
    pq.write_table(pa.table({"id": list("abcd"), "until": FAR[kind][:4]}), "a.parquet")
    result = dedup("a.parquet --key id --time until --allowed-lateness 1h")
    assert result.summary["invalid_by_reason"] == {"bad_time": 3}


def test_a_changed_byte_fails_its_page_s_checksum(dedup, refusal):
    table = pa.table({"id": ["pay-1", "pay-2"]})
    pq.write_table(table, "a.parquet", compression="none", write_page_checksum=True, write_statistics=False)
    assert dedup("a.parquet --key id").counts == (2, 0, 0, 0)
    write("b.parquet", Path("a.parquet").read_bytes().replace(b"pay-2", b"pay-1"))
    assert "checksum" in refusal("b.parquet --key id")


LONG = "x" * 20_000
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
WIDE = {
    "text": (LONG, pa.string(), {}),
    "large text": (LONG, pa.large_string(), {}),
    "changes": (LONG, pa.string(), DELTA),
    "fixed": (LONG.encode(), pa.binary(len(LONG)), {}),
    "member": ({"n": 1, "v": LONG}, None, {}),
    "texts": ([LONG[:200]] * 100, None, {}),
    "numbers": ([0] * 2500, None, {}),
    "map": ([("k", LONG)], pa.map_(pa.string(), pa.string()), {}),
}


@pytest.mark.parametrize("form", WIDE)
def test_batches_are_bounded_by_their_decoded_size(form):
    value, kind, settings = WIDE[form]
    rows = [value] * 300 if settings else [None] * 50 + [value] * 250
    table = pa.table({"wide": pa.array(rows, kind)})
    pq.write_table(table, "a.parquet", **settings)
    with open("a.parquet", "rb") as raw:
        blocks = list(open_reader("a.parquet", raw, ReadOptions(), 64 << 10).blocks)
    assert pa.Table.from_batches(block.records for block in blocks).equals(table)
    assert 0.2 * 2**20 < max(block.size for block in blocks) < 1.5 * 2**20
