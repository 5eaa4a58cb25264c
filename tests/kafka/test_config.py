"""The kafka command's flags from a file and from variables."""

import pytest

from dedup_transforms.cli import kafka
from dedup_transforms.cli.main import main

FILE = 'bootstrap-servers = "kafka:9092"\ntopic = ["a", "b"]\n'


@pytest.fixture
def parse(tmp_path, monkeypatch, capsys):
    """Gives the parsed flags, or the line that refused them."""

    def run(text, *words, **variables):
        (path := tmp_path / "job.toml").write_text(FILE + text)
        found = []
        monkeypatch.setattr(kafka, "run", lambda args, _: found.append(args) or 0)
        for name, value in {"CONFIG": str(path), **variables}.items():
            monkeypatch.setenv(f"DEDUP_{name}", value)
        status = main(["kafka", *words])
        assert status == (0 if found else 2)
        return found[0] if found else capsys.readouterr().err

    return run


def test_a_flag_beats_a_variable_which_beats_the_file(parse):
    text = 'time = "file"\nlifetime = "1h"\nmax_keys = 5\nexplain = true\ncontent = true\nkafka-key = false'
    args = parse(text, "--time", "flag", "--topic=c", TIME="variable", LIFETIME="2h", CONTENT="false")
    assert (args.time, args.lifetime, args.max_keys, args.topic) == ("flag", "2h", 5, ["c"])
    assert (args.explain, args.content, args.kafka_key) == (True, False, False)


def test_lists_and_values_that_look_like_flags(parse):
    args = parse('time = "--explain"', KEY="tenant\nid\n", EXPLAIN="0")
    assert (args.topic, args.key, args.time, args.explain) == (
        ["a", "b"],
        ["tenant", "id"],
        "--explain",
        False,
    )


def test_the_flag_names_another_file_than_the_variable(parse, tmp_path):
    (other := tmp_path / "other.toml").write_text(FILE + 'time = "other"')
    assert parse('time = "t"', "--config", str(other)).time == "other"


def test_beams_options_pass_through(parse):
    args = parse('flink_master = "flink:8081"\nstreaming = true', PARALLELISM="3", SAVEPOINT_PATH="/s")
    assert args.beam_args == ["--flink_master=flink:8081", "--streaming", "--parallelism=3"]
    assert args.flink_args == ["--savepoint_path=/s"]


def test_secrets_and_the_variables_of_kubernetes_are_left_alone(parse):
    args = parse("", PASSWORD="x", PORT="tcp://10.0.0.1:80", SERVICE_HOST="10.0.0.1", HTTP_PORT="80")
    assert args.beam_args == []


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ('lifetme = "1h"', {}, "did you mean --lifetime?"),
        ("", {"LIFETME": "1h"}, "did you mean DEDUP_LIFETIME?"),
        ("", {"ALLOWED_LATNESS": "1h"}, "did you mean DEDUP_ALLOWED_LATENESS?"),
        ('explain = "no"', {}, "--explain takes true or false"),
        ("", {"EXPLAIN": "maybe"}, "--explain takes true or false"),
        ("time = true", {}, "--time takes text"),
        ("[kafka]\ntime = 't'", {}, "take out the section [kafka]"),
        ('time = ["a", "b"]', {}, "--time takes one value"),
        ("time = ", {}, "job.toml is not TOML"),
        ('config = "other.toml"', {}, "can't name another"),
        ("", {"CONFIG": "/no/such.toml"}, "/no/such.toml: No such file"),
    ],
)
def test_a_mistake_is_refused(parse, text, variables, cause):
    assert cause in parse(text, **variables)
