"""All that a job asks of Kafka. tests/kafka/simulator.py has a model with the same methods."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, Final, NamedTuple

from confluent_kafka import (
    Consumer,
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
from dedup_transforms.kafka.client.calls import (
    ATTEMPT_SECONDS,
    PATIENCE_SECONDS,
    Result,
    new_client,
    patiently,
)
from dedup_transforms.kafka.client.cursor import UNUSED_GROUP, Cursor, consumer_settings
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.client.transactor import Transactor, producer_settings
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.log import LOGGER, warn

_EARLIEST: Final = OffsetSpec.earliest()  # type: ignore[no-untyped-call]
_LATEST: Final = OffsetSpec.latest()  # type: ignore[no-untyped-call]
_ZERO_ID: Final = "A" * 22
_SCAN_SECONDS: Final = 0.02
_UNCLEAN, _IN_SYNC = "unclean.leader.election.enable", "min.insync.replicas"
_LEFT_TO_A_SERVICE: Final = ((), (_UNCLEAN,), (_IN_SYNC,), (_UNCLEAN, _IN_SYNC))


class Topic(NamedTuple):
    id: str
    partitions: int
    replicas: int

    def is_other_than(self, known_id: str) -> bool:
        """An id of zero is unknown: some brokers replace it on an upgrade."""
        return self.id != known_id and _ZERO_ID not in (self.id, known_id)


class Broker:
    """A call that is refused raises JobError. One that fails is repeated, and in the end raises Interrupted.

    It is not repeated once `should_stop` is true.
    """

    def __init__(self, settings: ClientSettings, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._settings, self._should_stop = settings, should_stop
        self._admin = new_client(AdminClient, settings.admin())
        self._groups: dict[str, Consumer] = {}

    def topics(self, names: Sequence[str], timeout: float | None = None) -> dict[str, Topic]:
        """Leaves out those that don't exist. With a `timeout`, it asks only once."""

        def attempt() -> dict[str, Topic]:
            found, wanted = {}, TopicCollection(list(names))
            asked = self._admin.describe_topics(wanted, request_timeout=timeout or ATTEMPT_SECONDS)
            for name, answer in asked.items():
                if _error_code(answer) != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    topic_id, partitions = str(answer.result().topic_id), answer.result().partitions
                    found[name] = Topic(topic_id, len(partitions), len(partitions[0].replicas))
            return found

        return self._ask(f"describe {', '.join(map(brief, names))}", attempt, is_once=timeout is not None)

    def config(self, topic: str) -> dict[str, str]:
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic)
        describe = partial(self._admin.describe_configs, [resource], request_timeout=ATTEMPT_SECONDS)
        entries = self._ask(f"describe the settings of {brief(topic)}", lambda: describe()[resource].result())
        return {name: entry.value for name, entry in entries.items()}

    def configure(self, topic: str, config: Mapping[str, str]) -> None:
        entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in config.items()]
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic, incremental_configs=entries)
        alter = partial(self._admin.incremental_alter_configs, [resource], request_timeout=ATTEMPT_SECONDS)
        self._ask(f"change the settings of {brief(topic)}", lambda: alter()[resource].result())

    def create(self, topic: str, partitions: int, config: dict[str, str], replicas: int) -> None:
        """Unless another process has just done so. A managed service may keep some settings to itself."""

        def attempt() -> None:
            for left in filter(set(config).issuperset, _LEFT_TO_A_SERVICE):
                own = {name: value for name, value in config.items() if name not in left}
                request = [NewTopic(topic, partitions, replicas, config=own)]
                answer = self._admin.create_topics(request, request_timeout=ATTEMPT_SECONDS)[topic]
                if _error_code(answer) not in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG):
                    break
            if _error_code(answer) != KafkaError.TOPIC_ALREADY_EXISTS:
                answer.result()
                if left:
                    LOGGER.info("The topic %s has the service's own %s.", brief(topic), " and ".join(left))

        self._ask(f"make the topic {brief(topic)}", attempt)
        self.ends((topic, number) for number in range(partitions))  # until their leaders know of them

    def grow(self, topic: str, partitions: int) -> None:
        """Unless it has as many already."""

        def attempt() -> None:
            request = [NewPartitions(topic, partitions)]
            answer = self._admin.create_partitions(request, request_timeout=ATTEMPT_SECONDS)[topic]
            if _error_code(answer) != KafkaError.INVALID_PARTITIONS:
                answer.result()

        self._ask(f"give the topic {brief(topic)} {partitions} partitions", attempt)
        self.ends((topic, number) for number in range(partitions))  # until their leaders know of them

    def starts(self, partitions: Iterable[Partition]) -> Offsets:
        return {part: start.offset for part, start in self._offsets(partitions, _EARLIEST).items()}

    def ends(self, partitions: Iterable[Partition], stable: bool = False) -> Offsets:
        """Past the last record, committed or not. With `stable`, before the first open transaction."""
        return {part: end.offset for part, end in self._offsets(partitions, _LATEST, stable).items()}

    def offsets_at(self, partitions: Iterable[Partition], millis: int) -> Offsets:
        """Of the first record with that timestamp or a later one, in the partitions that have any."""
        wanted = [TopicPartition(*part, millis) for part in partitions]
        return self._look_up("look a time up", self._consumer_of(UNUSED_GROUP).offsets_for_times, wanted)

    def ends_with_epochs(self, partitions: Iterable[Partition]) -> dict[Partition, tuple[int, int]]:
        return {
            part: (end.offset, NO_EPOCH if end.leader_epoch is None else end.leader_epoch)
            for part, end in self._offsets(partitions, _LATEST).items()
        }

    def known_ends(self, partitions: Iterable[Partition], timeout: float) -> Offsets:
        """As `ends`, less the partitions whose brokers don't answer at the first attempt."""
        asked = self._list_offsets(partitions, _LATEST, timeout)
        return {part: answer.result().offset for part, answer in asked.items() if not _failure(answer)}

    def committed(self, group: str, partitions: Iterable[Partition]) -> Offsets:
        wanted = [TopicPartition(*part) for part in partitions]
        return self._look_up(
            f"list the offsets of the group {brief(group)}", self._consumer_of(group).committed, wanted
        )

    def commit(self, group: str, offsets: Offsets) -> None:
        """Doesn't wait. These offsets only lag behind if it fails."""
        consumer = self._consumer_of(group)
        consumer.poll(0)
        if places := [TopicPartition(*partition, offset) for partition, offset in offsets.items()]:
            consumer.commit(offsets=places, asynchronous=True)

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

    def cursor(self, is_brief: bool = False) -> Cursor:
        """Only an empty fetch tells that a partition has ended, so a brief cursor hardly waits."""
        return Cursor(self._settings, {"fetch.wait.max.ms": "10"} if is_brief else {})

    def transactor(self, name: str, topics: Iterable[str], squeezes: bool = False) -> Transactor:
        """One that `squeezes` compresses as well as it can, and slowly."""
        limits = {topic: int(self.config(topic).get("max.message.bytes") or 2**31) for topic in topics}
        settings = producer_settings(self._settings, min(limits.values()), squeezes)
        return Transactor(settings, name, limits, self._should_stop)

    def _ask(self, what: str, attempt: Callable[[], Result], is_once: bool = False) -> Result:
        def polled() -> Result:
            self._admin.poll(0)
            return attempt()

        return patiently(what, polled, lambda: is_once or self._should_stop())

    def _look_up(self, what: str, call: Callable[..., Any], wanted: list[TopicPartition]) -> Offsets:
        def attempt() -> Offsets:
            parts = call(wanted, ATTEMPT_SECONDS)
            for error in filter(None, (part.error for part in parts)):
                raise KafkaException(error)
            return {(part.topic, part.partition): part.offset for part in parts if part.offset >= 0}

        return self._ask(what, attempt)

    def _consumer_of(self, group: str) -> Consumer:
        """It never joins. The admin client crashes on a new coordinator, clings to a frozen one, and answers
        a question about a time in the same way for no record and for a silent broker.
        """
        if group not in self._groups:
            own = {"group.id": group, "on_commit": _report_commit}
            self._groups[group] = new_client(Consumer, consumer_settings(self._settings) | own)
        return self._groups[group]

    def _offsets(
        self, partitions: Iterable[Partition], spec: OffsetSpec, stable: bool = False
    ) -> dict[Partition, Any]:
        wanted = list(partitions)

        def attempt() -> dict[Partition, Any]:
            asked = self._list_offsets(wanted, spec, ATTEMPT_SECONDS, stable)
            for failure in filter(None, map(_failure, asked.values())):
                raise failure
            return {partition: answer.result() for partition, answer in asked.items()}

        return self._ask("list offsets", attempt)

    def _list_offsets(
        self, partitions: Iterable[Partition], spec: OffsetSpec, timeout: float, stable: bool = False
    ) -> dict[Partition, Future[Any]]:
        request = {TopicPartition(*partition): spec for partition in partitions}
        if not request:
            return {}
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        asked = self._admin.list_offsets(request, isolation_level=level, request_timeout=timeout)
        with suppress(KafkaException):
            for topic in {part.topic for part, answer in asked.items() if _failure(answer)}:
                self._admin.list_topics(topic, min(timeout, 1))  # or it would ask the same leaders again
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
    with closing(broker.cursor(is_brief=True)) as cursor:
        cursor.seek({partition: starts[partition] for partition in left})
        heard_at = time.monotonic()
        while left:
            fetch = cursor.read(_SCAN_SECONDS)
            if fetch.reached:
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > ATTEMPT_SECONDS:
                broker.ends(left)  # which raises if the brokers are away, and not for an open transaction
                heard_at = time.monotonic()
            for name, number in fetch.lost:
                raise Interrupted(f"records in partition {number} of {brief(name)} went as they were read")
            done = [part for part, offset in fetch.reached.items() if part in left and offset >= left[part]]
            cursor.leave(done)
            for partition in done:
                del left[partition]
            yield fetch


def _report_commit(error: KafkaError | None, places: list[TopicPartition]) -> None:
    if error := error or next((place.error for place in places if place.error), None):
        warn("group", "The offsets could not be committed to the group: %s", error.str())


def _failure(listed: Future[Any]) -> BaseException | None:
    """When a broker doesn't answer in time, the client reports no error, and a negative offset."""
    if not listed.exception() and listed.result().offset < 0:
        return KafkaException(KafkaError(KafkaError._TIMED_OUT, "a partition's leader did not answer"))
    return listed.exception()


def _error_code(answer: Future[Any]) -> int | None:
    error = answer.exception()
    return error.args[0].code() if isinstance(error, KafkaException) else None
