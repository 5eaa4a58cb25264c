import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dedup_transforms.cli.main import main
from tests.files.conftest import COMMAND, RUNNERS, contents, jsonl, timed, write

SAMPLE = Path(__file__).parents[2] / "pipelines" / "payments.jsonl"
BY_TIME = "--key id --time t --allowed-lateness"


def test_the_sample_on_beam_with_no_log_noise():
    words = ["--key", "payment_id", "--time", "created_at", "--allowed-lateness", "1m"]
    words += ["--discard", "late,invalid"]
    done = subprocess.run(
        [*COMMAND, SAMPLE, *words, "--direct_num_workers", "2"], capture_output=True, check=True
    )
    inline = subprocess.run([*COMMAND, SAMPLE, *words], capture_output=True, check=True)
    lines = SAMPLE.read_bytes().splitlines(keepends=True)
    assert done.stdout == b"".join(lines[at] for at in (0, 1, 3, 4, 7, 8, 11))
    assert done.stderr.startswith(b"12 records: 7 unique, 3 duplicates, 1 late, 1 invalid\n")
    assert (done.stdout, done.stderr) == (inline.stdout, inline.stderr)


def test_a_run_is_inline_by_default_and_imports_neither_beam_nor_arrow():
    code = "import sys; from dedup_transforms.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    words = ["files", SAMPLE, "--key", "payment_id", "--output", "out"]
    modules = set(subprocess.check_output([sys.executable, "-c", code, *words], text=True).split())
    assert "numpy" in modules
    assert not modules & {"apache_beam", "pyarrow"}


def test_prism_gives_the_same_bytes(dedup, prism):
    words = f"{SAMPLE} --key payment_id --time created_at --allowed-lateness 1m"
    on_prism = dedup(words, f"--runner PrismRunner --prism_location {prism}")
    assert contents(on_prism.folder) == contents(dedup(words).folder)


def test_the_bundle_based_runner_gives_the_same_bytes(dedup):
    words = f"{SAMPLE} --key payment_id --time created_at --allowed-lateness 1m"
    assert contents(dedup(words, "--runner BundleBasedDirectRunner").folder) == contents(dedup(words).folder)


def test_outputs_hold_the_records_byte_for_byte(dedup):
    write("a.csv", 'id;t\r\n"a";10\r\nb; 20\r\na;10\r\nc;1\r\n;20\r\n')
    result = dedup(f"a.csv {BY_TIME} 10s")
    assert set(contents(result.folder)) == {
        "unique.csv",
        "duplicates.csv",
        "late.csv",
        "invalid.jsonl",
        "summary.json",
    }
    assert result["unique.csv"] == b'id;t\r\n"a";10\r\nb; 20\r\n'
    assert result["duplicates.csv"] == b"id;t\r\na;10\r\n"
    assert result["late.csv"] == b"id;t\r\nc;1\r\n"
    message = "the key field 'id' is empty"
    assert result.invalid == [
        {"file": "a.csv", "line": 6, "reason": "missing_key", "msg": message, "raw": ";20"}
    ]


def test_content_ignore_and_compare(dedup):
    write("a.jsonl", jsonl({"id": 1, "v": None, "try": 1}, {"try": 2, "v": None, "id": 1}, {"id": 1, "v": 2}))
    assert dedup("a.jsonl --content").counts == (3, 0, 0, 0)
    assert dedup("a.jsonl --content --ignore try").counts == (2, 1, 0, 0)
    for words in ("--compare v", "--compare-content --ignore try"):
        result = dedup(f"a.jsonl --key id {words}", output="out")
        assert (result.counts, result["conflicts.jsonl"]) == ((1, 1, 0, 0), jsonl({"id": 1, "v": 2}))
    assert "conflicts.jsonl" not in contents(dedup("a.jsonl --key id", output="out").folder)


@pytest.mark.parametrize("runner", RUNNERS)
def test_lifetimes(dedup, runner):
    write("a.jsonl", timed(("a", 0), ("a", 50), ("a", 100), ("a", 150)))
    assert dedup(f"a.jsonl {BY_TIME} 0 --lifetime 120", runner)["unique.jsonl"] == timed(("a", 0), ("a", 150))
    assert dedup(f"a.jsonl {BY_TIME} 0 --lifetime 2m --expiry sliding", runner).counts == (1, 3, 0, 0)
    assert dedup("a.jsonl --key id --lifetime 1us", runner).counts == (1, 3, 0, 0)


def test_similar_texts_and_what_they_matched(dedup):
    lines = [
        "api: user 17 logged in from 10.0.0.1",
        "api: the disk is nearly full",
        "api: user 9 logged in from 10.9.8.7",
    ]
    write("a.log", "\n".join([*lines, "web: user 17 logged in from 10.0.0.1", "junk"]))
    result = dedup("a.log --pattern '(?P<service>\\w+): (?P<text>.*)' --similar text --within service")
    assert result.counts == (3, 1, 0, 1)
    match = {"file": "a.log", "line": 3, "matched_file": "a.log", "matched_line": 1, "distance": 0}
    assert json.loads(result["matches.jsonl"]) == match
    assert (
        dedup(f"{write('b.log', chr(10).join(lines))} --similar line")["duplicates.log"]
        == f"{lines[2]}\n".encode()
    )


def test_similar_texts_by_event_time(dedup):
    write("a.jsonl", timed(*((f"job {time} has failed again", time) for time in (0, 30, 70, 5)), (7, 70)))
    result = dedup("a.jsonl --similar id --time t --allowed-lateness 10s --lifetime 1m")
    assert result.counts == (2, 1, 1, 1)
    assert result.summary["retry_delay"]["max_seconds"] == 30


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gone.jsonl --key id", "gone.jsonl: no such file"),
        ("'*.gone' --key id", "*.gone: no such file"),
        (". --key id", "./a.csv is a table"),
        ("a.jsonl --key id --seen b.jsonl c.jsonl", "'c.jsonl' could be an input or another --seen"),
        ("a.jsonl --key id --seen -", "--seen takes files"),
        ("a.csv --key id --records r --format csv", "--records is for"),
        ("a.csv --key nope", "no column 'nope'; its columns are 'id', 't'"),
        ("a.csv --key id --compare nope", "no column 'nope'"),
        ("a.jsonl --key id --compare cent", "no record has the field 'cent'"),
        ("a.jsonl --key id --keep latest --delete-when gone", "no record has the field 'gone'"),
        ("a.jsonl --key id --delete-when t", "--delete-when needs --keep latest"),
        ("a.jsonl --key id --text-versions", "--text-versions says how to read --order-by"),
        ("a.jsonl --key id --discard duplicates", "none of late, invalid, conflicts"),
        ("a.jsonl --key id --seen '*.jsonl'", "the input a.jsonl is also among --seen"),
        ("./a.jsonl --key id --seen a.jsonl", "is also among --seen"),
        ("a.jsonl --key ID", "no record has the field 'ID'; a.jsonl line 1 has 'id', 't'"),
        ("a.jsonl --key id --time when --allowed-lateness 1s", "no record has the field 'when'"),
        ("a.jsonl a.csv --key id", "can't share an output"),
        ("a.jsonl - --key id", "standard input"),
        ("a.jsonl", "--key FIELD"),
        ("a.jsonl --key id --content", "not both"),
        ("a.jsonl --key ''", "--key must"),
        ("a.jsonl --key id --time t", "--allowed-lateness"),
        ("a.jsonl --key id --allowed-lateness 1s", "needs --time"),
        ("a.jsonl --key id --max-keys 5", "needs --time"),
        ("a.jsonl --key id --ignore t", "--content"),
        ("a.jsonl --content --compare t", "need --key"),
        ("a.jsonl --key id --lifetime 0", "--lifetime must"),
        ("a.jsonl --key id --expiry sliding", "--expiry sliding"),
        ("a.jsonl --key id --shards 0", "--shards must"),
        (f"a.jsonl {BY_TIME} soon", "--allowed-lateness must"),
        (f"a.jsonl {BY_TIME} 1s --max-keys 0", "--max-keys must"),
        (f"a.jsonl {BY_TIME} 1s --max-future x", "--max-future must"),
        (f"a.jsonl {BY_TIME} 1s --time-unit weeks", "--time-unit must"),
        (f"a.jsonl {BY_TIME} 1s --time-format dd/mm", "--time-format must"),
        (f"a.jsonl {BY_TIME} 1s --timezone timezone", "--timezone must be a name"),
        ("a.jsonl --similar id --key id", "--within"),
        ("a.jsonl --similar id --threshold 99", "--threshold"),
        ("a.jsonl --key id --encoding hex", "--encoding"),
        (f"a.jsonl {BY_TIME} 1s --time=t", "--time takes one value, and is given twice"),
        ("a.jsonl --key id --direct_num_workers 1 --direct_num_workers 2", "given twice"),
        ("a.jsonl --key id --no-header", "for tables"),
        ("a.csv --key id --delimiter ab", "--delimiter"),
        ("a.jsonl --key id --pattern '('", "--pattern"),
        ("a.jsonl --key id --allowed-latenes 1s", "did you mean --allowed-lateness?"),
        ("a.jsonl --key id --runner inline --direct_num_workers 2", "inline"),
        ("a.jsonl --similar id --direct_num_workers 2", "inline"),
        ("a.jsonl --key id --runner Nope", "--runner 'Nope'"),
        ("a.jsonl --key id --output a.csv", "a.csv can't be written"),
        ("'\x1b[31m\n.csv' --key id", "\\x1b[31m\\n.csv"),
    ],
)
def test_refusals_name_the_cause(refusal, words, cause):
    write("a.jsonl", timed(("a", 1)))
    write("a.csv", "id,t\na,1\n")
    assert cause in refusal(words)


def test_a_key_that_is_always_null_is_present(dedup):
    assert dedup(f"{write('a.jsonl', timed((None, 1)))} --key id", status=2).counts == (0, 0, 0, 1)


def test_an_input_is_never_overwritten(dedup, refusal):
    write("a.jsonl", timed(("a", 1), ("a", 1)))
    before = contents(dedup("a.jsonl --key id", output="out").folder)
    os.symlink("out/duplicates.jsonl", "link.jsonl")
    for name in ("out/unique.jsonl", "link.jsonl", "'out/*.jsonl'"):
        assert "would overwrite the input" in refusal(f"{name} --key id --output out")
    assert contents("out") == before
    with open("a.jsonl", "ab") as appended:
        done = subprocess.run([*COMMAND, "a.jsonl", "--key", "id", "--runner", "inline"], stdout=appended)
    assert (done.returncode, Path("a.jsonl").read_bytes()) == (2, timed(("a", 1), ("a", 1)))


def test_a_failed_run_takes_away_an_earlier_summary(dedup, refusal):
    dedup(f"{write('a.jsonl', timed(('a', 1)))} --key id", output="out")
    refusal("a.jsonl --key nope --output out")
    assert "summary.json" not in contents("out")


def test_help_and_version():
    assert "tail -f app.log" in subprocess.check_output([*COMMAND, "--help"], text=True)
    assert subprocess.check_output([*COMMAND[:-1], "--version"], text=True).startswith("dedup-transforms 0.")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_progress_bar_only_on_a_terminal(on_terminal):
    code = "from dedup_transforms.cli import main, report; report.QUIET_SECONDS = 0; main.main()"
    words = ["files", SAMPLE, "--content", "--runner", "inline", "--output", "out"]
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    subprocess.run([sys.executable, "-c", code, *words], stderr=writing, check=True)
    said = os.read(reading, 10_000)
    os.close(reading)
    os.close(writing)
    assert b"12 records: 8 unique" in said
    assert (b"####] 100%" in said) == (b"\x1b" in said) == on_terminal


class Live:
    def __init__(self, words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen([*COMMAND, "-", *words.split()], bufsize=0, **pipes)

    def exchange(self, sent, expected):
        self.process.stdin.write(sent)
        assert select.select([self.process.stdout], [], [], 60)[0]
        assert self.process.stdout.read(1000) == expected


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        ("--content --lifetime 1h", b"[boot] started\n", b"ready\n"),
        ("--key id", b'{"id": 1}\n', b'{"id": 2}\n'),
        ("--key 1 --no-header", b"a;1\n", b"b;1\n"),
    ],
)
def test_standard_input_is_answered_at_once_and_a_closed_pipe_ends_it_quietly(words, first, second):
    live = Live(words)
    with live.process as process:
        live.exchange(first, first)
        live.exchange(first + second, second)
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.write(second.replace(b"2", b"3").replace(b"b", b"c").upper().replace(b"ID", b"id"))
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_a_live_lifetime_goes_by_the_clock_and_ctrl_c_gives_the_summary():
    live = Live("--content --lifetime 1us")
    with live.process as process:
        live.exchange(b"again\n", b"again\n")
        live.exchange(b"again\n", b"again\n")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        said = process.stderr.read()
    assert said.startswith(b"2 records: 2 unique")
    assert b"stopped before standard input ended" in said


def test_standard_input_into_a_folder():
    subprocess.run([*COMMAND, "-", "--key", "id", "--output", "out"], input=b"id,v\n1,a\n1,b\n", check=True)
    assert contents("out")["duplicates.csv"] == b"id,v\n1,b\n"
    assert json.loads(contents("out")["summary.json"])["records"] == 2


def test_a_signal_emits_no_half_of_a_record():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-", "--content"], bufsize=0, **pipes) as live:
        live.stdin.write(b"whole\nhal")
        assert live.stdout.readline() == b"whole\n"
        live.terminate()
        assert (live.stdout.read(), live.wait()) == (b"", 143)


def test_a_beam_option_picks_the_embedded_runner_whose_failure_is_one_line(refusal):
    said = refusal(write("a.jsonl", timed(("a", 1))) + " --key id --direct_num_workers -1")
    assert "FnApiRunner failed" in said


def test_a_stray_url_s_password_is_not_echoed(capfd):
    assert main(["files", "a", "--key", "id", "postgresql://me:hunter2@db/x"]) == 2
    assert "hunter2" not in capfd.readouterr().err
