import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.json_numbers import read_number
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.records.parsed import Values
from dedup_transforms.core.settings import Settings
from tests.core.records.helpers import reasons


@pytest.mark.parametrize(
    "text",
    ["0.1", "0.10000000000000000000", "1E-1", "-0.0", "0e999", "1e23", "5e-324", "0.30000000000000004"],
)
def test_a_number_that_equals_its_floats_repr_stays_that_float(text):
    assert encode_key(read_number(text)) == encode_key(float(text))


def test_fractions_have_one_key_exactly_when_they_are_equal():
    rng = random.Random(1)
    texts = ["1e400", "10e399", "1e401", "1e-400", "2e-400", "0.0", "4e-324", "5e-324", "900719925474099.3"]
    for _ in range(500):
        near = rng.uniform(-1, 1) * 10 ** rng.randint(-20, 14)
        texts += [
            repr(near),
            f"{Decimal(near):f}",
            *(f"{near:.{digits}e}" for digits in (14, 15, 16, 17, 30)),
        ]
        texts += [f"{near:.{digits}f}" for digits in (1, 2, 3, 13, 14, 15, 16)]
    pairs = {(Fraction(text), encode_key(read_number(text))) for text in texts}
    assert len(pairs) == len({value for value, _ in pairs}) == len({key for _, key in pairs})


def test_a_whole_number_matches_its_integer():
    assert encode_key(read_number("9007199254740993.0")) == encode_key(9007199254740993)
    assert encode_key(read_number(f"{2**60}.0")) == encode_key(2**60)
    assert encode_key(read_number("1e400")) == encode_key(10**400)


def test_the_stored_encodings():
    assert encode_key(read_number("1.000000000000000001")) == b"rde0b6b3a7640001/de0b6b3a7640000"
    assert encode_key(read_number(str(Decimal.from_float(0.1)))) == b"drccccccccccccd/80000000000000"


@pytest.mark.parametrize("text", ["1e" + "9" * 30, "0." + "1" * 5000], ids=["exponent", "digits"])
def test_a_number_too_large_to_hold_spoils_only_a_record_that_needs_it(text):
    values = [b'{"id":%b}' % text.encode(), b'{"id":1,"other":%b}' % text.encode()]
    for names in (None, ("id",)):
        assert reasons(Extractor(Settings.of("id")).read(JsonReader(names).read(values), 0)) == {0: "bad_key"}


def test_json_loads_as_parse_is_exact():
    lines = ['{"id": 1.000000000000000001}', '{"id": 1.000000000000000002}', '{"id": 1.0, "x": NaN}']
    assert len(set(Extractor(Settings.of("id")).read(Values.of(lines, json.loads), 0).keys)) == 3
