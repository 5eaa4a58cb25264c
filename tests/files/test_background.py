"""Work that a second thread does gives the same bytes, and the same errors."""

import gzip
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dedup_transforms.cli.main import main
from tests.files.conftest import contents, limited_command, write

IDS = [f"{serial * 7919 % 50_000:040}" for serial in range(60_000)]


@pytest.fixture(autouse=True)
def _inputs(_in_scratch_folder):
    table = pa.table({"id": IDS})
    pq.write_table(table, "in.parquet", row_group_size=20_000, compression="none", use_dictionary=False)
    Path("in.csv").write_text("\n".join(["id", *IDS, ""]))


def test_parquet_is_the_same_in_a_folder_as_on_standard_output(capfdbinary, monkeypatch):
    monkeypatch.setattr("dedup_transforms.formats.parquet._ROW_GROUP_BYTES", 500_000)
    assert main(["files", "in.parquet", "--key", "id"]) == 0
    printed = capfdbinary.readouterr().out
    assert main(["files", "in.parquet", "--key", "id", "--output", "out"]) == 0
    written = contents("out")
    assert written["unique.parquet"] == printed
    assert not [name for name in written if name.endswith((".new", ".partial"))]
    assert pq.ParquetFile("out/unique.parquet").num_row_groups > 2
    assert pq.read_table("out/unique.parquet")["id"].to_pylist() == IDS[:50_000]


def test_damage_that_is_read_ahead_is_named_in_its_turn(refusal):
    start = pq.ParquetFile("in.parquet").metadata.row_group(2).column(0).data_page_offset
    with open("in.parquet", "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 64)
    assert "in.parquet is damaged after row 40000" in refusal("in.parquet --key id")


def test_an_archive_that_is_read_ahead_is_read_to_its_end(dedup, refusal, sizes):
    sizes(256 << 10)
    packed = gzip.compress(Path("in.csv").read_bytes(), 0)
    assert dedup(write("a.csv.gz", packed) + " --key id").counts == (50_000, 10_000, 0, 0)
    assert "b.csv.gz is cut off" in refusal(write("b.csv.gz", packed[:-9]) + " --key id")


def test_large_and_small_writes_keep_their_order(dedup):
    assert dedup("in.csv --key id")["unique.csv"].decode().split() == ["id", *IDS[:50_000]]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_a_large_write_that_fails_is_one_line_and_nothing_is_published(name):
    result = subprocess.run(
        [*limited_command("FSIZE", 1_500_000), name, "--key", "id", "--output", "out"],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "can't be written: File too large" in result.stderr
    assert all(name.endswith(".partial") for name in contents("out"))
