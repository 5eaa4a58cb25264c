"""The checker itself, on made-up histories. test_outputs.py also shows it a broken job."""

import pytest

from cluster.traffic import Message, Received, Sent
from tests.flink.checker import faults

EVENT, OLD, JUNK = Message(b"a", b"{}", 100_000), Message(b"b", b"{}", 89_999), Message(None, b"?", 100_000)
SENT = [Sent(message, 100_000, message is not JUNK) for message in (EVENT, EVENT, OLD, JUNK)]
RIGHT = [
    Received("unique", 0, EVENT),
    Received("duplicates", 1, EVENT),
    Received("late", 2, OLD),
    Received("invalid", 3, JUNK._replace(headers=(("dedup-reason", b""), ("dedup-message", b"")))),
]


def but(index, **change):
    return [record._replace(**change) if record.serial == index else record for record in RIGHT]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (RIGHT, {}),
        (RIGHT[:3], {"lost": [3]}),
        (RIGHT + RIGHT[:1], {"repeated": [0]}),
        (but(1, output="unique"), {"emitted twice": [1]}),
        (but(1, output="late"), {"on time but late": [1]}),
        (but(0, output="duplicates"), {"duplicate of nothing": [0, 1]}),
        (but(0, message=EVENT._replace(timestamp=1)), {"changed": [0]}),
        (but(2, output="invalid"), {"wrongly valid or invalid": [2]}),
    ],
)
def test_each_kind_of_fault_is_found(history, expected):
    assert faults(SENT, history, lateness=10) == expected


def test_a_crash_excuses_a_replay_but_not_a_second_copy():
    assert faults(SENT, RIGHT + RIGHT, 10, replays=True) == {}
    assert faults(SENT, [*RIGHT, Received("unique", 1, EVENT)], 10, replays=True) == {"emitted twice": [1]}
