"""JSON numbers that a float rounds."""

import pytest

from tests.files.conftest import contents, write

A, B = "1.000000000000000001", "1.000000000000000002"


def lines(shape, *numbers):
    return "".join(shape.replace("#", number) + "\n" for number in numbers)


@pytest.mark.parametrize(
    "pair", [(A, B), ("1e400", "1e401"), ("1e-400", "2e-400"), ("9007199254740993.0", "9007199254740992.4")]
)
@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ('{"id": #}', "--key id"),
        ('{"id": #, "n": 1}', "--key n --key id"),
        ('{"a": {"id": [{"b": #}]}}', "--key a.id"),
        ('{"a": [#], "at": 1}', "--content --ignore at"),
        ("#", "--content --format jsonl"),
        ('{"id": #, "n": NaN}', "--key id"),  # read one at a time, by Python's own parser
        ('{"id": 1, "v": #}', "--key id --compare v"),
        ('{"id": 1, "v": {"w": #}}', "--key id --compare-content"),
        ('{"text": "disk is full", "g": #}', "--similar text --within g"),
    ],
)
def test_close_numbers_differ(dedup, shape, words, pair):
    result = dedup(write("a.jsonl", lines(shape, *pair, pair[0])) + f" {words}")
    assert (result.counts, result.summary["warnings"]) == ((1 if "--compare" in words else 2, 1, 0, 0), [])


def test_an_array_beside_a_bad_record_whatever_the_size_of_blocks(dedup, sizes):
    write("a.json", f'[{{"id": 1}},\n{{"id": {A}}}, oops, {{"n": {A}}}, {{"id": {B}}}]')
    whole = dedup("a.json --key id")
    assert whole.counts == (3, 0, 0, 2)
    sizes(8, 1)
    assert contents(dedup("a.json --key id --exact-numbers").folder) == contents(whole.folder)


def test_a_number_beyond_the_limits_costs_only_its_record(dedup):
    write("a.jsonl", lines('{"id": #}', "1e999999999", "1e" + "9" * 30, "0." + "1" * 5000, A))
    reasons = [row["reason"] for row in dedup("a.jsonl --key id").invalid]
    assert reasons == ["bad_key"] * 3
