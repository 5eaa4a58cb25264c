"""Text that is left in its buffer must read as the same text in a list does."""

import random

import numpy as np
import pyarrow as pa

from dedup_transforms.core.records.reading import KeyReader
from dedup_transforms.core.records.spans import Spans
from tests.core.records.helpers import read_batch

POOLS = [
    ["", "a", "bb", " ", " a", "é", "あ", "\u3000\x1c", "a\0b"],
    ["a\0", "\0", "x" * 300, "a"],
    ["0", "007", "1700000000123", str(2**63 - 1)],
    ["1", str(2**63), "9" * 19, "1" * 20, "", "-1", "1:", "/1", "٣"],
]


def test_spans_agree_with_python():
    for seed in range(600):
        rng = random.Random(seed)
        texts = rng.choices(rng.choice(POOLS), k=rng.randrange(1, 5))
        data, bounds = b"", []
        for text in texts:
            data += rng.choice([b"", b"9", b" "])
            bounds.append((len(data), len(data := data + text.encode())))
        spans = Spans(np.frombuffer(data, np.uint8), *np.array(bounds).T)
        assert spans.tolist() == texts
        assert spans.encoded(b"s") == [b"s" + text.encode() for text in texts]
        assert spans.blanks().tolist() == [at for at, text in enumerate(texts) if not text.strip()]
        assert spans.equal_to(texts[0].encode()).tolist() == [
            at for at, t in enumerate(texts) if t == texts[0]
        ]
        fit = all(t.isascii() and t.isdigit() and len(t) < 20 and int(t) < 2**63 for t in texts)
        assert np.asarray(spans.integers()).tolist() == (list(map(int, texts)) if fit else None), texts


def test_every_kind_of_white_space_is_blank():
    spaces = [character for character in map(chr, range(0x10000)) if character.isspace()]
    assert len(Spans.of_texts(spaces).blanks()) == len(spaces)


def test_a_slice_of_a_batch_is_read_from_its_own_part_of_the_buffers():
    keys = KeyReader(["text", "large", "number"])
    columns = {
        "text": ["a", "bb", "é", "d"],
        "large": pa.array(["e", "ff", "g", "h"], pa.large_string()),
        "number": pa.array([1, -2, 3, 4], pa.int16()),
        "instant": pa.array([1, 2, 3, 4], pa.timestamp("s")),
    }
    batch = pa.record_batch(columns)[1:3]
    reading = read_batch(batch, keys.key, "instant")
    assert reading.keys == list(map(keys.read_key, batch.to_pylist()))
    assert reading.rows[:, 2].tolist() == [2_000_000, 3_000_000]


def test_arrow_text_that_is_not_utf8_is_invalid():
    batch = pa.record_batch({"id": pa.array([b"a", b"\xff"]).view(pa.string())})
    reading = read_batch(batch, "id")
    assert (reading.keys, reading.problems[1].reason) == ([b"sa"], "bad_key")
