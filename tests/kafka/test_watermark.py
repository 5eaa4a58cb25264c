import random

import numpy as np
import pytest

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.protocol.lane import Frontier
from dedup_transforms.kafka.protocol.plan import Plan, Source
from dedup_transforms.kafka.protocol.reader import Reader, with_first_places
from dedup_transforms.kafka.protocol.reading import Problem, read_records
from dedup_transforms.kafka.protocol.watermark import PartitionTime
from dedup_transforms.kafka.records import parse_json
from tests.kafka.simulator import OPEN, Kafka, Stored

NOW = 2_000_000_000
OLD = NOW - 1000 * 86_400
YEAR = 365 * 86_400


def after(seconds, size):
    """The time of a partition that has given these times as they came, so many in each second."""
    partition = PartitionTime(0)
    for second, start in enumerate(range(0, len(seconds), size)):
        partition.observe(np.array(seconds[start : start + size]) * SECOND, 0, (NOW + second) * SECOND)
    partition.confirm(True, (NOW + second + 10) * SECOND)
    return partition.time // SECOND


def late_in_a_backlog(times, size=32_768):
    """How many are behind the watermark before their batch, and how far it is behind in the end."""
    partition, late = PartitionTime(0), 0
    for start in range(0, len(times), size):
        batch = times[start : start + size]
        late += int((batch < partition.time).sum())
        partition.observe(batch, len(times) - start - len(batch), NOW * SECOND)
    return late, (times[-1] - partition.time) // SECOND


sizes = pytest.mark.parametrize("size", [1, 7, 1000])


@sizes
@pytest.mark.parametrize("stray", [NOW + 1800, OLD + YEAR, OLD + 1800])
def test_ten_strays_in_a_row_move_nothing_however_often_they_come(size, stray):
    assert after([*[stray] * 10, *[OLD] * 20, *([stray] * 10 + [OLD - 1]) * 5, *[stray] * 10], size) == OLD


@sizes
def test_a_true_gap_is_crossed_but_the_clock_is_not_passed(size):
    assert after([OLD] * 20 + [OLD + YEAR] * 11, size) == OLD + YEAR
    assert NOW <= after([OLD] * 20 + [NOW + 60] * 11, size) <= NOW + 31 // size


@pytest.mark.parametrize("size", [1, 7])
def test_a_steady_flow_of_old_retries_does_not_stall_it(size):
    assert after([OLD] * 11 + [time for n in range(1, 101) for time in (OLD + n, OLD)], size) == OLD + 90


@sizes
@pytest.mark.parametrize("every", [3, 50])
def test_scattered_strays_do_not_add_up_while_the_others_stand_still(size, every):
    assert after([OLD] * 11 + ([OLD] * (every - 1) + [OLD + 300]) * 100, size) == OLD


@pytest.mark.parametrize("size", [500, 32_768])
@pytest.mark.parametrize(("fast", "of"), [(1, 10), (11, 300_000), (50, 500), (20_000, 200_000)])
def test_producers_with_a_fast_clock_make_nothing_late_in_a_backlog(size, fast, of):
    """A hundred records a second, of which `fast` in a row are 30 minutes ahead."""
    numbers = np.arange(300_000)
    late, behind = late_in_a_backlog(
        OLD * SECOND + numbers * 10_000 + ((numbers - 5000) % of < fast) * 1800 * SECOND, size
    )
    assert (late, behind < 1400) == (0, True)


class Partitions:
    """Partition 0 has reached 100 s, and 1 has reached 50 s."""

    def __init__(self, event_time="t"):
        self.kafka = Kafka(random.Random(0), {"in": 2})
        plan = Plan(Source(("in",)), Settings.of("id", event_time, 0, parse=parse_json))
        start = with_first_places(self.kafka, plan.source, {})
        self.reader = Reader(self.kafka, plan, start, lambda: self.kafka.now, pause=0)
        self.frontier = Frontier(plan, start, NEVER, {})
        self.send(0, [100] * 11)
        self.send(1, [50] * 11)
        assert self.wait(5) == 50

    def send(self, partition, times, key=b"1"):
        log = self.kafka.logs["in"][partition]
        log += [Stored(None, b'{"id": %b, "t": %d}' % (key, time), time * 1000) for time in times]

    def wait(self, seconds):
        for _ in range(seconds * 10):
            self.kafka.now += SECOND // 10
            if found := self.reader.read(0):
                self.frontier.advance(found[0].spans)
        return self.frontier.watermark / SECOND


def test_an_idle_partition_holds_nothing_back_and_the_clock_moves_nothing():
    partitions = Partitions()
    assert partitions.wait(4) == 50
    assert partitions.wait(100) == 100
    partitions.send(1, [60] * 11)
    assert partitions.wait(1) == 100


def test_without_an_event_time_idle_partitions_follow_the_clock():
    partitions = Partitions(event_time=None)
    assert 1 <= partitions.kafka.now / SECOND + 20 - partitions.wait(20) <= 2.1


def test_an_open_transaction_or_a_broker_that_is_down_holds_it():
    in_transaction, cut_off = Partitions(), Partitions()
    in_transaction.kafka.logs["in"][1].append(OPEN)
    cut_off.kafka.down.add(("in", 1))
    assert (in_transaction.wait(60), cut_off.wait(60)) == (50, 50)
    in_transaction.kafka.logs["in"][1][-1] = None
    cut_off.kafka.down.clear()
    assert (in_transaction.wait(13), cut_off.wait(13)) == (100, 100)


def test_invalid_records_move_nothing_and_the_last_few_count_only_if_near():
    partitions = Partitions()
    partitions.send(0, [200] * 20, key=b"null")
    partitions.send(1, [110, 120, 5000])
    assert partitions.wait(20) == 120


def test_a_backlog_in_a_partition_that_was_idle_holds_it_at_once():
    partitions = Partitions()
    partitions.wait(20)
    for partition in range(2):
        partitions.send(partition, range(101, 130))
    partitions.kafka.down.add(("in", 1))  # its fetch comes a moment later
    assert partitions.wait(2) == 100


def test_a_short_step_of_the_clock_moves_nothing():
    partitions = Partitions(event_time=None)
    before = partitions.wait(20)
    partitions.kafka.now += 86_400 * SECOND
    assert partitions.wait(5) == before


def test_records_with_one_fault_do_not_share_a_growing_stack():
    def stack(count):
        unstamped = Columns([None] * count, [b'{"id": 1}'] * count, [-1] * count, [None] * count)
        error = read_records(Settings.of("id", parse=parse_json), unstamped, 0).problems[0]
        problem = Problem.of(error.reason, error)
        return problem.reason, len(problem.stack)

    assert stack(50) == stack(1)
    assert stack(1)[0] == "missing_time"


def test_the_lag_of_a_topic_that_is_gone_is_unknown(caplog):
    partitions = Partitions()
    assert partitions.reader.lag == 0
    del partitions.kafka.logs["in"]
    partitions.reader._cursor.close()
    assert partitions.wait(60) == 50
    assert partitions.reader.lag is None
    assert "The input topic 'in' is gone" in caplog.text
