"""Checking that the output topics can stand for the job's state, and making the progress topic."""

from typing import Final

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import show_duration
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.progress import progress_topic
from dedup_transforms.kafka.writer import Target
from dedup_transforms.log import warn

_COPIED: Final = frozenset({"retention.ms", "min.insync.replicas"})


def prepare_outputs(broker: Broker, target: Target, criteria: Settings) -> None:
    progress = progress_topic(target.unique)
    found = broker.topics([*set(target.topics.values()), progress])
    for name in target.topics.values():
        if name not in found:
            raise JobError(f"Kafka has no topic {brief(name)}")
    configs = {name: broker.config(name) for name in found}
    for name, config in configs.items():
        if "compact" in config["cleanup.policy"]:
            raise JobError(
                f"the topic {brief(name)} is compacted, so it would lose records: set cleanup.policy=delete"
            )

    unique = configs[target.unique]
    if unique["message.timestamp.type"] == "LogAppendTime" and criteria.times.event_time is None:
        raise JobError(
            f"the topic {brief(target.unique)} replaces timestamps, which are the records' event times here:"
            " set message.timestamp.type=CreateTime on it, or give --time (event_time=)"
        )
    needed = criteria.rules.lateness + (criteria.rules.lifetime or 0)
    if 0 <= (retention := int(unique["retention.ms"]) * 1000) < needed:
        warn(
            "retention",
            "The topic %s keeps records for %s, but keys are remembered for %s. A start with no savepoint"
            " will be refused. Raise its retention.ms, and that of %s.",
            *(brief(target.unique), show_duration(retention), show_duration(needed), brief(progress)),
        )
    if progress not in found:
        copied = {name: value for name, value in unique.items() if name in _COPIED}
        config = {"cleanup.policy": "delete", "retention.bytes": "-1", **copied}
        broker.create(progress, config, found[target.unique].replicas)
