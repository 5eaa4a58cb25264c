import json
import random
import resource
import shutil
import subprocess
import tracemalloc
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dedup_transforms.cli.main import main
from tests.files.conftest import COMMAND, contents, jsonl, write

LATEST = "--key id --keep latest"
BY_V = f"{LATEST} --order-by v"
OUTPUTS = ("unique", "duplicates", "conflicts", "superseded", "late", "invalid")


def versions(*pairs):
    return jsonl(*({"id": key, "v": version} for key, version in pairs))


def counts(result):
    return {name: result.summary[name] for name in OUTPUTS if result.summary[name]}


def save(name, records):
    kind = Path(name).suffix
    if kind == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), name, row_group_size=17)
    elif kind == ".avro":
        fields = [{"name": field, "type": ["null", "long"]} for field in records[0]]
        with open(name, "wb") as file:
            fastavro.writer(
                file, {"type": "record", "name": "r", "fields": fields}, records, sync_interval=99
            )
    elif kind in (".csv", ".log"):
        rows = [records[0]] * (kind == ".csv") + [record.values() for record in records]
        write(name, "".join(",".join("" if v is None else str(v) for v in row) + "\n" for row in rows))
    else:
        write(name, json.dumps(records) if kind == ".json" else jsonl(*records))
    return name


def serials(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)["n"].to_pylist()
    if path.suffix == ".avro":
        with path.open("rb") as file:
            return [record["n"] for record in fastavro.reader(file)]
    lines = path.read_text().splitlines()
    if path.suffix in (".csv", ".log"):
        return [int(line.split(",")[0]) for line in lines[path.suffix == ".csv" :]]
    records = json.loads("".join(lines)) if path.suffix == ".json" else map(json.loads, lines)
    return [record["n"] for record in records]


def expected(records, winners, version):
    """The rule, said plainly. `winners` are those of earlier runs, and are brought up to date."""
    valid = [record for record in records if None not in version(record)]
    for record in valid:
        winners[record["id"]] = max(winners.get(record["id"], record), record, key=version)
    outputs = {name: [] for name in OUTPUTS[:4]}
    for record in valid:
        winner = winners[record["id"]]
        if version(record) < version(winner):
            name = "superseded"
        else:
            name = (
                "unique" if record is winner else "duplicates" if record["p"] == winner["p"] else "conflicts"
            )
        outputs[name].append(record["n"])
    return outputs


@pytest.mark.parametrize("extension", [".jsonl", ".json", ".csv", ".log", ".parquet", ".avro"])
@pytest.mark.parametrize(
    ("words", "fields"),
    [("--order-by v --order-by w --compare p", "vw"), ("--time v --compare p", "v"), ("", "n")],
)
def test_runs_under_one_state_follow_the_model(dedup, sizes, extension, words, fields):
    rng, winners, serial = random.Random(extension + words), {}, iter(range(10**6))
    sizes(300)
    words += " --pattern ^(?P<n>.*),(?P<id>.*),(?P<v>.*),(?P<w>.*),(?P<p>.*)$" * (extension == ".log")
    for run in range(3):
        parts = [
            [
                {
                    "n": next(serial),
                    "id": rng.randrange(15 + 5 * run),
                    "v": rng.choice([None, 0, 8, 9, 9, 10, 10, 10 + run]),
                    "w": rng.choice([-1, 2]),
                    "p": rng.randrange(2),
                }
                for _ in range(40)
            ]
            for _ in range(2)
        ]
        names = [save(f"in{run}{at}{extension}", part) for at, part in enumerate(parts)]
        result = dedup(f"{' '.join(names)} {LATEST} {words} --state keys")
        outputs = expected(parts[0] + parts[1], winners, lambda record: [record[field] for field in fields])
        for name, chosen in outputs.items():
            assert result.summary[name] == len(chosen)
            if chosen:
                assert serials(result.folder / (name + extension)) == chosen
        assert result.summary["late"] == 0


@pytest.mark.parametrize("order", ["--order-by updated", "--time updated"])
def test_the_earthquakes_have_their_last_revisions(dedup, real_data, order):
    result = dedup(f"{real_data}/earthquake-polls.csv {LATEST} {order}")
    assert counts(result) == {"unique": 2895, "duplicates": 1822, "superseded": 367}
    assert "2,895 unique, 1,822 duplicates, 0 conflicts, 367 superseded, 0 late" in result.said
    assert result.summary["warnings"] == []


def test_winners_go_to_standard_output_also_from_a_pipe():
    script = '"$@" <(printf "id,v\\na,9\\nb,1\\na,10\\nb,0\\n")'
    done = subprocess.run(
        ["bash", "-c", script, "-", *COMMAND, *BY_V.split()], capture_output=True, check=True
    )
    assert done.stdout == b"id,v\nb,1\na,10\n"


@pytest.mark.parametrize(
    "values",
    [
        pa.array([10**18 + 1, 10**18 + 2, 10**18], pa.timestamp("ns")),
        pa.array([datetime(2024, 1, day) for day in (2, 3, 1)], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([Decimal("9.5"), Decimal("10.0"), Decimal("-11")]),
        pa.array(["9", "10", "8"]).dictionary_encode(),
        pa.array(["b", "c", "a"], pa.string_view()),
    ],
)
def test_parquet_s_types_are_versions(dedup, values):
    pq.write_table(pa.table({"id": ["a"] * 3, "v": values, "n": [0, 1, 2]}), "in.parquet")
    assert serials(dedup(f"in.parquet {BY_V} --text-versions --explain").folder / "unique.parquet") == [1]


def test_a_record_with_no_version_is_invalid_and_replaces_nothing(dedup):
    result = dedup(write("in.jsonl", versions(("a", 1), ("a", None), ("a", True)) + b"{\n") + f" {BY_V}")
    assert result["unique.jsonl"] == versions(("a", 1))
    assert [row["reason"] for row in result.invalid] == ["missing_version", "bad_version", "unparseable"]


def test_a_lateness_makes_no_record_of_a_file_late(dedup):
    write("in.jsonl", versions(("a", 1), ("b", 1000), ("a", 2)))
    result = dedup(f"in.jsonl {LATEST} --time v --allowed-lateness 1s")
    assert result["unique.jsonl"] == versions(("b", 1000), ("a", 2))
    assert "--allowed-lateness has no effect" in result.said
    assert "suggested_lateness" not in result.summary


def test_keeping_the_first_leaves_no_trace_of_the_latest(dedup):
    dedup(write("in.jsonl", versions(("a", 1), ("a", 2))) + f" {BY_V}", output="out")
    result = dedup("in.jsonl --key id", output="out")
    assert "superseded" not in f"{contents('out')}{result.said}"


def test_memory_does_not_grow_with_the_records_size(dedup, sizes):
    sizes(100_000)
    write("in.jsonl", jsonl(*({"id": n, "v": 1, "body": "x" * 20_000} for n in range(1000))))
    tracemalloc.start()
    try:
        assert counts(dedup(f"in.jsonl {BY_V}")) == {"unique": 1000}
        assert tracemalloc.get_traced_memory()[1] < Path("in.jsonl").stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ["NULL", "9/30/2024 08:00", "0/FFFFFF", "01JAB"])
def test_text_is_no_version_unless_it_is_asked_for(dedup, text):
    result = dedup(write("in.csv", f"id,v\na,5\na,{text}\n") + f" {BY_V}")
    assert (result["unique.csv"], result.invalid[0]["reason"]) == (b"id,v\na,5\n", "bad_version")
    assert counts(dedup(f"in.csv {BY_V} --text-versions")) == {"unique": 1, "superseded": 1}


@pytest.mark.parametrize(
    ("older", "newer", "words"),
    [
        ('"0/FFFFFF"', '"0/1000000"', "--order-by lsn(v)"),
        ('"01HZX"', '"01JAB"', "--order-by v --text-versions"),
        ("1.000000000000000001", "1.000000000000000002", "--order-by v"),
        ('"2024-05-01T12:00:00.000000001Z"', '"2024-05-01T12:00:00.000000002Z"', "--time v"),
    ],
)
def test_the_newer_version_wins_in_either_order(dedup, older, newer, words):
    lines = [f'{{"id": 1, "v": {version}}}\n' for version in (older, newer)]
    for order in (lines, lines[::-1]):
        write("in.jsonl", "".join(order))
        assert dedup(f"in.jsonl {LATEST} {words}")["unique.jsonl"].decode() == lines[1]


def test_a_local_time_in_a_repeated_hour_is_no_version(dedup):
    write("in.csv", "id,t\na,2024-10-27 01:00\na,2024-10-27 02:50\na,2024-10-27 02:10\n")
    assert counts(dedup(f"in.csv {LATEST} --time t --timezone Europe/Paris")) == {"unique": 1, "invalid": 2}


def test_equal_versions_with_other_content_conflict(dedup):
    write("in.csv", "id,v,state,sent\na,1,new,1\na,1,new,2\na,1,paid,3\n")
    assert counts(dedup(f"in.csv {BY_V}")) == {"unique": 1, "conflicts": 2}
    result = dedup(f"in.csv {BY_V} --ignore sent")
    assert (result.counts, result["conflicts.csv"]) == ((1, 1, 0, 0), b"id,v,state,sent\na,1,paid,3\n")


def test_where_the_last_row_wins_day9_is_before_day10(dedup, refusal):
    Path("d").mkdir()
    for day in (9, 10):
        write(f"d/day{day}.csv", f"id,v\na,{day}\n")
    for inputs in ("'d/*.csv'", "d", "d/day9.csv d/day10.csv"):
        assert dedup(f"{inputs} {LATEST}")["unique.csv"] == b"id,v\na,10\n"
    assert "quote the glob" in refusal(f"d/day10.csv d/day9.csv {LATEST}")


@pytest.mark.parametrize("extension", [".jsonl", ".csv", ".parquet"])
def test_a_delete_that_is_the_latest_leaves_no_row_and_holds_off_older_versions(dedup, extension):
    def run(name, *changes):
        records = [dict(zip(("n", "id", "v", "op"), change, strict=True)) for change in changes]
        words = f"{BY_V} --ignore n --delete-when \"op == 'd'\" --state keys"
        folder = dedup(f"{save(name + extension, records)} {words}").folder
        return [
            serials(folder / (out + extension)) for out in ("unique", "deleted", "duplicates", "superseded")
        ]

    first = [(0, 1, 1, "c"), (1, 1, 2, "d"), (2, 1, 2, "d"), (3, 2, 1, "d"), (4, 2, 2, "c")]
    assert run("a", *first) == [[4], [1], [2], [0, 3]]
    assert run("b", (5, 1, 1, "c"), (6, 2, 3, "d")) == [[], [6], [], [5]]
    assert run("c", (7, 1, 3, "c")) == [[7], [], [], []]


@pytest.mark.parametrize("condition", ["gone == `1`", "gone != `null`", "id && !(`0` == gone)"])
def test_a_condition_that_no_cell_of_text_could_tell_is_refused(dedup, refusal, condition):
    records = [{"id": 1, "v": 1, "gone": 1}]
    assert "needs --output" in refusal(f"in.csv {BY_V} --delete-when gone --seen old.csv", defaults="")
    assert "are text" in refusal(f"{save('in.csv', records)} {BY_V} --delete-when '{condition}'")
    assert dedup(f"{save('in.jsonl', records)} {BY_V} --delete-when '{condition}'").summary["deleted"] == 1
    for fitting in ("gone", "gone == '1'", "to_number(gone) == `1`"):
        assert dedup(f'in.csv {BY_V} --delete-when "{fitting}"').summary["deleted"] == 1


def matches(text):
    rows = map(json.loads, text.splitlines())
    return [(row["line"], row["output"], row["matched_file"], row["matched_line"]) for row in rows]


def test_explain_names_the_winner_wherever_it_is(dedup):
    dedup(write("old.jsonl", versions(("c", 5))) + f" {BY_V} --state keys")
    write("seen.jsonl", versions(("b", 7), ("b", 3), ("d", 1)))
    write("in.jsonl", versions(("a", 1), ("b", 6), ("a", 2), ("a", 2), ("b", 7), ("c", 4), ("d", 2)))
    result = dedup(f"in.jsonl {BY_V} --state keys --seen seen.jsonl --explain")
    assert result["unique.jsonl"] == versions(("a", 2), ("d", 2))
    assert matches(result["matches.jsonl"]) == [
        (1, "superseded", "in.jsonl", 3),
        (2, "superseded", "seen.jsonl", 1),
        (4, "duplicates", "in.jsonl", 3),
        (5, "duplicates", "seen.jsonl", 1),
        (6, "superseded", None, None),
    ]


def test_standard_input_answers_each_record_as_it_arrives():
    command = [*COMMAND, "-", "--format", "jsonl", *BY_V.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for sent in ([("a", 2)], [("a", 1), ("a", 2), ("a", 3)]):
            process.stdin.write(versions(*sent))
            assert process.stdout.readline() == versions(sent[-1])
        assert process.communicate()[0] == b""


def test_standard_input_has_late_records_given_a_lateness():
    sent = [("a", 2, 100), ("a", 1, 99), ("a", 3, 101), ("a", 3, 101), ("b", 1, 200), ("a", 2, 100)]
    records = [{"n": n, "id": key, "v": v, "t": t} for n, (key, v, t) in enumerate(sent)]
    words = f"- {BY_V} --time t --allowed-lateness 10s --ignore n --explain --output out --fail-on superseded"
    assert subprocess.run([*COMMAND, *words.split()], input=jsonl(*records), check=False).returncode == 1
    found = [serials(Path(f"out/{name}.jsonl")) for name in ("unique", "superseded", "duplicates", "late")]
    assert found == [[0, 2, 4], [1], [3], [5]]
    assert matches(Path("out/matches.jsonl").read_text()) == [
        (2, "superseded", "-", 1),
        (4, "duplicates", "-", 3),
    ]


def test_the_committed_sample_can_be_shown_asked_and_carried_on(dedup, capfd):
    """It was written by a run of (a,1) (b,10) (a,5), and c with 40 z's, with these settings."""
    shutil.copy(Path(__file__).parents[1] / "samples" / "files-state-v3", "keys")
    assert main(["state", "keys", "show"]) == 0
    shown = capfd.readouterr().out
    assert all(line in shown for line in ("--keep latest\n", "--order-by ['v']\n", "Keys held: 3\n"))
    asked = ["has b", "has d", "forget b", "has b", "forget b", "has a"]
    assert [main(["state", "keys", *words.split()]) for words in asked] == [0, 1, 0, 1, 1, 0]
    capfd.readouterr()
    write("day2.jsonl", versions(("a", 4), ("a", 5), ("b", 1), ("c", "z" * 39)))
    result = dedup(f"day2.jsonl {BY_V} --text-versions --state keys")
    assert counts(result) == {"unique": 1, "duplicates": 1, "superseded": 2}
    assert result["unique.jsonl"] == versions(("b", 1))


def test_a_state_keeps_to_one_order(dedup, refusal):
    write("a.jsonl", versions(("a", 1)))
    dedup(f"a.jsonl {BY_V} --state latest")
    dedup("a.jsonl --key id --state first")
    assert "--keep was latest" in refusal("a.jsonl --key id --state latest")
    assert "--order-by was ['v']" in refusal(f"a.jsonl {LATEST} --state latest")
    assert "--keep was None" in refusal(f"a.jsonl {BY_V} --state first")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("in.jsonl --key id --order-by v", "--order-by needs --keep latest"),
        ("in.jsonl --key id --fail-on superseded", "needs --keep latest"),
        ("in.jsonl --keep latest", "needs --key"),
        ("in.jsonl --keep latest --content", "--content doesn't go"),
        ("in.jsonl --keep latest --similar id", "--similar doesn't go"),
        (f"in.jsonl {BY_V} --lifetime 1h", "--lifetime doesn't go"),
        (f"in.jsonl {BY_V} --expiry sliding", "--expiry doesn't go"),
        (f"in.jsonl {BY_V} --time v --max-keys 9", "--max-keys doesn't go"),
        (f"in.jsonl {BY_V} --runner FnApiRunner", "--keep latest is judged inline"),
        (f"in.jsonl {LATEST} --order-by ''", "--order-by is empty"),
        (f"in.jsonl {LATEST} --order-by w", "no record has the field 'w'"),
        (f"in.jsonl {LATEST} --seen in.jsonl", "--seen needs --order-by or --time"),
        (f"in.jsonl {LATEST} --compare v", "--compare needs --order-by or --time"),
        (f"- {LATEST}", "standard input needs --order-by or --time"),
    ],
)
def test_what_can_t_work_is_refused_by_name(refusal, words, named):
    write("in.jsonl", versions(("a", 1)))
    assert named in refusal(words)


def test_a_full_disk_is_named_and_leaves_the_state_as_it_was(dedup, refusal, sizes):
    sizes(500)
    dedup(write("a.jsonl", versions((0, 5))) + f" {BY_V} --state keys")
    before = Path("keys").read_bytes()
    words = write("b.jsonl", versions(*((n // 2, n % 2) for n in range(2000)))) + f" {BY_V} --state keys"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        assert "a temporary file in out can't be written" in refusal(f"{words} --output out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("keys").read_bytes() == before
    assert counts(dedup(words, output="out")) == {"unique": 999, "superseded": 1001}


def test_a_stream_explains_a_key_that_outlives_thousands_of_others():
    records = [{"id": "old" if n % 5 == 0 else n, "v": -n, "t": n} for n in range(10_000)]
    words = f"- {BY_V} --time t --allowed-lateness 10s --explain --output out"
    subprocess.run([*COMMAND, *words.split()], input=jsonl(*records), check=True, capture_output=True)
    found = matches(Path("out/matches.jsonl").read_text())
    assert found == [(n + 1, "superseded", "-", 1) for n in range(5, 10_000, 5)]
