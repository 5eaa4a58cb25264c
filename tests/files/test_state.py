import fcntl
import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dedup_transforms.cli.main import main
from tests.conftest import missing
from tests.files.conftest import RUNNERS, contents, timed, write
from tests.files.test_model import random_records, save

BY_TIME = "--key id --time t --allowed-lateness 10s"
SAMPLES = Path(__file__).parents[1] / "samples"

# Each line of standard input is a run, forked so that it starts at once. A number N kills it after N calls
# that change a file, and a fraction kills it after so many seconds.
DRIVER = """
import os, signal, sys, time
from dedup_transforms.cli import files, main
from dedup_transforms.files import inputs, run
inputs.CHUNK_BYTES, run.SEGMENT_RECORDS = 600, 60
if any("parquet" in word for word in sys.argv):
    import dedup_transforms.formats.parquet
if "--runner" in sys.argv:
    import dedup_transforms.files.ordered
    run.SEGMENT_RECORDS = 200

def dying(call):
    def counted(*args):
        global left
        left -= 1
        if left < 0:
            if call.__name__ == "write":
                call(args[0], args[1][: len(args[1]) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args)
    return counted

for line in sys.stdin:
    if (child := os.fork()) == 0:
        if "." not in line:
            left = int(line)
            os.write, os.fsync, os.replace = map(dying, (os.write, os.fsync, os.replace))
        os._exit(main.main(["files", *sys.argv[1:]]))
    if "." in line:
        time.sleep(float(line))
        os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def fill_disk_at(path):
    if not os.path.exists("/dev/full"):
        missing("there is no /dev/full")
    os.symlink("/dev/full", path)


@pytest.mark.parametrize(
    ("extension", "words", "rounds"),
    [
        (".jsonl", f"{BY_TIME} --compare v --explain", 12),
        (".csv", f"{BY_TIME} --lifetime 7 --max-keys 20", 6),
        (".json", "--content --ignore n", 6),
        (".parquet", BY_TIME, 4),
        (".csv", "--key id --keep latest --time t --compare v --explain", 4),
        (".jsonl", "--similar id --time t --allowed-lateness 10s", 3),
        (".jsonl", f"{BY_TIME} --runner FnApiRunner", 1),
    ],
)
def test_after_any_kills_the_same_command_gives_the_same_bytes(extension, words, rounds):
    rng = random.Random(words)
    names = [save(f"in{n}{extension}", random_records(rng, 300, 1000 * n)) for n in range(2)]
    command = [
        sys.executable,
        "-c",
        DRIVER,
        *names,
        *shlex.split(words),
        "--state",
        "run/keys",
        "--output",
        "run/out",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as driver:

        def attempt(end):
            print(end, file=driver.stdin)
            return int(driver.stdout.readline())

        assert attempt(10**9) == 0
        undisturbed = contents("run/out")
        kills = 0
        for _ in range(rounds):
            shutil.rmtree("run")
            patience = 20
            while status := attempt(rng.choice([rng.randrange(patience), f"{rng.random() / 15:.4f}"])):
                assert status == -signal.SIGKILL
                assert not Path("run/out/summary.json").exists() or outputs("run/out") == undisturbed
                kills += 1
                patience += 10
            assert contents("run/out") == undisturbed
        assert kills >= 2 * rounds


def outputs(folder):
    return {name: data for name, data in contents(folder).items() if not name.endswith(".new")}


@pytest.fixture
def interrupted(dedup, refusal, sizes):
    """A run that a limit on the size of files has stopped part of the way, as a full disk does."""
    sizes(500, 50)
    write("a.jsonl", timed(*((n // 2, n // 2) for n in range(3000))))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        said = refusal(f"a.jsonl {BY_TIME} --state keys --output out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "jsonl.partial can't be written" in said
    assert "summary.json" not in contents("out")
    return f"a.jsonl {BY_TIME} --state keys"


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_run_carries_on_once_there_is_room(interrupted, dedup, sizes, runner):
    sizes(10_000, 10_000)
    assert contents(dedup(interrupted, runner, "out").folder) == contents(dedup(f"a.jsonl {BY_TIME}").folder)


@pytest.mark.parametrize("victim", ["keys.dedup.new", "out/summary.json.partial.dedup.new"])
def test_a_disk_that_fills_during_a_commit(interrupted, dedup, refusal, victim):
    fill_disk_at(victim)
    assert "No space left" in refusal(f"{interrupted} --output out")
    assert contents(dedup(interrupted, output="out").folder) == contents(dedup(f"a.jsonl {BY_TIME}").folder)


def test_an_unfinished_run_must_be_finished_as_it_was(interrupted, refusal):
    same = f"{interrupted} --output out"
    assert "--allowed-lateness was '10s'" in refusal(same.replace("10s", "1h"))
    assert "--output was 'out'" in refusal(interrupted)
    assert "INPUT was ['a.jsonl']" in refusal(f"{same} {write('b.jsonl', '')}")
    write("out/unique.jsonl.partial", Path("out/unique.jsonl.partial").read_bytes().replace(b"1", b"2"))
    assert "unique.jsonl.partial has changed" in refusal(same)
    write("a.jsonl", Path("a.jsonl").read_bytes().replace(b"1499", b"1498"))
    assert "the input a.jsonl has changed" in refusal(same)


def test_a_failed_run_can_be_abandoned(dedup, refusal, sizes, capfd):
    dedup(write("a.json", '[{"id": 0}]') + " --key id --state keys")
    sizes(20, 2)
    records = ",".join(f'{{"id": {n}}}' for n in range(20))
    assert "cut off" in refusal(write("b.json", f"[{records}") + " --key id --state keys")
    assert "state keys abandon" in refusal(write("b.json", f"[{records}]") + " --key id --state keys")
    assert main(["state", "keys", "forget", "0"]) == 2
    assert main(["state", "keys", "abandon"]) == 0
    assert main(["state", "keys", "abandon"]) == 2
    capfd.readouterr()
    assert dedup("b.json --key id --state keys").counts == (19, 1, 0, 0)
    assert not os.path.exists("keys.dedup.before")


def test_a_mistyped_key_leaves_no_state(refusal, sizes):
    sizes(20, 2)
    refusal(write("a.jsonl", timed(*[("a", 1)] * 20)) + " --key idd --state keys")
    assert not os.path.exists("keys")


@pytest.mark.parametrize("runner", RUNNERS)
def test_daily_drops(dedup, refusal, runner):
    words = f"'day*.jsonl' {BY_TIME} --state keys"
    write("day1.jsonl", timed(("a", 1), ("x", 100), ("b", 100)))
    first = contents(dedup(words, runner, "monday").folder)
    assert "finished already" in dedup(words, runner, "monday").said
    write("day2.jsonl", timed(("a", 1), ("b", 100), ("c", 101)))
    assert "monday holds an earlier run's results" in refusal(f"{words} --output monday")
    second = dedup(words.replace("10s", "1d"), runner)
    assert (second.counts, second["unique.jsonl"]) == ((1, 1, 1, 0), timed(("c", 101)))
    assert "skipped, since an earlier run judged the records: day1.jsonl" in second.said
    assert dedup(words, runner).counts == (0, 0, 0, 0)
    assert contents("monday") == first


def test_a_wall_clock_lifetime_spans_runs(dedup):
    for lifetime, counts in (("1h", (0, 1, 0, 0)), ("1us", (1, 0, 0, 0))):
        dedup(write("a.log", "x") + f" --content --lifetime {lifetime} --state {lifetime}")
        assert (
            dedup(write("b.log", "x") + f" --content --lifetime {lifetime} --state {lifetime}").counts
            == counts
        )


def test_refusals(dedup, refusal):
    dedup(write("a.jsonl", timed(("a", 1))) + f" {BY_TIME} --state keys")
    later = write("b.jsonl", timed(("a", 1))) + f" {BY_TIME} --state keys"
    assert "--key was ['id'] and is now ['id', 't']" in refusal(f"{later} --key t")
    assert "--lifetime was None" in refusal(f"{later} --lifetime 1m")
    assert "--time was 't'" in refusal("b.jsonl --key id --state keys")
    assert "the input a.jsonl has changed" in refusal(f"{later} {write('a.jsonl', timed(('b', 1)))}")
    assert "needs --output" in refusal(later, defaults="")
    assert "is a stream" in refusal("- --key id --state other")
    assert "not a dedup-transforms snapshot" in refusal("b.jsonl --key id --state b.jsonl")
    with open("keys.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use by another run" in refusal(later)
    write("keys", Path("keys").read_bytes()[:-1])
    assert "damaged" in refusal(later)


@pytest.mark.parametrize("version", [1, 2, 4])
def test_the_committed_sample_opens(dedup, refusal, version):
    """It was written by a run of (a,1) (b,100) with these settings."""
    shutil.copy(SAMPLES / f"files-state-v{version}", "keys")
    write("day2.jsonl", timed(("a", 1), ("b", 100), ("c", 101)))
    assert dedup(f"day2.jsonl {BY_TIME} --state keys").counts == (1, 1, 1, 0)
    assert "are not text" in refusal(write("day3.jsonl", timed((7, 101))) + f" {BY_TIME} --state keys")


def test_no_state_overwrites_another_s_results(dedup, refusal):
    first = contents(dedup(write("a.jsonl", timed(("a", 1))) + " --key id --state one", output="out").folder)
    assert "holds an earlier run's results" in refusal("a.jsonl --key t --state two --output out")
    assert contents("out") == first


@pytest.mark.parametrize(
    "change", ["--timezone Asia/Tokyo", "--time-unit ms", "--encoding cp1252", "--pattern (?P<id>.)(?P<t>.)"]
)
def test_flags_that_change_what_a_key_or_time_means_are_refused(dedup, refusal, change):
    dedup(write("a.jsonl", timed(("a", 1))) + f" {BY_TIME} --state keys")
    assert f"{change.split()[0]} was" in refusal(
        write("b.jsonl", timed(("a", 1))) + f" {BY_TIME} --state keys {change}"
    )


def test_a_run_with_no_valid_record_does_not_use_up_its_inputs(dedup, refusal, sizes):
    sizes(20, 2)
    words = write("a.jsonl", timed(*((n, 1_700_000_000_000) for n in range(9)))) + f" {BY_TIME} --state keys"
    assert "no record is valid" in refusal(f"{words} --time-unit s")
    assert dedup(words).counts == (9, 0, 0, 0)


def test_a_run_whose_results_may_be_out_can_t_be_abandoned(refusal):
    os.makedirs("out/late.jsonl")  # so that it fails as it gives the outputs their names
    refusal(write("a.jsonl", timed(("a", 1))) + " --key id --state keys --output out")
    assert refusal("a.jsonl --key id --state keys --output other").endswith("Finish it with those\n")
