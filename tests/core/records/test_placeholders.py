from uuid import UUID

import pytest

from dedup_transforms import CONTENT
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.records.reading import KeyReader
from tests.core.records.helpers import read_values, reasons

HOLLOW = [{}, [], (), " ", "\t\r\n", "\u00a0\u3000", b" "]


@pytest.mark.parametrize("value", HOLLOW, ids=repr)
def test_a_key_that_is_wholly_empty_or_blank_is_missing(value):
    for key in ("id", ["id"], lambda record: record["id"]):
        with pytest.raises(BadRecord) as caught:
            KeyReader(key).read_key({"id": value})
        assert caught.value.reason == "missing_key"


@pytest.mark.parametrize("value", HOLLOW, ids=repr)
def test_parts_contents_and_groups_may_be_empty_or_blank(value):
    assert KeyReader(["id", "n"]).read_key({"id": value, "n": 1}) == encode_key([value, 1])
    assert KeyReader(CONTENT).read_key(value) == encode_key(value)
    assert KeyReader("id", of_groups=True).read_key({"id": value}) == encode_key(value)


@pytest.mark.parametrize(
    ("value", "as_whole", "as_part"),
    [
        *((value, "missing_key", "missing_key") for value in ("\\N", b"NULL", UUID(int=0), {"long": None})),
        *((value, "missing_key", None) for value in ("NA", "-", "[object Object]")),
        *((value, "bad_key", None) for value in ("1.23457E+15", "1,2e+11", b"-9E+20")),
        *((value, None, None) for value in ("1E+5", "1.23456789012E+11", "12e+15", "nulls", 0, 1.23457e15)),
    ],
    ids=repr,
)
def test_an_id_that_different_records_would_share_is_invalid(value, as_whole, as_part):
    records = [{"id": value, "shop": 1}]
    for key, reason in [("id", as_whole), (lambda r: r["id"], as_whole), (["shop", "id"], as_part)]:
        reading = read_values(records, key)
        assert reasons(reading).get(0) == reason
        assert all("allow_placeholders=True" in str(problem) for problem in reading.problems.values())
        assert not read_values(records, key, allow_placeholders=True).problems
    assert not read_values(records, CONTENT).problems
