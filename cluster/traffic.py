"""Events for a job's input topic, and a history of what was sent and what came out."""

from __future__ import annotations

import contextlib
import json
import random
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from cluster.kafka import Kafka
from cluster.processes import ClusterError, wait_for

OUTPUTS = ("unique", "duplicates", "late", "invalid", "conflicts", "superseded")
_PRODUCER = {
    "enable.idempotence": True,
    "compression.type": "lz4",
    "message.max.bytes": 8 << 20,
    "log_level": 3,
    "socket.timeout.ms": 10_000,  # how long a frozen broker is waited for
}


class Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: tuple[tuple[str, bytes | None], ...] = ()


class Sent(NamedTuple):
    message: Message
    acknowledged: int
    """When the broker had it, in ms. The watermark that judges it can't be later than this."""
    valid: bool


class Received(NamedTuple):
    output: str
    serial: int
    """The record's index in `Traffic.sent`, which travels in its first header."""
    message: Message


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_event(age: float = 0, amount: int = 1) -> Message:
    """An event from `age` seconds ago. Its id is its Kafka key too, so its copies keep their order."""
    event_id, created_at = str(uuid.uuid4()), now_ms() - round(age * 1000)
    value = json.dumps({"event_id": event_id, "created_at": created_at, "amount": amount})
    return Message(event_id.encode(), value.encode(), created_at)


def restamped(message: Message) -> Message:
    now = now_ms()
    value = json.dumps({**json.loads(message.value or b""), "created_at": now})
    return message._replace(value=value.encode(), timestamp=now)


class Traffic:
    """Makes an input topic, and one for each output, named TOPIC-OUTPUT.

    With `scatter`, a record's partition is drawn at random, so that its copies lie in several.
    """

    def __init__(
        self, kafka: Kafka, partitions: int = 2, config: dict[str, str] | None = None, scatter: bool = False
    ) -> None:
        self.topic = f"events-{uuid.uuid4().hex[:8]}"
        self.sent: list[Sent] = []
        self._kafka = kafka
        self._received: list[Received] = []
        self._seen: set[int] = set()
        self._random = random.Random(0)
        kafka.create_topics({self.topic: partitions}, config)
        kafka.create_topics({self.topic_of(output): 1 for output in OUTPUTS})
        scattering = {"partitioner": "random", "sticky.partitioning.linger.ms": 0} if scatter else {}
        self._producer = Producer({"bootstrap.servers": kafka.address, **_PRODUCER, **scattering})
        self._consumer = open_consumer(kafka, map(self.topic_of, OUTPUTS))

    def topic_of(self, output: str) -> str:
        return f"{self.topic}-{output}"

    def grow_to(self, partitions: int) -> None:
        self._kafka.grow_topic(self.topic, partitions)
        wait_for(
            "the new partitions",
            lambda: (
                len(self._producer.list_topics(self.topic, 30).topics[self.topic].partitions) == partitions
            ),
        )

    def make_anew(self) -> None:
        """Deletes the input topic, and makes an empty one of its name."""
        self._kafka.delete_topic(self.topic)
        self._kafka.create_topics({self.topic: 2})
        self.renew_producer()

    def renew_producer(self, settings: dict[str, Any] | None = None) -> None:
        """For other settings, or when the broker has lost what the old one wrote."""
        self._producer.close()
        self._producer = Producer({"bootstrap.servers": self._kafka.address, **_PRODUCER, **(settings or {})})

    def flags(self, address: str | None = None) -> list[str]:
        """The `kafka` command's flags for these topics."""
        return [
            f"--bootstrap-servers={address or self._kafka.address}",
            f"--topic={self.topic}",
            f"--output-topic={self.topic_of('unique')}",
            *(f"--{output}-topic={self.topic_of(output)}" for output in ("duplicates", "late", "invalid")),
        ]

    def send(self, messages: Sequence[Message], valid: bool = True, partition: int = -1) -> range:
        """Returns the records' serial numbers."""
        serials = range(len(self.sent), len(self.sent) + len(messages))
        for serial, (key, value, timestamp, headers) in zip(serials, messages, strict=True):
            numbered: Any = [("serial", b"%d" % serial), *headers]
            self._producer.produce(self.topic, value, key, partition, timestamp=timestamp, headers=numbered)
        if self._producer.flush(60):
            raise ClusterError("Kafka did not take the records")
        acknowledged = now_ms()
        self.sent += [Sent(message, acknowledged, valid) for message in messages]
        return serials

    def send_events(
        self, count: int, retries: float = 0.2, reach: int = 1000, restamp: bool = False
    ) -> range:
        """Sends new events, up to 2 s out of order, and copies of any of the last `reach` records.

        With `restamp`, a copy of a record from the last 5 s has the present time in place of its own.
        """
        recent = [sent.message for sent in self.sent[-reach:] if sent.valid]
        batch = []
        for _ in range(count):
            if recent and self._random.random() < retries:
                copy = self._random.choice(recent)
                batch.append(restamped(copy) if restamp and now_ms() - copy.timestamp < 5000 else copy)
            else:
                batch.append(new_event(self._random.uniform(0, 2), self._random.randrange(1, 100)))
                recent.append(batch[-1])
        return self.send(batch)

    @contextlib.contextmanager
    def load(self, per_second: int, reach: int = 1000, restamp: bool = False) -> Iterator[None]:
        """Sends events in the background. Nothing else may send meanwhile."""
        done = threading.Event()

        def keep_sending() -> None:
            due = time.monotonic()
            while not done.wait(due - time.monotonic()):
                self.send_events(per_second // 10, reach=reach, restamp=restamp)
                due += 0.1

        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(keep_sending)
            try:
                yield
            finally:
                done.set()
                sender.result()

    def received(self) -> list[Received]:
        while batch := self._consumer.consume(10_000, 0.02):
            for record in batch:
                if record.error():
                    raise ClusterError(str(record.error()))
                (_, serial), *headers = record.headers()
                message = Message(record.key(), record.value(), record.timestamp()[1], tuple(headers))
                self._received.append(Received(record.topic().rpartition("-")[2], int(serial), message))
                self._seen.add(int(serial))
            if len(batch) < 10_000:
                break
        return self._received

    def has_come_out(self, serials: Iterable[int] | None = None) -> bool:
        """Whether each of these records, or else of all, has been seen in some output."""
        self.received()
        return self._seen.issuperset(range(len(self.sent)) if serials is None else serials)

    def outputs_of(self, serials: range) -> set[str]:
        return {record.output for record in self.received() if record.serial in serials}

    def close(self) -> None:
        self._consumer.close()
        self._producer.close()


def open_consumer(kafka: Kafka, topics: Iterable[str]) -> Any:
    """Reads the committed records of topics of one partition, from their start."""
    settings = {
        "group.id": "unused",
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",  # a new topic's leader may miss the first question
        "fetch.wait.max.ms": 100,
        "socket.timeout.ms": 10_000,
        "isolation.level": "read_committed",
    }
    consumer = Consumer({"bootstrap.servers": kafka.address, **settings})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING) for topic in topics])
    return consumer
