"""Reading committed records in batches, from offsets that the caller keeps."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.batch import NO_EPOCH, Fetch, Offsets, Partition, Run
from dedup_transforms.kafka.client.calls import (
    ATTEMPT_SECONDS,
    CLIENT_LOGGER,
    PATIENCE_SECONDS,
    REFUSED,
    asking,
    explain,
    new_client,
    patiently,
)
from dedup_transforms.kafka.client.settings import ClientSettings

MOST_RECORDS: Final = 32_768
UNUSED_GROUP: Final = "dedup-transforms"  # the client wants one, but it is never joined
_BATCH_BYTES: Final = 8 << 20
# More than about 700 live messages would set Python's garbage collector off, which costs more than reading.
_MESSAGES_AT_ONCE: Final = 256
_CUT_AT: Final = re.compile(r"truncation detected.*broker end offset is (\d+)")

_headers_of: Final[Callable[[Message], Any]] = Message.headers
_offset_of: Final[Callable[[Message], Any]] = Message.offset

_DEFAULTS: Final = {
    "fetch.wait.max.ms": 50,
    # A full queue would otherwise stop fetching for a second.
    "fetch.queue.backoff.ms": 10,
    # The client unpacks all that it fetches, however full its queue is, and that may grow a thousandfold.
    "fetch.max.bytes": 262_144,
    "message.max.bytes": 1000,  # it may not be above the last, and limits nothing that is read
    "queued.max.messages.kbytes": 32_768,
}
_FIXED: Final = {
    "group.id": UNUSED_GROUP,
    "isolation.level": "read_committed",
    "check.crcs": True,
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "allow.auto.create.topics": False,
}


def consumer_settings(settings: ClientSettings) -> dict[str, Any]:
    return _DEFAULTS | settings.consumer() | _FIXED


class Cursor:
    def __init__(self, settings: ClientSettings, own: Mapping[str, str] = {}) -> None:
        self._consumer = new_client(Consumer, {**consumer_settings(settings), **own})
        self._assigned: set[Partition] = set()
        self._topics: set[str] = set()
        self._at_once = 16

    def seek(self, offsets: Offsets, epochs: Mapping[Partition, int] | None = None) -> None:
        """Starts reading these partitions. One whose log ended sooner under its leader's epoch is lost."""
        self.leave(offsets)
        for topic in self._topics & {topic for topic, _ in offsets} if self._assigned else ():
            # So that it knows of a new partition.
            patiently("start reading", partial(self._consumer.list_topics, topic, ATTEMPT_SECONDS))
        with asking("start reading"):
            self._consumer.incremental_assign([TopicPartition(*part, at) for part, at in offsets.items()])
            for part, epoch in (epochs or {}).items():
                if epoch != NO_EPOCH:
                    self._validate(TopicPartition(*part, offsets[part], leader_epoch=epoch))
        self._assigned.update(offsets)
        self._topics.update(topic for topic, _ in offsets)

    def leave(self, partitions: Iterable[Partition]) -> None:
        if left := self._assigned.intersection(partitions):
            self._consumer.incremental_unassign([TopicPartition(*partition) for partition in left])
            self._assigned -= left

    def read(self, timeout: float, most: int = MOST_RECORDS) -> Fetch:
        fetch, size, deadline = Fetch(), 0, time.monotonic() + timeout
        while size < _BATCH_BYTES and len(fetch.records) < most:
            with asking("read"):
                messages = self._consumer.consume(self._at_once, max(deadline - time.monotonic(), 0))
            is_drained = len(messages) < self._at_once
            if added := self._add(fetch, _without_events(messages, fetch)):
                size += added
                self._at_once = min(max(self._at_once * _BATCH_BYTES // 8 // added, 1), _MESSAGES_AT_ONCE)
            if is_drained:
                break
        for partition in {run.partition for run in fetch.runs}:
            known = self._consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)
            fetch.ends[partition] = known[1]
        return fetch

    def close(self) -> None:
        self._consumer.close()

    def _validate(self, place: TopicPartition) -> None:
        """An assignment checks its epoch only if the client has yet to hear of the leader. A seek always."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return self._consumer.seek(place)
            except KafkaException as error:
                if error.args[0].code() != KafkaError._STATE or time.monotonic() > deadline:
                    raise
                time.sleep(0.001)  # the assignment is on its way

    def _add(self, fetch: Fetch, messages: list[Message]) -> int:
        """Returns their size, taking the last one's key and headers as typical."""
        if not messages:
            return 0
        records, start = fetch.records, len(fetch.records)
        while len(records.headers) < start + len(messages):
            try:
                records.headers.extend(map(_headers_of, messages[len(records.headers) - start :]))
            except (UnicodeDecodeError, SystemError):  # the client's way with a name that is not UTF-8
                fetch.unreadable_headers.append(len(records.headers))
                records.headers.append(None)
        records.keys.extend(map(Message.key, messages))
        records.values.extend(map(Message.value, messages))
        records.timestamps.extend(map(itemgetter(1), map(Message.timestamp, messages)))

        owners: Iterable[Any] = map(Message.partition, messages)
        if len(self._topics) > 1:
            owners = zip(map(Message.topic, messages), owners, strict=True)
        first = 0
        for _, members in groupby(owners):
            own = messages[first : (first := first + len(list(members)))]
            partition: Any = own[0].topic(), own[0].partition()
            if not fetch.runs or fetch.runs[-1].partition != partition:
                fetch.runs.append(Run(partition, []))
            run, epoch = fetch.runs[-1], own[-1].leader_epoch()
            run.offsets.extend(map(_offset_of, own))
            run.epoch = NO_EPOCH if epoch is None else epoch
            _reach(fetch, partition, run.offsets[-1] + 1)
        headers = sum(len(value or b"") for _, value in records.headers[-1] or ())
        return sum(map(len, messages)) + (len(records.keys[-1] or b"") + headers) * len(messages)


def _without_events(messages: list[Message], fetch: Fetch) -> list[Message]:
    if not any(map(Message.error, messages)):
        return messages
    for event in messages:
        if (error := event.error()) is None:
            continue
        partition: Any = event.topic(), event.partition()
        if error.code() == KafkaError._PARTITION_EOF:
            _reach(fetch, partition, event.offset() or 0)
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION):
            cut = _CUT_AT.search(error.str())
            fetch.lost[partition] = int(cut[1]) if cut else None
        elif error.fatal() or error.code() in REFUSED:
            raise explain(f"read partition {partition[1]} of {brief(partition[0])}", error)
        else:
            CLIENT_LOGGER.warning("Reading from Kafka is held up: %s", error.str())
    return [message for message in messages if message.error() is None]


def _reach(fetch: Fetch, partition: Partition, offset: int) -> None:
    fetch.reached[partition] = max(fetch.reached.get(partition, 0), offset)
