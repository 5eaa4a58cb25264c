import bz2
import codecs
import datetime
import decimal
import gzip
import io
import json
import lzma
import os
import subprocess
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.localfilesystem import LocalFileSystem

from dedup_transforms.formats.streams import MAX_RECORD_BYTES
from tests.conftest import missing
from tests.files.conftest import COMMAND, RUNNERS, jsonl, timed, write

BY_TIME = "--key id --time t --allowed-lateness 5s"
TABLE = "id,t,note\na,10,x\nb,20,y\na,20,x\nc,1,z\nb,20,y\n"
TABLE_COUNTS = (3, 1, 1, 0)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}

TABLE_FORMS = {
    "semicolons": TABLE.replace(",", ";").replace("x", "1,5"),
    "tabs": TABLE.replace(",", "\t").replace("x", '"so" she said, twice'),
    "bars": TABLE.replace(",", "|"),
    "mark": "\ufeff" + TABLE,
    "mark and quotes": "\ufeff" + TABLE.replace("id,", '"id",'),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "doubled cr": TABLE.replace("\n", "\r\r\n"),
    "no last newline": TABLE[:-1],
    "empty rows": "\n" + TABLE.replace("\n", "\n\n,,\n  \n"),
    "title": "Payments, March\n\n" + TABLE,
    "padded title": "Payments,,\n,,\n" + TABLE,
    "sep line": "sep=;\n" + TABLE.replace(",", ";"),
    "line breaks in cells": TABLE.replace("x", '"one\n\ntwo, ""2"""').replace("note", '"the\nnote"'),
    "header case and spaces": TABLE.replace("id,t,note", " ID ,T\xa0,Note"),
    "spaces after commas": TABLE.replace(",", ", ").replace("x", '"p,q"'),
    "trailing separators": TABLE.replace("\n", ",,\n"),
    "trailing separators in rows": TABLE.replace("\n", ",\n").replace("note,", "note"),
    "empty last cells left out": TABLE.replace(",y", ""),
    "an index column": "".join(f"{at or ''},{row}\n" for at, row in enumerate(TABLE.splitlines())),
}


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("chunk_bytes", [3, 1000])
def test_a_table_as_people_save_it(dedup, sizes, form, chunk_bytes):
    sizes(chunk_bytes)
    write("a.csv", TABLE_FORMS[form])
    assert dedup(f"a.csv {BY_TIME}").counts == TABLE_COUNTS
    assert dedup("a.csv --content").counts == ((5, 0, 0, 0) if "index" in form else (4, 1, 0, 0))


def test_a_title_is_reported_and_a_mark_is_kept(dedup):
    write("a.csv", "\ufeffReport\nid,v\n1,2")
    result = dedup("a.csv --key id")
    assert result["unique.csv"] == "\ufeffid,v\n1,2\n".encode()
    assert "the header is on line 2" in result.said


def test_a_row_of_data_is_not_taken_for_the_header(dedup, refusal):
    write("a.csv", "id,v\n7,new\n1,old\n")
    assert "--no-header" in refusal("a.csv --key 1")
    assert "no column 'new'" in refusal("a.csv --key new")
    assert dedup(write("b.csv", "Exported by,ops\n\nid,v\n1,2\n") + " --key id").counts == (1, 0, 0, 0)


def test_no_header_one_column_and_a_given_delimiter(dedup, refusal):
    write("a.csv", TABLE.partition("\n")[2])
    result = dedup("a.csv --no-header --key 1 --time 2 --allowed-lateness 5")
    assert (result.counts, result["late.csv"]) == (TABLE_COUNTS, b"c,1,z\n")
    assert "they are 1 to 3" in refusal("a.csv --no-header --key 0")
    assert dedup(
        f"{write('b.csv', 'id' + chr(10) + 'a;b' + chr(10) + 'c' + chr(10) + 'c')} --key id"
    ).counts == (2, 1, 0, 0)
    assert dedup(f"{write('c.txt', TABLE.replace(',', ':'))} {BY_TIME} --delimiter :").counts == TABLE_COUNTS


@pytest.mark.parametrize("chunk_bytes", [2, 1000])
def test_a_bad_row_costs_one_line(dedup, sizes, chunk_bytes):
    sizes(chunk_bytes)
    rows = [
        "id,v,w",
        'a,"open,1',
        "b,1,1",
        'c,"two',
        'lines",1',
        "d,1,1,1",
        "junk",
        "id,v,w",
        'e,"open',
        "f,1,1",
        "g,1",
    ]
    result = dedup(f"{write('a.csv', chr(10).join(rows))} --key id")
    assert result["unique.csv"] == b'id,v,w\nb,1,1\nc,"two\nlines",1\nf,1,1\n'
    assert [(row["line"], row["raw"]) for row in result.invalid] == [
        (n, rows[n - 1]) for n in (2, 6, 7, 8, 9, 11)
    ]


def test_columns_that_cant_be_told_apart_are_refused(dedup, refusal):
    write("a.csv", "id,v,v,ID\n1,2,3,4\n1,3,3,5\n")
    assert "2 columns named 'v'" in refusal("a.csv --key v")
    assert dedup("a.csv --key ID").counts == dedup("a.csv --content --ignore ID").counts == (2, 0, 0, 0)


def test_tables_share_an_output_only_with_one_separator(dedup, refusal):
    write("a.csv", "id,v\n1,2")
    write("b.csv", "")
    write("c.csv", "ID, V\n1,2\n3,4\n")
    assert dedup("'?.csv' --content")["unique.csv"] == b"id,v\n1,2\n3,4\n"
    assert "d.csv is a table" in refusal(f"a.csv {write('d.csv', 'v;id')} --key id")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.log", "a"])
def test_an_empty_input(dedup, name):
    assert dedup(f"{write(name, '')} --content", "--runner FnApiRunner").counts == (0, 0, 0, 0)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "shift_jis", "utf-8-sig"])
def test_encodings_are_written_back(dedup, sizes, encoding):
    sizes(5)
    write("a.csv", "§id,v\r\n§,1\r\n§,2\r\n°,3\r\n".encode(encoding))
    result = dedup(f"a.csv --key §id --encoding {encoding}")
    assert result["unique.csv"] == "§id,v\r\n§,1\r\n°,3\r\n".encode(encoding)
    assert result["late.csv"] == "§id,v\r\n".encode(encoding)


def test_text_in_another_encoding_than_was_given(dedup, refusal):
    assert (
        dedup(f"{write('a.csv', b'id' + bytes([10, 233, 10, 232, 10, 233]))} --key id")["unique.csv"]
        == b"id\n\xe9\n\xe8\n"
    )
    write("a.jsonl", b'{"id": 1, "v": "\xe9"}\n{"id": 2}\n')
    assert "--encoding" in dedup("a.jsonl --key id").invalid[0]["msg"]
    assert "--encoding utf-16" in refusal(f"{write('b.csv', TABLE.encode('utf-16'))} --key id")
    assert "not utf-16" in refusal(
        f"{write('c.csv', TABLE.encode('utf-16')[:-1])} --key id --encoding utf-16"
    )


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives_whole_and_cut_off(dedup, refusal, suffix):
    compress = COMPRESSORS[suffix]
    whole = compress(TABLE[:20].encode()) + compress(TABLE[20:].encode())
    assert dedup(f"{write('a.csv' + suffix, whole)} {BY_TIME}")["late.csv"] == b"id,t,note\nc,1,z\n"
    for length in (0, 3, 15, len(whole) - 10, len(whole) - 1):
        assert "cut off" in refusal(f"{write('b.csv' + suffix, whole[:length])} {BY_TIME}")
    piped = subprocess.run([*COMMAND, "-", "--key", "id"], input=whole, capture_output=True, check=True)
    assert piped.stdout == b"id,t,note\na,10,x\nb,20,y\nc,1,z\n"


ODD_LINES = [
    (b'{"id": "a", "v": NaN}', True),
    (b'{"id": "b", "v": "\\ud800", "w": 1e999}', True),
    (b'{"\\u0069d": "c"}', True),
    (b'\xef\xbb\xbf{"id": "d"}', True),
    (b' {"id": null, "id": "e"} \r', True),
    (b'{"id": "f", "v": "' + b"[" * 500 + b'\\""}', True),
    (b'{"id": "g", "v": ' + b"[" * 199 + b"]" * 199 + b"}", True),
    (b'{"id": "h", "v": ' + b"[" * 200 + b"]" * 200 + b"}", False),
    (b'{"id": "i", "v": ' + b"[" * 100_000 + b"}", False),
    (b'{"id": "j", "v": "\xff"}', False),
    (b'{"id": "k", "v": "\x01"}', False),
    (b'{"id": "l", "v": 01}', False),
    (b'{"id": "m"} {"id": "n"}', False),
    (b'{"id": "o",', False),
    (b'{"id": ' + b"1" * 5000 + b"}", False),
]


@pytest.mark.parametrize("words", ["--key id", "--content"])
@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
def test_odd_json_is_judged_alike_alone_and_in_company(dedup, sizes, words, chunk_bytes):
    sizes(chunk_bytes)
    write("a.jsonl", codecs.BOM_UTF8 + b'{"id": 0}\n\n' + b"\n".join(line for line, _ in ODD_LINES))
    result = dedup(f"a.jsonl {words}")
    assert result["unique.jsonl"] == b'{"id": 0}\n' + b"".join(
        line + b"\n" for line, good in ODD_LINES if good
    )
    bad = [(number, line) for number, (line, good) in enumerate(ODD_LINES, 3) if not good]
    assert [(row["line"], row["raw"].encode(errors="surrogateescape")) for row in result.invalid] == bad


@pytest.mark.parametrize("field", ["a.b", "a.c.0", 'q"', "x.y"])
def test_json_fields_by_path(dedup, field):
    write("a.jsonl", jsonl(*({"a": {"b": n, "c": [n]}, 'q"': n, "x.y": n} for n in (1, 2, 1))))
    assert dedup(f"a.jsonl --key '{field}'").counts == (2, 1, 0, 0)


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_a_json_array_comes_out_as_one(dedup, sizes, chunk_bytes):
    sizes(chunk_bytes)
    write(
        "a.json",
        '\ufeff [\r\n {"id": "\\\\", "v": ["],\\""]},\n\n{"id": "\\\\"}, {"id": oops},\n{"id":\n2}]\n',
    )
    result = dedup("a.json --key id")
    assert result["unique.json"] == b'[\n{"id": "\\\\", "v": ["],\\""]},\n{"id":\n2}\n]\n'
    assert (json.loads(result["duplicates.json"]), json.loads(result["late.json"])) == ([{"id": "\\"}], [])
    assert [(row["line"], row["raw"]) for row in result.invalid] == [(4, '{"id": oops}')]


@pytest.mark.parametrize("data", ['{"id": 1}\r{"id": 1}\r', '[\n {"id": 1},\n {"id": 1}\n]'])
def test_json_lines_that_are_not_quite(dedup, data):
    assert dedup(f"{write('a.jsonl', data)} --key id").counts == (1, 1, 0, 0)


def test_a_broken_json_array_is_an_error(dedup, refusal):
    assert "cut off" in refusal(write("a.json", '[{"id": 1}, {"id": 2}') + " --key id")
    assert "--format jsonl" in refusal(write("b.json", "[1]\n[1]\n") + " --content")
    assert dedup("b.json --key 0 --format jsonl").counts == (1, 1, 0, 0)


@pytest.mark.parametrize("data", [TABLE, timed(("a", 1)), '[{"id": 1}]'])
@pytest.mark.parametrize("name", ["export", "export.txt"])
def test_a_name_that_does_not_tell(dedup, name, data):
    assert dedup(f"{write(name, data)} --key id").summary["invalid"] == 0


LOG = b"""boot: 10:00:01 id=1 started\r
boot: 10:00:02 id=1 started
   at a stack frame \xff

boot: 10:00:01 id=1 started
BOOT: 10:00:01 id=1 started
"""


def test_logs(dedup, refusal):
    write("a.log.1", LOG)
    pattern = "--pattern '(?P<at>\\d\\d:\\S+) id=(?P<id>\\d+)'"
    assert dedup("a.log.1 --content")["duplicates.log"] == b"boot: 10:00:01 id=1 started\n"
    assert dedup(f"a.log.1 --content {pattern}").counts == (3, 1, 0, 1)
    assert dedup(f"a.log.1 --content {pattern} --ignore at").counts == (2, 2, 0, 1)
    result = dedup(f"a.log.1 {pattern} --key id --time at --time-format %H:%M:%S --allowed-lateness 0")
    assert (result.counts, result.invalid[0]["line"]) == ((1, 1, 2, 1), 3)
    assert "(?P<user>...)" in refusal(f"a.log.1 {pattern} --key user")


@pytest.mark.parametrize(
    ("name", "head", "record"), [("a.jsonl", b"", b'{"id": "%b"}\n'), ("a.csv", b"id\n", b"%b\n")]
)
def test_a_record_past_the_limit_is_invalid_in_bounded_memory(dedup, name, head, record):
    with open(name, "wb") as file:
        file.write(head + record % b"a")
        file.seek(5 * MAX_RECORD_BYTES, os.SEEK_CUR)
        file.write(b"\n" + record % b"b" + record % b"a")
    tracemalloc.start()
    result = dedup(f"{name} --key id")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.counts == (2, 1, 0, 1)
    assert (result.invalid[0]["line"], "32 MiB" in result.said) == (2 + bool(head), True)
    assert peak < 2 * MAX_RECORD_BYTES
    assert dedup(f"{write(name, head + record % (b'x' * 3_000_000))} --key id").counts == (1, 0, 0, 0)


def test_an_array_element_past_the_limit_is_an_error(refusal):
    assert "32 MiB" in refusal(write("a.json", b'["' + b"x" * (MAX_RECORD_BYTES + 9)) + " --content")


def parquet_table():
    columns = {
        "id": pa.array([2**63 + 1, 2**63, 2**63 + 1, None], pa.uint64()),
        "t": pa.array([10**18 + 1] * 4, pa.timestamp("ns", "Europe/Paris")),
        "kind": pa.array(["a", "b", "a", "c"]).dictionary_encode(),
        "price": [decimal.Decimal("1.10")] * 4,
        "user": [{"name": name, "born": datetime.date(2000, 1, 1)} for name in "abab"],
    }
    return pa.table(columns, metadata={"origin": "a test"})


@pytest.mark.parametrize("runner", RUNNERS)
def test_parquet_is_written_back_with_its_schema(dedup, runner):
    pq.write_table(parquet_table(), "a.parquet", row_group_size=1)
    source = pq.read_table("a.parquet")
    result = dedup(f"a.parquet a.parquet {BY_TIME}", runner)
    assert result.counts == (2, 4, 0, 2)
    for name, kinds in {"unique": ["a", "b"], "late": []}.items():
        table = pq.read_table(result.folder / f"{name}.parquet")
        assert table.schema.equals(source.schema, check_metadata=True)
        assert table["kind"].to_pylist() == kinds
    assert (result.invalid[0]["line"], json.loads(result.invalid[0]["raw"])["kind"]) == (4, "c")


def test_parquet_by_path_by_content_and_to_standard_output(dedup, refusal):
    pq.write_table(parquet_table(), "a")
    assert dedup("a --key user.name").counts == dedup("a --similar user.name").counts == (2, 2, 0, 0)
    assert dedup("a --content").counts == (3, 1, 0, 0)
    assert "no column 'user.age'" in refusal("a --key user.age")
    assert "cut off" in refusal(write("b.parquet", Path("a").read_bytes()[:-9]) + " --key id")
    printed = subprocess.check_output([*COMMAND, "a", "--key", "kind", "--runner", "inline"])
    assert pq.read_table(io.BytesIO(printed))["kind"].to_pylist() == ["a", "b", "c"]


def test_parquet_with_view_types(dedup):
    if int(pa.__version__.split(".")[0]) < 21:
        missing("this Arrow has no views in Parquet")
    view = pa.string_view()
    columns = {"id": pa.array(["a", "b", "a"], view), "tags": pa.array([["x"]] * 3, pa.list_(view))}
    columns["map"] = pa.array([[("k", "v" * 20)], None, []], pa.map_(view, view))
    columns["pair"] = pa.array([["x", "y"]] * 3, pa.list_(view, 2))
    columns["json"] = pa.array(["1"] * 3, pa.json_(view))
    pq.write_table(pa.table(columns), "a.parquet")
    unique = pq.read_table(dedup("a.parquet --key id").folder / "unique.parquet")
    assert unique.equals(pq.read_table("a.parquet").slice(0, 2))


def test_a_parquet_key_may_be_in_a_map_or_a_list(dedup, refusal):
    maps = pa.array([[("k", n)] for n in (1, 2, 1)], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"m": maps, "s": [{"l": [n], "n": n} for n in (1, 2, 1)]}), "a.parquet")
    assert dedup("a.parquet --key m.k").counts == dedup("a.parquet --key s.l.0").counts == (2, 1, 0, 0)
    assert "no column 's.x'" in refusal("a.parquet --key s.x")


class ShelfFileSystem(LocalFileSystem):
    """One of Beam's file systems, as a plugin adds it: shelf://NAME is NAME in the working folder."""

    @classmethod
    def scheme(cls):
        return "shelf"

    def _list(self, dir_or_prefix):
        for found in super()._list("."):
            found.path = "shelf://" + os.path.basename(found.path)
            yield found

    def exists(self, path):
        return super().exists(path.removeprefix("shelf://"))

    def metadata(self, path):
        found = super().metadata(path.removeprefix("shelf://"))
        found.path = path
        return found

    def size(self, path):
        return super().size(path.removeprefix("shelf://"))

    def _url_dirname(self, url_or_path):
        return "shelf://"

    def open(self, path, mime_type="application/octet-stream", compression_type=CompressionTypes.AUTO):
        return super().open(path.removeprefix("shelf://"), mime_type, compression_type)


def test_beams_file_systems(dedup, refusal):
    write("a.csv.gz", gzip.compress(TABLE.encode()))
    write("b.csv.gz", gzip.compress(TABLE.encode()))
    assert dedup("'shelf://*.csv.gz' --key id --state keys").counts == (3, 7, 0, 0)
    assert "no such file" in refusal("shelf://gone.csv --key id")
    assert "nowhere://a.csv" in refusal("nowhere://a.csv --key id")


def test_an_ambiguous_separator_or_header_is_never_guessed(dedup, refusal):
    ids = write("ids.csv", "auth0|111,10\nauth0|222,20\nauth0|333,30\n")
    assert "'|' or ',': give --delimiter" in refusal(f"{ids} --no-header --key 1")
    assert dedup(f"{ids} --no-header --key 1 --delimiter ,").counts == (3, 0, 0, 0)
    names = write("names.tsv", "Smith, J, Jr\t1\nSmith, K, Sr\t2\n")
    assert dedup(f"{names} --no-header --key 1").counts == (2, 0, 0, 0)
    for table in ("id,amt,\n1,10,x\n2,20,y\n1,10,x\n", "id,amt\n1,10\n3,30,x\n4,40,y\n5,50,z\n"):
        assert "the header could be line" in refusal(write("a.csv", table) + " --content")


def test_files_of_another_kind_are_named(dedup, refusal):
    assert "--records FIELD" in refusal(write("a.json", '{\n "data": [\n  {"id": 1}\n ]\n}\n') + " --key id")
    assert "holds Parquet" in refusal(write("a.gz", gzip.compress(b"PAR1\x15\x04")) + " --content")
    assert "unpacked first" in refusal(write("a.parquet.gz", gzip.compress(b"PAR1\x15\x04")) + " --content")
    assert "check --encoding" in refusal(write("a.log", "café\n") + " --content --encoding ascii")
    assert "--format log" in dedup(write("mixed", '{"msg": "start"}\nplain\n') + " --content").said


@pytest.mark.parametrize(
    ("times", "remedy"),
    [
        (("20241023", "20241024"), "--time-format %Y%m%d"),
        (("202405011159", "202405011359"), "--time-format %Y%m%d%H%M"),
        (("45588.5", "45589.5"), "--time-unit excel"),
    ],
)
def test_dates_that_look_like_seconds_merge_no_records(dedup, times, remedy):
    words = write("a.csv", "id,t\na,{}\na,{}\n".format(*times)) + " --key id --time t --allowed-lateness 1d"
    assert remedy in dedup(f"{words} --lifetime 1h", status=2).said
    assert dedup(f"{words} --lifetime 1h {remedy}").counts == (2, 0, 0, 0)


def test_go_s_spelling_of_a_time(dedup):
    table = write("a.csv", "id,t\na,2024-10-23 18:47:29 +0000 UTC\n")
    assert (
        dedup(f"{table} --key id --time t --allowed-lateness 1d").summary["latest_time"]
        == "2024-10-23T18:47:29Z"
    )
