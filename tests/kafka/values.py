"""Records as the command reads them under some flags, with no broker."""

from functools import cache

from dedup_transforms.cli import kafka as command
from dedup_transforms.cli.kafka_request import read_request
from dedup_transforms.cli.main import _Parser
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.micros import LATEST
from dedup_transforms.core.records.reading import parse_record
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.protocol.reading import read_records

USUAL = "--bootstrap-servers 127.0.0.1:1 --topic in --allowed-lateness 1m --output-topic out"


@cache
def settings_of(flags):
    command.add_arguments(parser := _Parser())
    args = parser.parse_args(f"{USUAL} --discard late,invalid,conflicts {flags}".split())
    return read_request(args, []).plan.settings


def columns(values, keys=None, headers=None):
    nothing = [None] * len(values)
    return Columns(list(keys or nothing), list(values), [1] * len(values), list(headers or nothing))


def read(flags, records):
    """Also holds the batch's reading to that of each record alone, which a table and `--explain` use."""
    settings = settings_of(flags)
    reading = read_records(settings, records, LATEST)
    for at, key, row in zip(reading.valid, reading.keys, reading.rows.tolist(), strict=True):
        alone = Extractor(settings).read_one(parse_record(settings.parse, records.element(at)), LATEST)
        assert alone.key == key
        assert settings.times.event_time is None or alone.time in row
        assert not settings.rules.compares or alone.digest in row
    assert all(isinstance(problem, BadRecord) for problem in reading.problems.values())
    return reading


def outcomes(flags, records):
    """Each record's encoded key, or its reason for being invalid."""
    reading = read(flags, records)
    found = dict(zip(reading.valid.tolist(), reading.keys, strict=True))
    return [found.get(at) or reading.problems[at].reason for at in range(len(records))]


def split_fields(record):
    """For --parse."""
    return dict(zip(("id", "amount"), record.value.decode().split("|"), strict=True))
