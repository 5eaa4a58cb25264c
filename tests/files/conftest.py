import itertools
import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from dedup_transforms.cli.main import main
from dedup_transforms.files import inputs, run

COMMAND = [sys.executable, "-m", "dedup_transforms", "files"]
RUNNERS = ["--runner inline", "--runner FnApiRunner"]


class Result(NamedTuple):
    folder: Path
    said: str

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def counts(self):
        return tuple(self.summary[name] for name in ("unique", "duplicates", "late", "invalid"))

    @property
    def invalid(self):
        return [json.loads(line) for line in self["invalid.jsonl"].splitlines()]

    def __getitem__(self, name):
        return (self.folder / name).read_bytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def timed(*pairs):
    return jsonl(*({"id": key, "t": time} for key, time in pairs))


def write(name, data):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dedup(capfd):
    """Runs the command to its end, inline unless told otherwise, into a new folder."""
    serial = itertools.count()

    def call(words, runner="", output=None, status=0):
        folder = Path(output or f"out{next(serial)}")
        ended = main(["files", *shlex.split(words), *runner.split(), "--output", str(folder)])
        printed, said = capfd.readouterr()
        assert (ended, printed) == (status, ""), said
        result = Result(folder, said)
        others = sum(result.summary.get(name, 0) for name in ("conflicts", "superseded", "deleted"))
        assert sum(result.counts) + others == result.summary["records"]
        return result

    return call


@pytest.fixture
def refusal(capfd):
    """Runs a command that must be refused, and returns its one line."""

    def call(words, defaults="--output refused"):
        status = main(["files", *(() if "--output" in words else defaults.split()), *shlex.split(words)])
        said = capfd.readouterr().err
        assert status == 2, said
        assert said.endswith("\n")
        assert said[:-1].isprintable()
        assert all(path.suffix == ".partial" for path in Path().glob("refused/*"))
        return said

    return call


@pytest.fixture
def sizes(monkeypatch):
    def change(chunk_bytes, segment_records=run.SEGMENT_RECORDS):
        monkeypatch.setattr(inputs, "CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(run, "SEGMENT_RECORDS", segment_records)

    return change


def limited_command(resource, most):
    """Not by `preexec_fn`: a fork of a process in which Beam has run gRPC sometimes aborts."""
    launcher = (
        "import os, resource, sys;"
        f"resource.setrlimit(resource.RLIMIT_{resource}, ({most}, {most}));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-c", launcher, *COMMAND]
