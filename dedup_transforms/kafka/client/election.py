"""Choosing one of several processes, by a consumer group. Nothing but speed depends on its being right."""

import time
from typing import Any, Final

from confluent_kafka import OFFSET_END, Consumer, KafkaError, TopicPartition

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.calls import PATIENCE_SECONDS, REFUSED, asking, new_client
from dedup_transforms.kafka.client.cursor import consumer_settings
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.errors import JobError

# The first is how long a dead member is waited for, and the second how soon the others hear of a change.
_DEFAULTS: Final = {"session.timeout.ms": 8000, "heartbeat.interval.ms": 250}
# A newcomer takes nothing from a member that has one partition.
_FIXED: Final = {"group.protocol": "classic", "partition.assignment.strategy": "cooperative-sticky"}
_REFUSED: Final = (*REFUSED, KafkaError.INVALID_SESSION_TIMEOUT, KafkaError.INCONSISTENT_GROUP_PROTOCOL)


class Election:
    """The member that is given the topic's partition 0 is chosen. It reads nothing."""

    def __init__(self, settings: ClientSettings, group: str, topic: str) -> None:
        self._group, self._joined_at = group, time.monotonic()
        self._is_chosen: bool | None = None
        self._consumer = new_client(
            Consumer, _DEFAULTS | consumer_settings(settings) | _FIXED | {"group.id": group}
        )
        self._consumer.subscribe([topic], on_assign=self._gain, on_revoke=self._give_up, on_lost=self._lose)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._joined_at > PATIENCE_SECONDS

    def is_chosen(self) -> bool | None:
        """None while it is no member. One that doesn't ask for `max.poll.interval.ms` leaves the group."""
        with asking("join the replicas' group"):
            events = self._consumer.consume(100, 0)
        for error in (event.error() for event in events):
            if error is not None and (error.fatal() or error.code() in _REFUSED):
                raise JobError(f"Kafka refused this replica in the group {brief(self._group)}: {error.str()}")
        return self._is_chosen

    def close(self) -> None:
        self._consumer.close()

    def _gain(self, consumer: Any, added: list[TopicPartition]) -> None:
        consumer.incremental_assign([TopicPartition(own.topic, own.partition, OFFSET_END) for own in added])
        consumer.pause(added)
        self._is_chosen = bool(self._is_chosen) or any(own.partition == 0 for own in added)

    def _give_up(self, _: Any, taken: list[TopicPartition]) -> None:
        self._is_chosen = self._is_chosen and all(own.partition for own in taken)

    def _lose(self, *_: Any) -> None:
        self._is_chosen, self._joined_at = None, time.monotonic()
