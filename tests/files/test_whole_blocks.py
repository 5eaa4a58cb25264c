"""Reading a block as a whole must give exactly what reading it a line at a time does."""

import io
import random
import re
from collections import Counter

import numpy as np
import pytest

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.settings import Settings
from dedup_transforms.formats import streams
from dedup_transforms.formats.blocks import ReadOptions
from dedup_transforms.formats.detect import open_reader
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.lines import Lines

NOW = 1_800_000_000 * 10**6
CELLS = [b"a", b"bb", b"7", "é".encode(), "あ".encode(), b" a", b"", b"id", b"t", b"x" * 300]
QUOTED = [b'"a"', b'"a,b"', b'"a""b"', b'""', b'""""', b'" "', b'"id"', b'"t"', b'"x""y"', b'",\t;"']
ODD_CELLS = [b'"', b'a"b', b'"a"b', b' "a"', b'"a\nb"', b"a\rb", b"\xff", b"a\0", b",", "\u3000".encode()]
TIMES = [b"1700000000", b"5", b"007", b"1700000000123", b"19844", b'"12"', b"-3", b"1.5", b"2024-05-01", b""]
VALUES = [
    b'"a"',
    b'"\\u00e9"',
    b'" "',
    b'"\\u0000"',
    b"1",
    b"0.10",
    b"1.00000000000000000001",
    b"{}",
    b"null",
]
ODD_VALUES = [b"NaN", b'"\xff"', b'"\\ud800"', b'"\t"', b"[" * 250 + b"]" * 250, b"9" * 5000, b"", b"\n1"]
ODD_JSON = [
    *(b"", b" ", b"1", b"[]", b"{} ", b" {}", b"{}{}", b"{},{}", b"{}\r{}", b"\xef\xbb\xbf{}", b"{\xff}"),
    # As many values as lines, but not one on each.
    *(b'{"x":"}\n{"}\n{}{}', b'{"x":[{}\n,{}]}\n{}{}', b'{"x":[{}\n{}]}\n{}{}', b'{"id":\n1}{}'),
]


def random_table(rng):
    titles = rng.choice([[b"id", b"t"], [b"t", b"id", b'"x""y"'], [b"x", b"t", b" y", b"id"]])
    mark, pool = rng.choice([b",", b",", b"\t", b";", b", "]), CELLS + rng.choice([[], QUOTED])
    times, odds = rng.sample(TIMES, 2), rng.choice([0, 0.03, 0.2])
    rows = [titles]
    for _ in range(rng.randrange(1, 25)):
        row = [rng.choice(times if title == b"t" else pool) for title in titles]
        if rng.random() < odds:
            spoiled = [rng.choice([cell, *ODD_CELLS[:1], rng.choice(ODD_CELLS), cell]) for cell in row]
            blank = [rng.choice([b"", b" ", b'""', "\u3000".encode()]) for _ in row]
            rows += rng.choice([[spoiled], [spoiled], [blank], [titles], [[]], [row[1:], [*row, b"z"]]])
        rows.append(row)
    return [mark.join(row) for row in rows]


def random_json(rng):
    times, odds = rng.sample([b"5", b"1700000000", b"1.5", b'"7"', b'"2024-05-01"'], 2), rng.choice([0, 0.1])
    pool, lines = VALUES[: rng.choice([3, 4, None])], []
    for _ in range(rng.randrange(1, 25)):
        key, other = (rng.choice(ODD_VALUES if rng.random() < odds / 2 else pool) for _ in range(2))
        record = b'{"id": %b, "x": %b, "t": %b}' % (key, other, rng.choice(times))
        lines.append(rng.choice(ODD_JSON) if rng.random() < odds else record)
    return lines


def shown(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def all_that_is_read(data, settings, options, chunk_bytes, kinds):
    try:
        reader = open_reader("input", io.BufferedReader(io.BytesIO(data)), options, chunk_bytes)
        for block in reader.blocks:
            kinds[type(block.records)] += 1
            fields, layout = block.parse(), reader.layout
            reading = Extractor(settings).read(fields.parsed(settings), NOW)
            yield reading.rows.tolist(), reading.keys, reading.valid.tolist()
            yield repr(reading.problems), block.lines.tolist(), block.size
            columns = [c if isinstance(c, list) else c.tolist() for c in map(fields.column, options.fields)]
            yield shown(columns)
            for position in range(len(fields)):
                try:
                    yield layout.show(block.records, position), shown(fields.record(position))
                except BadRecord as problem:
                    yield repr(problem)
            shuffled = np.array([at for at in range(len(fields)) if at % 4 != 2] + [0])
            yield layout.render(layout.take(block.records, shuffled))
            yield layout.render(layout.join([block.records[1:], block.records[:1]]))
    except FileError as error:
        yield str(error)


@pytest.mark.parametrize(("kind", "make"), [("csv", random_table), ("jsonl", random_json)])
def test_a_whole_block_is_read_as_its_lines_are(kind, make, monkeypatch):
    monkeypatch.setattr("dedup_transforms.formats.delimited.SEARCHED_LINES", 3)  # so that blocks are short
    kinds = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        endings = rng.choice([[b"\n"], [b"\n"], [b"\r\n"], [b"\n", b"\r\n"], [b"\n", b"\n", b"\r"]])
        data = b"".join(line + rng.choice(endings) for line in make(rng))[: rng.choice([None, None, -1])]
        key, whole = rng.choice([("id",), ("id", "t")]), rng.random() < 0.2
        options = ReadOptions(("id", "t"), whole, format=kind)
        settings = Settings.of(key, "t", "1m")
        chunk_bytes = rng.choice([60, 300, 10_000])
        found = list(all_that_is_read(data, settings, options, chunk_bytes, kinds))
        with monkeypatch.context() as slowly:
            slowly.setattr(Lines, "split", lambda data: None)
            assert found == list(all_that_is_read(data, settings, options, chunk_bytes, Counter())), seed
    assert min(kinds[Lines], kinds[np.ndarray]) > 100


@pytest.mark.parametrize("bare_returns", [False, True])
def test_stretches_hold_the_same_lines_however_the_chunks_fall(bare_returns, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 12)
    for seed in range(500):
        rng = random.Random(seed)
        data = b"a" + b"".join(rng.choices([b"a", b"bcdef", b"\n", b"\r", b"\r\n"], [3, 3, 1, 1, 1], k=30))
        text = streams.Text("input", io.BufferedReader(io.BytesIO(data)), "utf-8", rng.randrange(1, 12))
        found = [
            None if type(line) is streams.Overlong else line
            for stretch in text.stretches(bare_returns)
            for line in streams.split_lines(stretch, bare_returns)
        ]
        lines = data.splitlines(keepends=True) if bare_returns else io.BytesIO(data).readlines()
        assert found == [line if len(line) <= 12 else None for line in lines], seed
