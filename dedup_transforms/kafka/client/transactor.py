"""Writing records in transactions."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import starmap
from typing import Any, Final

from confluent_kafka import KafkaError, KafkaException, Producer

from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.calls import (
    ATTEMPT_SECONDS,
    SOCKET_TIMEOUT_MS,
    asking,
    new_client,
    patiently,
)
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.errors import JobError

_BY_KEY: Final = -1
_LOOKS: Final = 20
_ABORT_SECONDS: Final = 1
_DEFAULTS: Final = {
    "compression.type": "lz4",
    "batch.size": 262_144,
    "linger.ms": 100,  # a commit doesn't wait for it
    "partitioner": "murmur2_random",  # as Java's client does
    "message.max.bytes": 64 << 20,
    # A transaction that follows another closely is told to wait for its markers.
    "retry.backoff.ms": 10,
}
_SQUEEZING: Final = {"compression.type": "zstd", "compression.level": 12}
_FIXED: Final = {
    # A batch bounds the queue.
    "queue.buffering.max.messages": 2**31 - 1,
    "queue.buffering.max.kbytes": 2**31 - 1,
    "allow.auto.create.topics": False,
}


def producer_settings(settings: ClientSettings, most_bytes: int, squeezes: bool) -> dict[str, Any]:
    """For batches that fit this `max.message.bytes`, also if the broker compresses them anew."""
    own: dict[str, Any] = _DEFAULTS | (_SQUEEZING if squeezes else {}) | settings.producer() | _FIXED
    own["batch.size"] = max(min(int(own["batch.size"]), most_bytes // 10 * 9), 1)
    if "transaction.timeout.ms" in own:  # librdkafka wants them in this order
        own.setdefault("socket.timeout.ms", min(int(own["transaction.timeout.ms"]), SOCKET_TIMEOUT_MS))
    return own


class Transactor:
    """Making one fences every earlier one of its name, and settles the transaction that it left open.

    All that is sent before a `commit` is written, or none. After an error it may be either, and this is done.
    """

    def __init__(
        self, settings: dict[str, Any], name: str, topics: Iterable[str], should_stop: Callable[[], bool]
    ) -> None:
        self._producer = new_client(Producer, settings | {"transactional.id": name})
        self._should_stop, self._is_open = should_stop, False

        def start() -> None:
            self._producer.poll(0)
            for topic in topics:
                self._producer.list_topics(topic, ATTEMPT_SECONDS)  # or the first write waits a second
            self._producer.init_transactions(ATTEMPT_SECONDS)

        patiently("start a transactional writer", start, should_stop)

    def send(self, topic: str, records: Columns, partition: int = _BY_KEY) -> None:
        produce: Any = self._producer.produce
        with asking("commit"):
            if not self._is_open:
                self._producer.begin_transaction()
                self._is_open = True
            # By position, which takes a third less time. The two Nones are callbacks.
            topics, partitions, nones = ([own] * len(records) for own in (topic, partition, None))
            columns = (
                records.values,
                records.keys,
                partitions,
                nones,
                nones,
                records.timestamps,
                records.headers,
            )
            try:
                deque(starmap(produce, zip(topics, *columns, strict=True)), maxlen=0)
            except KafkaException:
                self._raise_failure()
                raise

    def flush(self) -> None:
        """Waits until the brokers have what was sent."""

        def attempt() -> None:
            for _ in range(_LOOKS):
                waiting = self._producer.flush(ATTEMPT_SECONDS / _LOOKS)
                self._raise_failure()  # records behind a refused one would wait until they time out
                if not waiting:
                    return
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "records are not acknowledged"))

        if self._is_open:
            patiently("commit", attempt, self._should_stop)

    def commit(self) -> None:
        self.flush()
        patiently("commit", lambda: self._producer.commit_transaction(ATTEMPT_SECONDS), self._should_stop)
        self._is_open = False

    def close(self) -> None:
        with suppress(KafkaException, JobError, SystemError):
            self._producer.purge()
            if self._is_open:  # or the outputs' readers wait until it expires
                self._producer.abort_transaction(_ABORT_SECONDS)

    def _raise_failure(self) -> None:
        """If the open transaction has failed. Only a call about transactions gives the broker's reason."""
        try:
            self._producer.begin_transaction()
        except KafkaException as error:
            if error.args[0].code() != KafkaError._STATE:
                raise
