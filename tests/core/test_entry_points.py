"""A record is valid on every entry point, or on none."""

import json
import subprocess
import sys

import pytest

from dedup_transforms import DeduplicateEvents
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.settings import Settings
from dedup_transforms.testing import run_stream
from tests.core.records.helpers import NOW
from tests.sql.steps import send

VALID = [
    '{"id": 1, "at": "23/10/2024 10:00"}',
    '{"id": 2, "at": 1729677600, "other": NaN}',
    '{"id": 3, "at": "1,729,677,600", "other": 1e400}',
    '{"id": 4.000000000000000001, "at": [2024, 10, 23, 10, 0], "other": "\\ud800"}',
]
INVALID = [
    '{"id": 5, "at": "Wed Oct 23 10:00:00 CST 2024"}',
    '{"id": "NULL", "at": 1729677600}',
    '{"id": "1.23457E+15", "at": 1729677600}',
    '{"id": NaN, "at": 1729677600}',
    '{"id": 6, "at": 20241023}',
    '{"id": 7, "at": 1729677600, "other": ' + "[" * 201 + "]" * 201 + "}",
    '{"id": 8, "at": 1729677600,}',
]
LINES = VALID + INVALID
SETTINGS = {"key": "id", "event_time": "at", "lifetime": "1h"}


def on_files(folder):
    (folder / "in.jsonl").write_text("\n".join(LINES) + "\n")
    flags = "in.jsonl --key id --time at --lifetime 1h --allowed-lateness 1h --discard invalid"
    command = [sys.executable, "-m", "dedup_transforms", "files", *flags.split()]
    return subprocess.check_output(command, cwd=folder, text=True).splitlines()


def in_a_pipeline(_):
    transform = DeduplicateEvents(**SETTINGS, allowed_lateness="1h", parse=json.loads)
    return run_stream(transform, LINES).unique


def in_the_sink(folder):
    failed = send(f"sqlite:///{folder}/sink.db", "events", LINES, **SETTINGS, parse=json.loads)
    return [line for position, line in enumerate(LINES) if position not in failed]


def as_kafkas_values(_):
    settings = Settings.of(**SETTINGS)
    values = JsonReader(settings.fields).read([line.encode() for line in LINES])
    return [LINES[position] for position in Extractor(settings).read(values, NOW).valid]


@pytest.mark.parametrize("valid_lines", [on_files, in_a_pipeline, in_the_sink, as_kafkas_values])
def test_the_same_records_are_valid(valid_lines, tmp_path):
    assert sorted(valid_lines(tmp_path)) == VALID
