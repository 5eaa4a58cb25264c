"""State files that the releases wrote keep the reading of records that they were written with."""

import os
import subprocess
import sys

import pytest

from tests import released
from tests.files.conftest import COMMAND, contents, write

A, B = "1.000000000000000001", "1.000000000000000002"


@pytest.fixture(scope="module")
def run_release(tmp_path_factory):
    trees = {name: released.checkout(tmp_path_factory.mktemp("release"), name) for name in released.COMMITS}

    def call(release, words, status=0, start=COMMAND):
        command = [*start, *words.split(), "--state", "keys", "--runner", "inline"]
        environment = {**os.environ, "PYTHONPATH": str(trees[release])}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    return call


def ids(name, *values):
    return write(name, "".join(f'{{"id": {value}}}\n' for value in values))


@pytest.mark.parametrize("release", released.COMMITS)
def test_a_number_that_the_state_would_merge_is_invalid(run_release, dedup, release):
    words = ids("a.jsonl", A, "0.1", '"NULL"') + " --key id"
    run_release(release, f"{words} --output first")
    before = contents("first")
    assert "finished already" in dedup(f"{words} --state keys", output="first").said
    assert contents("first") == before
    for name, counts in (("b.jsonl", (1, 1, 0, 3)), ("c.jsonl", (0, 2, 0, 3))):
        assert dedup(ids(name, A, B, "0.1", '"NULL"', 7) + " --key id --state keys").counts == counts
    assert dedup(ids("d.jsonl", '"NULL"', 7) + " --key id --state keys --allow-placeholders").counts[1] == 2
    assert "format version 4" in run_release(release, ids("e.jsonl", 7) + " --key id --output e", status=2)


def test_exact_numbers_stay_exact_with_or_without_the_flag(run_release, dedup):
    run_release("0.2.0", ids("a.jsonl", A) + " --key id --exact-numbers --output first")
    assert dedup(ids("b.jsonl", A, B) + " --key id --state keys").counts == (1, 1, 0, 0)
    assert dedup(ids("c.jsonl", A, B) + " --key id --state keys --exact-numbers").counts == (0, 2, 0, 0)


@pytest.mark.parametrize(
    ("time", "words"),
    [
        ("2024-05-01T12:00:00.000000001Z", "--keep latest"),
        ("2024-11-03 01:30", "--timezone America/New_York --allowed-lateness 1m --lifetime 2h"),
        ("2024-11-03 01:30", "--timezone America/New_York --allowed-lateness 1m"),
    ],
)
def test_a_retry_is_caught_though_its_time_is_now_read_otherwise(run_release, dedup, time, words):
    words, table = f"--key id --time t {words}", f"id,t\na,{time}\n"
    run_release("0.2.0", f"{write('a.csv', table)} {words} --output first")
    for name in ("b.csv", "c.csv"):
        assert dedup(f"{write(name, table)} {words} --state keys").counts == (0, 1, 0, 0)


def test_earlier_outputs_are_seeds_though_they_hold_placeholders(run_release, dedup):
    run_release("0.2.0", ids("a.jsonl", '"NULL"', A) + " --key id --output first")
    assert dedup(ids("b.jsonl", A, B) + " --key id --seen first/unique.jsonl").counts == (1, 1, 0, 0)


@pytest.mark.parametrize("release", released.COMMITS)
def test_a_run_that_a_release_left_unpublished_is_finished(run_release, dedup, release):
    write("a.csv", "id,t\n" + "".join(f"{n // 2},{n // 2}\n" for n in range(20)))
    words = "a.csv --key id --time t --allowed-lateness 1s"
    os.makedirs("out/unique.csv")  # so that it fails as it gives the outputs their names
    run_release(release, f"{words} --output out", status=2)
    os.rmdir("out/unique.csv")
    resumed = dedup(f"{words} --state keys", output="out")
    assert (resumed.counts, resumed["unique.csv"]) == ((10, 10, 0, 0), dedup(words)["unique.csv"])


ON_A_SMALL_DISK = """
import resource, sys
from dedup_transforms.cli.main import main
from dedup_transforms.files import inputs, run
inputs.CHUNK_BYTES, run.SEGMENT_RECORDS = 500, 50
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
sys.exit(main(["files", *sys.argv[1:]]))
"""


@pytest.mark.parametrize("release", released.COMMITS)
def test_a_run_that_a_release_left_half_read_is_finished(run_release, dedup, release):
    write("a.csv", "id,t\n" + "".join(f"{n // 2},{n // 2}\n" for n in range(4000)))
    words = "a.csv --key id --time t --allowed-lateness 1s"
    run_release(release, f"{words} --output out", 2, [sys.executable, "-B", "-c", ON_A_SMALL_DISK])
    assert os.path.exists("keys")
    assert contents(dedup(f"{words} --state keys", output="out").folder) == contents(dedup(words).folder)
