"""No record vanishes, and no file that a run can't make again."""

import json
import os
import stat
import subprocess
from pathlib import Path

import pytest

from dedup_transforms.cli.main import main
from tests.files.conftest import COMMAND, contents, jsonl, timed, write

FLAGS = "--key id --time t --allowed-lateness 10s --compare v"
GOOD, LAST = {"id": "a", "t": 100, "v": 1}, {"id": "z", "t": 100, "v": 1}
LOST = {"late": {**GOOD, "t": 1}, "invalid": {**GOOD, "id": None}, "conflicts": {**GOOD, "v": 2}}


def live(words, data):
    return subprocess.run([*COMMAND, "-", *words.split()], input=data, capture_output=True)


@pytest.mark.parametrize("output", LOST)
def test_a_record_that_nothing_keeps_fails_a_finished_run(capfd, output):
    write("a.jsonl", jsonl(GOOD, GOOD, LOST[output], LAST))
    others = ",".join(LOST.keys() - {output})
    for words, status in (("", 1), (f"--discard {others}", 1), (f"--discard {output}", 0)):
        assert main(f"files a.jsonl {FLAGS} {words}".split()) == status
        printed, said = capfd.readouterr()
        assert printed.encode() == jsonl(GOOD, LAST)
        assert (f"--discard {output} to let them go" in said) == bool(status)
    assert main(f"files a.jsonl {FLAGS} --output out".split()) == 0


@pytest.mark.parametrize("output", LOST)
def test_standard_input_stops_at_that_record(output):
    data = jsonl(GOOD, LOST[output], LAST)
    stopped = live(FLAGS, data)
    assert (stopped.returncode, stopped.stdout) == (1, jsonl(GOOD))
    assert f"stopped at line 2, whose output is {output}".encode() in stopped.stderr
    whole = live(f"{FLAGS} --discard {output}", data)
    assert (whole.returncode, whole.stdout) == (0, jsonl(GOOD, LAST))


@pytest.mark.parametrize("words", ["", "--discard invalid", "--output out"])
def test_records_and_none_valid_is_status_2(words):
    assert main(["files", write("a.csv", "id,v\nNULL,1\n"), "--key", "id", *words.split()]) == 2
    assert main(["files", write("b.csv", "id,v\n"), "--key", "id", *words.split()]) == 0


@pytest.mark.parametrize("name", ["unique.jsonl", "late.jsonl.partial", "invalid.jsonl", "summary.json"])
def test_another_s_file_is_never_erased(refusal, name):
    os.mkdir("out")
    write(f"out/{name}", '{"mine": 1}\n')
    assert f"out/{name} would be erased" in refusal(
        write("a.jsonl", timed(("a", 1))) + " --key id --output out"
    )
    assert contents("out") == {name: b'{"mine": 1}\n'}


def test_another_s_file_is_never_deleted(dedup):
    os.mkdir("out")
    theirs = ["out/conflicts.jsonl", "out/matches.jsonl", "out/summary.json.new", "keys.new", "keys.before"]
    for name in theirs:
        write(name, "mine")
    for _ in range(2):
        dedup(write("a.jsonl", timed(("a", 1))) + " --key id", output="out")
    os.remove("out/summary.json")
    for name in ("unique", "duplicates", "late", "invalid"):
        os.remove(f"out/{name}.jsonl")
    dedup("a.jsonl --key id --state keys", output="out")
    assert {Path(name).read_text() for name in theirs} == {"mine"}


def test_a_live_run_s_records_outlast_later_runs(dedup, refusal):
    assert live("--key id --output out", timed(("a", 1))).returncode == 0
    before = contents("out")
    again = live("--key id --output out", timed(("b", 1)))
    assert (again.returncode, b"would be erased" in again.stderr) == (2, True)
    assert "would be erased" in refusal(write("a.jsonl", timed(("b", 1))) + " --key id --output out")
    assert contents("out") == before
    assert json.loads(before["unique.jsonl"])["id"] == "a"


def test_a_state_file_keeps_its_mode(dedup):
    dedup(write("a.jsonl", timed(("a", 1))) + " --key id --state keys")
    os.chmod("keys", 0o600)
    dedup(write("b.jsonl", timed(("b", 1))) + " --key id --state keys")
    assert main(["state", "keys", "forget", "a"]) == 0
    assert stat.S_IMODE(os.stat("keys").st_mode) == 0o600
