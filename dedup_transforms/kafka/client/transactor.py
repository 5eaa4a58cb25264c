"""Writing records in transactions."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

from confluent_kafka import KafkaError, KafkaException, Producer

from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.calls import CLIENT_LOGGER, PATIENCE_SECONDS, asking
from dedup_transforms.kafka.client.settings import ClientSettings

_BY_KEY: Final = -1
_DEFAULTS: Final = {
    "compression.type": "lz4",
    "batch.size": 262_144,
    "linger.ms": 100,  # a commit doesn't wait for it
    "partitioner": "murmur2_random",  # as Java's client does
    "message.max.bytes": 64 << 20,
    # A transaction that follows another closely is told to wait for its markers.
    "retry.backoff.ms": 10,
}
_FIXED: Final = {
    # A batch bounds the queue.
    "queue.buffering.max.messages": 2**31 - 1,
    "queue.buffering.max.kbytes": 2**31 - 1,
    "allow.auto.create.topics": False,
    "logger": CLIENT_LOGGER,
}


class Transactor:
    """Making one fences every earlier one of its name, and settles the transaction that it left open.

    All that is sent before a `commit` is written, or none. After an error it may be either, and this is done.
    """

    def __init__(self, settings: ClientSettings, name: str, topics: Iterable[str]) -> None:
        self._producer = Producer(_DEFAULTS | settings.producer() | _FIXED | {"transactional.id": name})
        self._is_open = False
        with asking("start a transactional writer"):
            for topic in topics:
                self._producer.list_topics(topic, PATIENCE_SECONDS)  # or the first write waits a second
            self._producer.init_transactions(PATIENCE_SECONDS)

    def send(self, topic: str, records: Columns, partition: int = _BY_KEY) -> None:
        produce: Any = self._producer.produce
        with asking("commit"):
            if not self._is_open:
                self._producer.begin_transaction()
                self._is_open = True
            columns = records.values, records.keys, records.timestamps, records.headers
            try:
                for value, key, timestamp, headers in zip(*columns, strict=True):
                    # By position, which takes a third less time. The two Nones are callbacks.
                    produce(topic, value, key, partition, None, None, timestamp, headers)
            except KafkaException as error:
                if error.args[0].code() == KafkaError._STATE:
                    self._producer.commit_transaction()  # it has failed already, and only this says why
                raise

    def flush(self) -> None:
        """Waits until the brokers have what was sent, or have failed it."""
        with asking("commit"):
            self._producer.flush()

    def commit(self) -> None:
        with asking("commit"):
            self._producer.commit_transaction()
        self._is_open = False

    def close(self) -> None:
        with suppress(KafkaException):
            self._producer.purge()
