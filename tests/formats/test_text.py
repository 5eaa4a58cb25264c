"""What is text, and where its records end."""

import csv
import gzip
import io
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather, orc

from tests.files.conftest import write

TRACE = 'id\tlog\n1\t"Timeout\n\tat pay()\n\n\tat main()"\n2\t"two\nlines"\n1\t"Again\n\tat pay()"\n'
STRAYS = 'id\tname\n1\t"Big screen\n2\tCable\n\n2\tCable\n3\tScreen 27"\n'


def test_archives_and_databases_are_refused_whatever_the_flags(refusal):
    write("a.csv", "id\n1\n")
    for name, mode in {"tar": "w", "tar.gz": "w:gz"}.items():
        with tarfile.open(name, mode) as archive:
            archive.add("a.csv")
    with zipfile.ZipFile("zip", "w") as archive:
        archive.write("a.csv")
    with closing(sqlite3.connect("sqlite")) as database:
        database.execute("create table t (id)")
    write("lz4", pa.compress(b"id\n1\n", "lz4", asbytes=True))
    write("gz.gz", gzip.compress(gzip.compress(b"id\n1\n")))
    for name in ("tar", "tar.gz", "zip", "sqlite", "lz4", "gz.gz"):
        for words in ("--content", "--key id --format csv", "--content --encoding cp1252"):
            assert f"is a {name.removesuffix('.gz')} file" in refusal(f"{name} {words}")


def test_other_binary_files_are_refused(refusal):
    table = pa.table({"id": ["text"] * 5000})
    orc.write_table(table, "a")
    orc.write_table(table, "b", compression="zlib")
    feather.write_feather(table, "c")
    with pa.ipc.new_stream("d", table.schema) as stream:
        stream.write_table(table)
    write("e", "one\ntwo\n".encode("utf-16-le"))
    for name in "abcde":
        assert "not UTF-8 text" in refusal(f"{name} --content")


@pytest.mark.parametrize(
    "start",
    [
        *(b"ORCID", b"BMI gr\xf6\xdfe", b"SQLite error", b"%PDF made", b"LZIP code", b"x" * 256 + b"mustard"),
        *(b"MZ-1 has a stray zero \0", b"\0" * 600 + b"after a rotation", b"\x1b[31mcoloured", b"a\x01b"),
    ],
)
def test_text_that_starts_like_a_binary_file_is_read(dedup, start):
    assert dedup(write("a.log", start + b"\nline\nline\n") + " --content").counts == (2, 1, 0, 0)


@pytest.mark.parametrize("before", ["", "[\n", "INFO received ", "INFO started\n" * 20])
def test_pretty_json_in_a_log_is_refused(dedup, refusal, sizes, before):
    sizes(100)
    write("a.log", before + '{\n  "id": 1\n}\n{\n  "id": 2\n}\n')
    assert "--format json" in refusal("a.log --content")
    assert dedup("a.log --content --format log").summary["duplicates"]


@pytest.mark.parametrize("chunk_bytes", [3, 1000])
def test_a_quoted_tsv_cell_has_several_lines(dedup, sizes, chunk_bytes):
    sizes(chunk_bytes)
    result = dedup(write("a.tsv", TRACE) + " --key id")
    assert (result.counts, result["duplicates.tsv"]) == ((2, 1, 0, 0), b'id\tlog\n1\t"Again\n\tat pay()"\n')
    assert dedup("a.tsv --content").counts == (3, 0, 0, 0)


@pytest.mark.parametrize("words", ["--key id", "--content"])
def test_quotes_around_whole_rows_are_never_guessed(dedup, refusal, words):
    said = refusal(write("a.tsv", STRAYS) + f" {words}")
    assert ("lines 2 to 6" in said, "--no-quotes" in said) == (True, True)
    assert dedup(f"a.tsv {words} --no-quotes").counts == (3, 1, 0, 0)
    assert dedup(f"a.tsv {words} --quotes").counts == (1, 0, 0, 0)


def test_with_no_quotes_a_quote_is_a_character(dedup):
    write("a.tsv", 'id\t"size\n"p"\t1\np\t"2\n')
    assert dedup("a.tsv --key id --no-quotes")["unique.tsv"] == Path("a.tsv").read_bytes()
    write("b.tsv", 'id\tnote\n"p"\t5"\nq\t"\n')
    unique = dedup("a.tsv b.tsv --key id --no-quotes")["unique.tsv"].decode()
    assert list(csv.reader(io.StringIO(unique), delimiter="\t", quoting=csv.QUOTE_NONE))[-1] == ["q", "", '"']
    assert "--no-quotes" in dedup(write("c.tsv", 'id\tv\n1\t"open\n2\tx\n') + " --key id").invalid[0]["msg"]


def test_a_state_holds_to_no_quotes(dedup, refusal):
    dedup(write("a.tsv", STRAYS) + " --key id --no-quotes --state keys")
    assert "--no-quotes" in refusal(write("b.tsv", STRAYS) + " --key id --state keys")
    assert dedup("b.tsv --key id --no-quotes --state keys").counts == (0, 4, 0, 0)
