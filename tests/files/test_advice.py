"""The summary's advice, followed."""

import json
import random
import re
from collections import Counter

import pytest

from tests.files.conftest import jsonl, timed, write

FLAGS = "a.jsonl --key id --time t"
START = 1_714_564_800


def advice(result):
    line = next(line for line in result.said.splitlines() if "would keep" in line)
    return re.findall(r"--allowed-lateness \w+(?: --lifetime \w+)?", line)[-1]


def emitted(result):
    return [json.loads(line) for line in result["unique.jsonl"].splitlines()]


def random_stream(rng):
    """With disorder, gaps and strays, and retries that may have a new time."""
    step, disorder, shift = rng.choice([1, 60, 900]), rng.choice([0, 0, 30, 5000]), rng.choice([0, 20, 1200])
    odd, clock, records = rng.choice([0, 0, 0.03]), START, []
    for serial in range(rng.choice([5, 40, 250])):
        clock += rng.randint(0, step) + 20_000 * (rng.random() < odd)
        record = {"id": serial, "t": clock - rng.randint(0, disorder) + 50_000 * (rng.random() < odd)}
        if records and rng.random() < 0.3:
            original = rng.choice(records[-rng.choice([3, 50]) :])
            record = {**original, "t": rng.choice([original["t"] + rng.randint(0, shift)] * 3 + [clock])}
            record = record if shift else original
        records.append({**record, "n": serial})
    return records


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_under_the_advice_the_same_records_are_unique(dedup, first_seed):
    for seed in range(first_seed, first_seed + 50):
        rng = random.Random(seed)
        write("a.jsonl", jsonl(*random_stream(rng)))
        lifetime = rng.choice(["", "", "", "--lifetime 10m"])
        first = dedup(f"{FLAGS} --allowed-lateness {rng.choice(['0', '5m', '2h', '3650d'])} {lifetime}")
        second = dedup(f"{FLAGS} {advice(first)}")
        assert second.summary["late"] == 0, seed
        if not first.summary["late"]:
            assert emitted(second) == emitted(first), seed
        elif not lifetime:  # the late records that were new come out too, and no key more often than it did
            before, after = (Counter(record["id"] for record in emitted(run)) for run in (first, second))
            assert all(count <= max(before[key], 1) for key, count in after.items()), seed


def test_retries_with_a_new_time_are_advised_a_lifetime(dedup):
    write("a.jsonl", timed(*((key, START + later + key) for later in (0, 1200) for key in range(3))))
    found = dedup(f"{FLAGS} --allowed-lateness 3650d")
    assert advice(found) == "--allowed-lateness 20m --lifetime 40m"
    assert found.counts == dedup(f"{FLAGS} {advice(found)}").counts == (3, 3, 0, 0)
    alone = found.summary["suggested_lateness"]["100%"]
    assert dedup(f"{FLAGS} --allowed-lateness {alone}").counts == (3, 3, 0, 0)
