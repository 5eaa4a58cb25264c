"""State keeps the reading that it was written with."""

from dataclasses import replace

import pytest

from dedup_transforms import CONTENT
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.core.records.versions import time_version
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.settings import Settings
from tests.core.records.helpers import NOW, reasons


def continued(settings, edition=Edition.OLDER_ROUNDED):
    return settings.continuing(replace(settings, edition=edition).describe())


def read(settings, *values, seeds=False):
    return Extractor(settings, seeds).read(JsonReader(settings.fields).read(values), NOW)


@pytest.mark.parametrize("edition", Edition)
def test_the_reading_outlives_any_number_of_runs(edition):
    settings = Settings.of("id")
    assert settings.continuing(continued(settings, edition).describe()).edition is edition
    with pytest.raises(ValueError, match="key was"):
        Settings.of("other").continuing(continued(settings, edition).describe())


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"key": "n"}, "bad_key"),
        ({"key": CONTENT}, "bad_key"),
        ({"key": "id", "compare": "n"}, "bad_payload"),
        ({"key": "id", "keeps_latest": True, "order_by": "n"}, "bad_payload"),
        ({"key": "id"}, None),
    ],
)
def test_a_record_that_rounding_would_merge_with_another_is_invalid(more, reason):
    settings, values = Settings.of(**more), (b'{"id":1,"n":0.1}', b'{"id":1,"n":1.000000000000000001}')
    assert reasons(read(continued(settings), *values)) == ({1: reason} if reason else {})
    assert not read(continued(settings, Edition.OLDER_EXACT), *values).problems
    assert not read(settings, *values).problems


def test_older_state_has_a_repeated_hour_as_its_earlier_instant():
    settings = continued(Settings.of("id", "t", timezone="Europe/Paris"))
    reading = read(settings, b'{"id":1,"t":"2024-10-27 02:30"}')
    assert reading.rows[0, TIME] == TimeReader().read("2024-10-27T00:30Z")


def test_older_state_has_a_version_that_is_the_time_in_microseconds():
    reading = read(continued(Settings.of("id", "t", keeps_latest=True)), b'{"id":1,"t":1700000000000000999}')
    assert reading.versions == [time_version(1_700_000_000_000_000)]


def test_what_only_an_earlier_release_let_through_is_passed_over_among_seeds():
    settings = Settings.of("id", keeps_latest=True, order_by="v")
    values = (b'{"id":"NULL","v":1}', b'{"id":1,"v":"soon"}', b'{"id":2,"v":1}', b'{"v":1}')
    reading = read(settings, *values, seeds=True)
    assert (reading.keys, reasons(reading)) == ([encode_key(2)], {3: "missing_key"})
