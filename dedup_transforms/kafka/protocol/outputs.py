"""Seeing to it that the output topics and the progress topic keep what is written to them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import numpy as np

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import SECOND, show_duration
from dedup_transforms.kafka.client.batch import NO_TIMESTAMP, Columns
from dedup_transforms.kafka.client.broker import Broker, require_topics
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import Place, advance
from dedup_transforms.log import LOGGER

TIMESTAMP_HEADER: Final = "dedup-timestamp"
_LEAST_RETENTION: Final = 7 * 86_400 * SECOND
_FOR_EVER: Final = 2**62
_REFRESH_EVERY: Final = 60 * SECOND
_INHERITED: Final = ("retention.ms", "min.insync.replicas")
_KEEPS_ALL: Final = {"cleanup.policy": "delete", "unclean.leader.election.enable": "false"}
_HEADERS_BYTES: Final = 16_384


class OutputTopics:
    """Raises JobError for a topic that is missing, or that would lose records."""

    def __init__(self, broker: Broker, plan: Plan, now: int) -> None:
        self._broker, self._plan, self._target = broker, plan, plan.outputs
        self._describe(now)

    def make_progress(self) -> None:
        """If there is none. It is as durable as the unique topic, or else as the input."""
        like = self._target.unique or self._plan.source.topics[0]
        if self._target.progress not in self.configs:
            config = {
                "cleanup.policy": "delete",
                "retention.ms": str(self._wanted_retention() // 1000),
                "retention.bytes": "-1",
                "unclean.leader.election.enable": "false",
            }
            if least := self.configs.get(like, {}).get("min.insync.replicas"):
                config["min.insync.replicas"] = least
            replicas = require_topics(self._broker, [like])[like].replicas
            self._broker.create(self._target.progress, self._plan.routing.lanes, config, replicas)
            self._describe(self._described_at)
            if self._target.progress not in self.found:
                raise Interrupted("a broker has yet to hear of the new progress topic")

    def fit_progress(self) -> None:
        """Gives it the partitions and the retention that these settings need."""
        name, rules, lanes = self._target.progress, self._plan.settings.rules, self._plan.routing.lanes
        if self.found[name].partitions < lanes:
            self._broker.grow(name, lanes)
        wanted = {}
        if self.retention(name) < self._wanted_retention():
            wanted["retention.ms"] = str(self._wanted_retention() // 1000)
        if int(self.configs[name].get("retention.bytes", -1)) >= 0:
            wanted["retention.bytes"] = "-1"
        if not wanted:
            return
        with suppress(JobError):  # this user may not
            return self._broker.configure(name, wanted)
        if (
            self.retention(name) < (needed := rules.lateness + (rules.lifetime or 0))
            or "retention.bytes" in wanted
        ):
            raise JobError(
                f"the topic {brief(name)} must keep keys for {show_duration(needed)}, and this user may not"
                f" change it: set {' and '.join(map('='.join, wanted.items()))} on it"
            )

    def refresh(self, now: int) -> None:
        if not 0 <= now - self._described_at < _REFRESH_EVERY:
            self._describe(now)

    def retention(self, topic: str) -> int:
        return self._micros(topic, "retention.ms")

    def restamp(self, topic: str, records: Columns, now: int) -> None:
        """Gives the present to each record that the topic would refuse, or soon delete, for its timestamp."""
        if self.configs[topic].get("message.timestamp.type") == "LogAppendTime":
            return
        before, after, either = (
            self._micros(topic, f"message.timestamp.{side}.max.ms") // 10 * 9  # clocks differ
            for side in ("before", "after", "difference")
        )
        earliest = now - min(before, either, self.retention(topic) // 2)
        stamps = np.array(records.timestamps, np.int64)
        unfit = (stamps < max(earliest // 1000, 1)) | (stamps > (now + min(after, either)) // 1000)
        for at in np.flatnonzero(unfit & (stamps != NO_TIMESTAMP)).tolist():
            records.add_headers(at, (TIMESTAMP_HEADER, b"%d" % records.timestamps[at]))
            records.timestamps[at] = now // 1000

    def unique_ends(self, known: Sequence[Place]) -> list[Place]:
        """Raises JobError if the unique topic has lost what it held up to the `known` ends."""
        if (name := self._target.unique) is None:
            return []
        topic = self.found[name]
        ends = self._broker.ends_with_epochs((name, number) for number in range(topic.partitions))
        losses, cuts, doubtful = [], {}, {}
        furthest = advance({}, known)  # of several lanes
        for place in furthest.values():
            end, epoch = ends.get(place.partition, (place.offset, place.epoch))
            if place.offset and topic.is_other_than(place.topic_id):
                losses.append(f"the topic {brief(name)} was deleted and made anew")
                continue
            if end < place.offset:
                cuts[place.partition] = end
            if epoch != place.epoch and place.offset:
                doubtful[place.partition] = place.offset, place.epoch
        cuts |= self._broker.cuts(doubtful)
        losses += [furthest[partition].was_cut(cut) for partition, cut in cuts.items()]
        if losses and not self._target.allow_lost_output:
            raise JobError(
                f"{losses[0]}, so records that were emitted are gone, and their retries would be dropped. To"
                f" write them again from the input, delete the topic {brief(self._target.progress)}, and"
                " start once with no --group-id or --start-from. To go on without them, start once with"
                " --allow-lost-output (allow_lost_output=True)"
            )
        for loss in dict.fromkeys(losses):
            LOGGER.warning("Going on, though %s.", loss)
        return [Place(partition, topic.id, end, epoch=epoch) for partition, (end, epoch) in ends.items()]

    def _describe(self, now: int) -> None:
        self.found = require_topics(self._broker, self._target.topics.values())
        self.found |= self._broker.topics([self._target.progress])
        self.configs = {name: self._broker.config(name) for name in self.found}
        self._described_at = now
        for name, config in self.configs.items():
            if "compact" in config.get("cleanup.policy", ""):
                raise JobError(
                    f"the topic {brief(name)} is compacted, and would lose records: set cleanup.policy=delete"
                )

    def _micros(self, topic: str, setting: str) -> int:
        millis = int(self.configs[topic].get(setting) or -1)
        return _FOR_EVER if millis < 0 else min(millis * 1000, _FOR_EVER)

    def _wanted_retention(self) -> int:
        rules, ahead = self._plan.settings.rules, self._plan.settings.times.max_future or 0
        return max(2 * (rules.lateness + (rules.lifetime or 0) + ahead), _LEAST_RETENTION)


def make_missing(broker: Broker, plan: Plan) -> None:
    """Makes output topics like the first input, with room for any input's records and our headers."""
    inputs, wanted = plan.source.topics, dict.fromkeys(plan.outputs.topics.values())
    found = require_topics(broker, inputs) | broker.topics(list(wanted))
    for name in (name for name in wanted if name not in found):
        like, configs = found[inputs[0]], [broker.config(own) for own in inputs]
        config = {setting: value for setting in _INHERITED if (value := configs[0].get(setting))}
        if largest := max(int(own.get("max.message.bytes") or 0) for own in configs):
            config["max.message.bytes"] = str(min(largest + _HEADERS_BYTES, 2**31 - 1))
        broker.create(name, like.partitions, config | _KEEPS_ALL, like.replicas)
        LOGGER.info("Made the topic %s.", name)
