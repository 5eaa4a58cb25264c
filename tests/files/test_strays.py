"""Times from a wrong clock, far ahead of their neighbours."""

import pytest

from tests.files.conftest import RUNNERS, timed, write

FLAGS = "--key id --time t --allowed-lateness 10m"
DAY, YEAR = 86_400, 365 * 86_400
LEAST_LEAP = 3600 + 600 + 1


def events(name, *times):
    return write(name, timed(*((f"{name}{at}", time) for at, time in enumerate(times))))


@pytest.mark.parametrize("chunk_bytes", [100, 100_000])
@pytest.mark.parametrize(
    ("strays", "late"),
    [([YEAR], 0), ([LEAST_LEAP], 0), ([LEAST_LEAP - 1], 2), ([YEAR] * 100, 0), ([YEAR] * 101, 2)],
)
def test_up_to_100_in_a_row_make_nothing_late(dedup, sizes, chunk_bytes, strays, late):
    sizes(chunk_bytes)
    assert dedup(f"{events('a.jsonl', 0, *strays, 1, 2)} {FLAGS}").summary["late"] == late


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("first", [(0, YEAR, 1), (0, 1, *[YEAR] * 100)])
def test_nor_in_the_next_run_where_their_retries_are_still_caught(dedup, runner, first):
    dedup(f"{events('a.jsonl', *first)} {FLAGS} --state keys", runner)
    next_day = [(n, DAY + n) for n in range(300)]
    write("b.jsonl", timed(*next_day, (f"a.jsonl{first.index(YEAR)}", YEAR), ("old", 2)))
    assert dedup(f"b.jsonl {FLAGS} --state keys", runner).counts == (300, 1, 1, 0)


def test_a_stray_holds_back_none_of_its_input_in_a_merge(dedup, sizes):
    sizes(100)
    names = events("a.jsonl", 0, *[YEAR] * 3, *range(60, 9000, 60)), events("b.jsonl", *range(0, 9000, 60))
    assert dedup(f"{' '.join(names)} {FLAGS}").counts == (303, 0, 0, 0)
