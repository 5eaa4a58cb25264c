"""Files as other systems export them: folders, archives, JSON of any shape, and columns that change."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dedup_transforms.formats.archives import zstd
from tests.files.conftest import limited_command, timed, write


def unique_rows(result):
    return pq.read_table(result.folder / "unique.parquet").to_pylist()


def test_times_of_96_bits_come_out_as_they_went_in(dedup):
    # Arrow 16 itself writes a time before 1970 wrongly, unless it is a midnight.
    ends = [{"end": time, "past": [time]} for time in (datetime(9999, 12, 31, 0, 0, 0, 7), datetime(1, 1, 2))]
    fine = pa.table({"end": pa.array([10**18 + 1], pa.timestamp("ns"))})
    for table in (pa.Table.from_pylist(ends), fine):
        for stores in (False, True):
            pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=stores)
            assert pq.read_table(dedup("a.parquet --content").folder / "unique.parquet").equals(table)


def test_a_folder_s_names_are_columns(dedup, refusal):
    for shop in ("007", "a%2Fb"):
        for kind in ("parquet", "csv", "jsonl"):
            os.makedirs(f"{kind}/shop={shop}")
        pq.write_table(pa.table({"n": [1]}), f"parquet/shop={shop}/0.parquet")
        write(f"csv/shop={shop}/0.csv", "n\n1\n")
        write(f"jsonl/shop={shop}/0.jsonl", '{"n": 1}\n')
    write("parquet/_SUCCESS", "done")
    for words in ("--content", "--key shop"):
        assert unique_rows(dedup(f"parquet {words}")) == [{"n": 1, "shop": "007"}, {"n": 1, "shop": "a/b"}]
        assert dedup(f"csv {words}")["unique.csv"] == b"n,shop\n1,007\n1,a/b\n"
    for kind in ("parquet", "csv", "jsonl"):
        assert "different values of 'shop'" in refusal(f"'{kind}/*/*' --content")
        assert dedup(f"'{kind}/*/*' --content --ignore shop").counts == (1, 1, 0, 0)
    assert "name=value folders" in refusal("jsonl --content")


def test_archives_are_read_whole_or_not_at_all(dedup, refusal):
    first, second = timed(("a", 1)) * 9000, timed(("b", 1))
    padded = lzma.compress(first) + bytes(8) + lzma.compress(second) + bytes(4)
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    skipped = b"\x50\x2a\x4d\x18\x01\0\0\0x"
    for data in (padded, skipped + stream.compress(first + second) + stream.flush()):
        assert dedup(write("a", data) + " --key id").counts == (2, 8999, 0, 0)
    for compress in (bz2.compress, lzma.compress, gzip.compress, zstd.compress):
        assert "b is cut off, damaged" in refusal(
            write("b", compress(first) + b"?" + compress(second)[1:]) + " --key id"
        )


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("data", "flags", "lines"),
    [
        ('{"k":"}"}{"k":[2,3]} {"k":"}"}', "--format json", [1]),
        ('{\n "k": "}"\n}\n{\n "k": [2,\n3]\n}\n{\n "k": "}"\n}\n', "--format json", [8]),
        ('[{"k":"}"},{"k":[2,3]}]\n[]\n[{"k":"}"}]', "--format json", [3]),
        ('{"x":{"r":[0]},"r":[{"k":"}"},{"k":[2,3]}],"n":1}\n{"r":\n[{"k":"}"}]}', "--records r", [3]),
        ('{"r":[[0]],"a":{"n":"[","r":[{"k":"}"},{"k":[2,3]}]}}{"a.r":[{"k":"}"}]}', "--records a.r", [1]),
    ],
)
def test_json_of_any_shape(dedup, sizes, chunk_bytes, data, flags, lines):
    sizes(chunk_bytes)
    result = dedup(f"{write('a.json', data)} --content --explain {flags}")
    assert json.loads(result["unique.json"]) == [{"k": "}"}, {"k": [2, 3]}]
    assert [json.loads(line)["line"] for line in result["matches.jsonl"].splitlines()] == lines


def test_json_that_is_misread_names_the_flag(dedup, refusal):
    assert "--format json" in refusal(write("a.json", '{"k":1}{"k":2}') + " --key k")
    assert "--records items" in refusal(write("b.json", '{"items":[{"k":1}]}') + " --key k")
    assert "no array 'item'" in refusal("b.json --key k --records item")
    assert "cut off" in refusal(write("c.json", '{"k":1} {"k":') + " --key k --format json")
    assert dedup(write("d.json", '1 "a b" oops {} 1') + " --content --format json").counts == (3, 1, 0, 1)


@pytest.mark.parametrize("words", ["--key id", "--content", "--key id --time t --allowed-lateness 1h"])
def test_columns_are_matched_by_name(dedup, words):
    write("a.csv", "id,t\r\np,1\r\n")
    write("b.csv", 'T,memo,id\n1,,p\n2,"x,\ny",q\n')
    result = dedup(f"a.csv b.csv {words}")
    assert result["unique.csv"] == b'id,t,memo\r\np,1,\r\nq,2,"x,\ny"\r\n'
    assert "not the inputs byte for byte" in result.said
    pq.write_table(pa.table({"id": ["p"], "t": pa.array([1], pa.int32()), "v": [None]}), "a.parquet")
    pq.write_table(pa.table({"t": [1, 2], "id": ["p", "q"], "v": [None, "x"], "w": [None, 1]}), "b.parquet")
    assert unique_rows(dedup(f"a.parquet b.parquet {words}")) == [
        {"id": "p", "t": 1, "v": None, "w": None},
        {"id": "q", "t": 2, "v": "x", "w": 1},
    ]


def test_schemas_that_can_t_be_unified(refusal):
    pq.write_table(pa.table({"id": [1]}), "a.parquet")
    pq.write_table(pa.table({"id": ["1"]}), "b.parquet")
    assert "b.parquet can't share an output" in refusal("a.parquet b.parquet --key id")


def test_the_summary_says_what_may_surprise(dedup):
    table = write("a.csv", "id,t\np,soon\n")
    first_line = dedup(f"{table} --key id --time t --allowed-lateness 0", status=2).said.splitlines()[0]
    assert first_line.startswith("No record is valid. At a.csv line 2")
    assert "--time-format" in first_line
    assert "clean.csv is a folder" in dedup("a.csv --key id", output="clean.csv").said


def test_more_files_than_may_be_open_are_merged():
    for number in range(150):
        write(f"{number}.jsonl", timed((number, number), (number + 150, number + 150)))
    command = limited_command("NOFILE", 100)
    printed = subprocess.check_output(
        [*command, "*.jsonl", "--key", "id", "--time", "t", "--allowed-lateness", "0"],
    )
    assert printed == timed(*((number, number) for number in range(300)))


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [{"net": value}]])
@pytest.mark.parametrize("names", ["a.parquet b.parquet", "b.parquet a.parquet"])
def test_decimals_are_never_rounded_to_share_a_column(refusal, wrap, names):
    pq.write_table(pa.table({"sum": [wrap(Decimal("1.000000000000000001"))]}), "a.parquet")
    pq.write_table(pa.table({"sum": [wrap(1.0)]}), "b.parquet")
    assert "both decimals and floats" in refusal(f"{names} --content")


def test_columns_of_one_name_can_t_be_matched_once_they_move(dedup, refusal):
    write("a.csv", "id,x,X,,\np,1,2,,\n")
    for header in ("id,X,x,,", "id,n,x,X,"):
        assert "they have moved" in refusal("a.csv " + write("b.csv", f"{header}\nq,1,2,3,\n") + " --key id")
    assert dedup("a.csv " + write("b.csv", "id,x,X,n,,\nq,1,2,3,,\n") + " --key id").counts == (2, 0, 0, 0)


def test_folders_that_would_be_misread(dedup, refusal):
    for shop in "ab":
        os.makedirs(f"t/shop={shop}/day=1")
        write(f"t/shop={shop}/day=1/0.csv", "n\n1\n")
    said = refusal("t/shop=a t/shop=b --content")
    assert ("values of 'shop'" in said, "values of 'day'" in said) == (True, False)
    assert dedup("t --content").counts == (2, 0, 0, 0)
    assert "matches only folders" in refusal("'t/*' --content")
    os.mkdir("t/_delta_log")
    assert "_delta_log says which files count" in refusal("t --content")


@pytest.mark.parametrize("words", ["--key k", "--content --format jsonl"])
def test_a_record_that_goes_on_in_the_next_line_names_the_flag(dedup, words):
    assert "--format json" in dedup(write("a.json", '{"k":1}\n{"k":2,\n"v":3}\n') + f" {words}").said
