"""What the flags make of a Kafka record."""

import gc
import sys

import pytest

from dedup_transforms import DeduplicateEvents, KafkaJob, log
from dedup_transforms.cli.errors import UsageError
from dedup_transforms.core.micros import LATEST
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.kafka.client.batch import Fetch, Run
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.reading import Batch, name_topics, read_records
from dedup_transforms.kafka.protocol.trial import Trial
from dedup_transforms.kafka.records import KafkaRecord, KeyBesideValue, is_keyed_as_in_kafka
from dedup_transforms.testing import run_stream
from tests.kafka.values import columns, outcomes, read, settings_of

A, B = "1.000000000000000001", "1.000000000000000002"


@pytest.mark.parametrize(
    ("parse", "key"),
    [
        (KafkaJob.parse_json, "id"),
        (KafkaJob.parse_exact_json, "id"),
        (KeyBesideValue(KafkaJob.parse_json), ["$kafka_key", "id"]),
    ],
)
def test_close_numbers_in_a_stream_differ(parse, key):
    records = [KafkaRecord(b"k", b'{"id": %b}' % n.encode(), [], 0) for n in (A, B, A, "1e400", "1e401")]
    out = run_stream(DeduplicateEvents(key, allowed_lateness=10, parse=parse), records)
    assert [len(out[name]) for name in ("unique", "duplicates", "invalid")] == [4, 1, 0]


@pytest.mark.parametrize(
    ("flags", "key", "stored"),
    [
        ("--kafka-key", b"sk", "['$kafka_key']"),
        ("--key-header ce_id", b"s7", "['$kafka_header:ce_id']"),
        ("--key id", b"i1", "['id']"),
        ("--key id --key m.n", b"l2:i12:sx", "['id', 'm.n']"),
    ],
)
def test_a_key_of_the_releases_keeps_its_encoding_and_its_description(flags, key, stored):
    records = columns([b'{"id": 1, "m": {"n": "x"}}'], [b"k"], [[("ce_id", b"6"), ("ce_id", b"7")]])
    assert outcomes(flags, records) == [key]
    assert settings_of(flags).describe()["key"] == stored


def test_each_flag_adds_a_part_and_every_part_is_needed():
    both, value = [("ce_id", b"7"), ("ce.source", b"/a")], b'{"id": 1}'
    records = columns(
        [value, value, value, b"{}", b"3"], [b"k", None, *[b"k"] * 3], [both, both, both[:1], both, both]
    )
    found = outcomes("--key id --key-header ce_id --kafka-key --key-header ce.source", records)
    assert found == [encode_key(("k", "7", "/a", 1)), *["missing_key"] * 3, "unparseable"]
    assert outcomes("--key-expr id||`0` --kafka-key", records)[3] == encode_key(("k", 0))


def test_headers_alone_leave_the_value_unread():
    records = columns([b"\xff"], headers=[[("a", b"1"), ("b", b"2")]])
    assert outcomes("--key-header a --key-header b", records) == [encode_key(("1", "2"))]


def test_the_topic_is_a_part_whatever_header_a_record_came_with():
    flags, records = (
        "--key-topic --key id",
        columns([b'{"id": 1}'] * 2, headers=[None, [("dedup-topic", b"orders")]]),
    )
    fetch = Fetch(records, [Run(("orders", 0), [5]), Run(("refunds", 0), [5])])
    found = outcomes(flags, name_topics(settings_of(flags), fetch).records)
    assert found == [encode_key(("orders", 1)), encode_key(("refunds", 1))]


def test_only_the_kafka_key_alone_keeps_to_its_partition():
    assert is_keyed_as_in_kafka(settings_of("--kafka-key --time t"))
    assert not is_keyed_as_in_kafka(settings_of("--kafka-key --key id"))


@pytest.mark.parametrize("flags", ["--key id", "--content", "--key-expr id", "--kafka-key --compare id"])
def test_several_events_and_tombstones_have_their_own_reasons(flags):
    values = [b'[{"id": 1}, {"id": 2}]', b'{"id": 1}\n{"id": 2}', b'{"id": 1}{"id": 2}', None, b'{"id": 1}x']
    assert outcomes(flags, columns(values, [b"k"] * 5)) == [
        *["several_events"] * 3,
        "tombstone",
        "unparseable",
    ]


def test_a_list_of_plain_values_is_one_event():
    assert outcomes("--content", columns([b"[1, 2]"])) == [encode_key([1, 2])]


def test_a_function_of_ones_own():
    records, parse = columns([b"a|1", b"a", None], [b"k"] * 3), "--parse tests.kafka.values:split_fields"
    assert outcomes(f"{parse} --key id", records) == [b"sa", "unparseable", "tombstone"]
    assert outcomes(f"{parse} --kafka-key", records) == [b"sk", "unparseable", "tombstone"]
    assert outcomes(f"{parse} --key id --kafka-key", records)[0] == encode_key(("k", "a"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--key-topic", "say which records are the same"),
        ("--key-topic --content", "--key-topic or --content, not both"),
        ("--key id --parse no.such:thing", "No module named 'no'"),
        ("--key id --parse json:nothing", "has no attribute 'nothing'"),
        ("--key id --parse json", "'json' is no function"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(UsageError, match=cause):
        settings_of(flags)


@pytest.mark.parametrize("flags", ["--key id", "--key id --parse tests.kafka.values:split_fields"])
@pytest.mark.parametrize("value", [b"{}", b"?", None])
def test_an_invalid_record_leaves_no_batch_to_the_garbage_collector(flags, value):
    records = columns([b'{"id": 1}', value])
    settings, references = settings_of(flags), sys.getrefcount(records)
    gc.disable()
    try:
        assert 1 in Batch.of(records, [], read_records(settings, records, LATEST)).problems
        assert sys.getrefcount(records) == references
    finally:
        gc.enable()


def test_a_mistyped_compare_stops_a_new_job_with_a_backlog(caplog, monkeypatch):
    def is_passed(flags, count):
        records = columns([b'{"id": %d, "amount": 1}' % n for n in range(count)])
        return Trial(settings_of(flags)).is_passed(records, read(flags, records))

    monkeypatch.setattr(log, "_last_warned", {})
    assert (is_passed("--key id --compare amount", 100), caplog.text) == (True, "")
    assert is_passed("--key id --compare amuont", 99)
    assert "Check their names" in caplog.text
    with pytest.raises(JobError, match="none of the first 100 records has a field of --compare"):
        is_passed("--key id --compare amuont", 100)
