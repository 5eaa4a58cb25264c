"""All that a job asks of Kafka. tests/kafka/simulator.py has a model with the same methods."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Final, NamedTuple

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.batch import NO_EPOCH, Fetch, Offsets, Partition
from dedup_transforms.kafka.client.calls import CLIENT_LOGGER, PATIENCE_SECONDS, asking
from dedup_transforms.kafka.client.cursor import Cursor, consumer_settings
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.client.transactor import Transactor
from dedup_transforms.kafka.errors import Interrupted, JobError

_EARLIEST: Final = OffsetSpec.earliest()  # type: ignore[no-untyped-call]
_LATEST: Final = OffsetSpec.latest()  # type: ignore[no-untyped-call]
_ZERO_ID: Final = "A" * 22
_SCAN_SECONDS: Final = 0.02


class Topic(NamedTuple):
    id: str
    partitions: int
    replicas: int

    def is_other_than(self, known_id: str) -> bool:
        """An id of zero is unknown: some brokers replace it on an upgrade."""
        return self.id != known_id and _ZERO_ID not in (self.id, known_id)


class Broker:
    """A call that can't be answered raises Interrupted, and one that is refused JobError."""

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        own: dict[str, Any] = {"logger": CLIENT_LOGGER}
        try:
            self._admin = AdminClient(settings.admin() | own)
        except KafkaException as error:  # such as for a certificate that is not on this machine
            raise JobError(f"Kafka's client can't be made: {error.args[0].str()}") from None

    def topics(self, names: Sequence[str], timeout: float = PATIENCE_SECONDS) -> dict[str, Topic]:
        """Leaves out those that don't exist."""
        self._admin.poll(0)
        found = {}
        asked = self._admin.describe_topics(TopicCollection(list(names)), request_timeout=timeout)
        with asking("describe the topics"):
            for name, answer in asked.items():
                if _error_code(answer) != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    topic_id, partitions = str(answer.result().topic_id), answer.result().partitions
                    found[name] = Topic(topic_id, len(partitions), len(partitions[0].replicas))
        return found

    def config(self, topic: str) -> dict[str, str]:
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic)
        with asking(f"describe the settings of {brief(topic)}"):
            asked = self._admin.describe_configs([resource], request_timeout=PATIENCE_SECONDS)
            return {name: entry.value for name, entry in asked[resource].result().items()}

    def configure(self, topic: str, config: Mapping[str, str]) -> None:
        entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in config.items()]
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic, incremental_configs=entries)
        with asking(f"change the settings of {brief(topic)}"):
            self._admin.incremental_alter_configs([resource])[resource].result()

    def create(self, topic: str, partitions: int, config: dict[str, str], replicas: int) -> None:
        """Unless another process has just done so."""
        request = [NewTopic(topic, partitions, replicas, config=config)]
        answer = self._admin.create_topics(request, operation_timeout=PATIENCE_SECONDS)[topic]
        with asking(f"make the topic {brief(topic)}"):
            if _error_code(answer) != KafkaError.TOPIC_ALREADY_EXISTS:
                answer.result()
        self._wait_for_leaders(topic, partitions)

    def grow(self, topic: str, partitions: int) -> None:
        request = [NewPartitions(topic, partitions)]
        with asking(f"give the topic {brief(topic)} {partitions} partitions"):
            self._admin.create_partitions(request, operation_timeout=PATIENCE_SECONDS)[topic].result()
        self._wait_for_leaders(topic, partitions)

    def starts(self, partitions: Iterable[Partition]) -> Offsets:
        with asking("list offsets"):
            asked = self._list_offsets(partitions, _EARLIEST)
            return {partition: answer.result().offset for partition, answer in asked.items()}

    def ends(self, partitions: Iterable[Partition], stable: bool = False) -> Offsets:
        """Past the last record, committed or not. With `stable`, before the first open transaction."""
        with asking("list offsets"):
            asked = self._list_offsets(partitions, _LATEST, stable=stable)
            return {partition: answer.result().offset for partition, answer in asked.items()}

    def ends_with_epochs(self, partitions: Iterable[Partition]) -> dict[Partition, tuple[int, int]]:
        with asking("list offsets"):
            found = {
                part: answer.result() for part, answer in self._list_offsets(partitions, _LATEST).items()
            }
        return {
            part: (end.offset, NO_EPOCH if end.leader_epoch is None else end.leader_epoch)
            for part, end in found.items()
        }

    def known_ends(self, partitions: Iterable[Partition], timeout: float) -> Offsets:
        """As `ends`, less the partitions whose brokers don't answer."""
        asked = self._list_offsets(partitions, _LATEST, timeout)
        return {part: answer.result().offset for part, answer in asked.items() if not answer.exception()}

    def committed(self, group: str, partitions: Iterable[Partition]) -> Offsets:
        """A consumer asks: the admin client crashes the process if the group's coordinator isn't ready."""
        settings = consumer_settings(self._settings) | {"group.id": group}
        with asking("list the group's offsets"), closing(Consumer(settings)) as consumer:
            parts = consumer.committed([TopicPartition(*part) for part in partitions], PATIENCE_SECONDS)
            for part in parts:
                if part.error:
                    raise KafkaException(part.error)
        return {(part.topic, part.partition): part.offset for part in parts if part.offset >= 0}

    def commit(self, group: str, offsets: Offsets) -> None:
        """Doesn't wait. These offsets only lag behind if it fails."""

        def report(answer: Future[Any]) -> None:
            if error := answer.exception():
                CLIENT_LOGGER.warning("The offsets could not be committed to the group: %s", error)

        places = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
        request = [ConsumerGroupTopicPartitions(group, places)]
        self._admin.alter_consumer_group_offsets(request)[group].add_done_callback(report)

    def cuts(self, places: Mapping[Partition, tuple[int, int]]) -> Offsets:
        """Of the logs that once reached these offsets under these epochs, where those were cut that were."""
        left, cuts, deadline = set(places), Offsets(), time.monotonic() + PATIENCE_SECONDS
        if not left:
            return {}
        with closing(Cursor(self._settings, {"isolation.level": "read_uncommitted"})) as cursor:
            cursor.seek(
                {part: at for part, (at, _) in places.items()}, {p: e for p, (_, e) in places.items()}
            )
            while left:
                if time.monotonic() > deadline:
                    raise Interrupted("Kafka failed to say whether a log was cut")
                fetch = cursor.read(_SCAN_SECONDS, 1)
                cuts |= {partition: cut for partition, cut in fetch.lost.items() if cut is not None}
                cursor.leave(known := {*fetch.lost, *fetch.reached})
                left -= known
        return cuts

    def cursor(self) -> Cursor:
        return Cursor(self._settings)

    def transactor(self, name: str, topics: Iterable[str]) -> Transactor:
        return Transactor(self._settings, name, topics)

    def _wait_for_leaders(self, topic: str, count: int) -> None:
        """They hear of their partitions a little later."""
        partitions, deadline = [(topic, n) for n in range(count)], time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with asking("list the topics"):
                listed = self._admin.list_topics(topic, PATIENCE_SECONDS).topics[topic].partitions
            if len(listed) >= count and len(self.known_ends(partitions, 1)) == count:
                return
            time.sleep(0.05)

    def _list_offsets(
        self,
        partitions: Iterable[Partition],
        spec: OffsetSpec,
        timeout: float = PATIENCE_SECONDS,
        stable: bool = False,
    ) -> dict[Partition, Future[Any]]:
        request = {TopicPartition(*partition): spec for partition in partitions}
        if not request:
            return {}
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        asked = self._admin.list_offsets(request, isolation_level=level, request_timeout=timeout)
        return {(part.topic, part.partition): answer for part, answer in asked.items()}


def require_topics(broker: Broker, names: Iterable[str]) -> dict[str, Topic]:
    wanted = list(dict.fromkeys(names))
    found = broker.topics(wanted) if wanted else {}
    for name in wanted:
        if name not in found:
            raise JobError(f"Kafka has no topic {brief(name)}")
    return found


def scan(broker: Broker, starts: Offsets, ends: Offsets) -> Iterator[Fetch]:
    """Reads until each partition is at its end, or past it. A fetch is empty while a broker is silent."""
    left = {partition: ends[partition] for partition, start in starts.items() if start < ends[partition]}
    if not left:
        return
    with closing(broker.cursor()) as cursor:
        cursor.seek({partition: starts[partition] for partition in left})
        while left:
            fetch = cursor.read(_SCAN_SECONDS)
            for name, number in fetch.lost:
                raise Interrupted(f"records in partition {number} of {brief(name)} went as they were read")
            done = [part for part, offset in fetch.reached.items() if part in left and offset >= left[part]]
            cursor.leave(done)
            for partition in done:
                del left[partition]
            yield fetch


def _error_code(answer: Future[Any]) -> int | None:
    error = answer.exception()
    return error.args[0].code() if isinstance(error, KafkaException) else None
