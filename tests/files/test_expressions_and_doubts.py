import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dedup_transforms import StreamDeduplicator
from tests.files.conftest import jsonl, timed, write

SALES = [{"shop": "A", "till": None}, {"shop": "a ", "till": None}, {"shop": "a", "till": "2"}]
BY_TILL = "--key-expr \"[fold(shop), till || '-']\""
BY_TIME = "--key id --time t --allowed-lateness 0"


@pytest.fixture
def _sales():
    write("a.jsonl", jsonl(*SALES))
    write("a.csv", "Shop,Till\nA,\na ,\na,2\n")
    pq.write_table(pa.Table.from_pylist(SALES), "a.parquet")


@pytest.mark.usefixtures("_sales")
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_expression_in_each_format(dedup, name):
    result = dedup(f"{name} {BY_TILL}")
    assert (result.counts, result.summary["warnings"]) == ((2, 1, 0, 0), [])
    assert dedup(f"{name} --key-expr 'fold(values(@)[0])'").counts == (1, 2, 0, 0)


@pytest.mark.usefixtures("_sales")
def test_a_misspelt_name_is_never_silent(dedup, refusal):
    misspelt = BY_TILL.replace("till", "til")
    for table in ("a.csv", "a.parquet"):
        assert "no column 'til'" in refusal(f"{table} {misspelt}")
    assert "no record has the field 'til'" in dedup(f"a.jsonl {misspelt}").said
    assert "no record has the field 'shp'" in refusal("a.jsonl --key-expr 'fold(shp)'")


@pytest.mark.usefixtures("_sales")
def test_wrong_uses_of_the_flag(refusal):
    assert "--key-expr: 'shop ||' is not a JMESPath" in refusal("a.jsonl --key-expr 'shop ||'")
    assert "--key or --key-expr, not both" in refusal("a.jsonl --key shop --key-expr till")
    assert "--key-expr or --content" in refusal("a.jsonl --content --key-expr till")


@pytest.mark.usefixtures("_sales")
def test_state_compares_the_text(dedup, refusal):
    dedup(f"a.jsonl {BY_TILL} --state s")
    write("b.jsonl", jsonl(SALES[0]))
    assert "fold(shop)" in refusal("b.jsonl --key-expr \"[shop, till || '-']\" --state s")
    assert dedup(f"b.jsonl {BY_TILL} --state s").counts == (0, 1, 0, 0)


def test_placeholders_are_invalid_unless_allowed(dedup):
    write("a.jsonl", jsonl(*({"id": key, "n": 1} for key in ["NA", "null", "1.23457E+15", "x"] * 2)))
    result = dedup("a.jsonl --key id")
    assert (result.counts, "--allow-placeholders" in result.said) == ((1, 1, 0, 6), True)
    assert dedup("a.jsonl --key id --key n").counts == (3, 3, 0, 2)
    assert dedup("a.jsonl --key id --allow-placeholders").counts == (4, 4, 0, 0)
    assert dedup(write("a.log", "null\nnull\n") + " --content --format log").counts == (1, 1, 0, 0)


def test_a_group_may_be_blank(dedup):
    write("a.jsonl", jsonl(*[{"tags": [], "text": "the same words"}] * 2))
    assert dedup("a.jsonl --similar text --within tags").counts == (1, 1, 0, 0)


@pytest.mark.parametrize(
    ("unit", "first", "day"), [("days", 20_089, 1), ("ticks", 638_712_864_000_000_000, 864 * 10**9)]
)
def test_other_epochs(dedup, unit, first, day):
    write("a.jsonl", timed(("a", first), ("a", first + day)))
    assert f"--time-unit {unit}" in dedup(f"a.jsonl {BY_TIME} --lifetime 1d", status=2).said
    result = dedup(f"a.jsonl {BY_TIME} --lifetime 1d --time-unit {unit}")
    assert (result.counts, result.summary["warnings"]) == ((2, 0, 0, 0), [])
    assert result.summary["earliest_time"] == "2025-01-01T00:00:00Z"
    stream = StreamDeduplicator(0, time_unit=unit)
    stream.judge("a", first)
    assert stream.watermark == 20_089 * 86_400


@pytest.mark.parametrize(("lifetime", "warns"), [("--lifetime 1h", True), ("", False)])
def test_a_cap_with_a_lifetime_is_warned_of(dedup, lifetime, warns):
    write("a.jsonl", jsonl({"id": "a", "t": 1}))
    result = dedup(f"a.jsonl {BY_TIME} --max-keys 5 {lifetime}")
    assert ("--max-keys is a last resort" in result.said) == warns
