"""The transforms that read from Kafka and write to it, in Python."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import apache_beam as beam

from dedup_transforms.beam.runtime.releases import require_beam
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.kafka import records
from dedup_transforms.kafka.beam.pipeline import KafkaFeed, Lanes, Writing, feed_giving
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.protocol.plan import Source, check_topics
from dedup_transforms.kafka.registry.parser import RegistryParser


class ReadKafka(beam.PTransform):
    """Reads the committed records of Kafka topics, with no Java.

    An element has `key`, `value`, `headers` and `timestamp` (in milliseconds). The watermark is the slowest
    partition's. It follows Kafka's timestamps, or the `event_time` of a `DeduplicateEvents` or `KeepLatest`
    that this feeds directly, and elements are stamped with the same time.

    Args:
        bootstrap_servers: HOST:PORT, or several with commas between.
        topics: A topic or a list of them. Partitions that are added later are read too.
        config: Client settings, in librdkafka's words or Java's. `${env:NAME}` and `${file:PATH:KEY}` in a
            value are read on the workers.
        group_id: A group to commit offsets to after checkpoints. A job with no state starts from them.
        start_from: Where to start with no state and no committed offsets: "earliest" or "latest".
        allow_lost_input: Go on, with a warning, when unread records were deleted or a topic was made anew.
    """

    parse_json = parse_exact_json = records.parse_json
    parse_registry = RegistryParser

    def __init__(
        self,
        bootstrap_servers: str,
        topics: str | Sequence[str],
        *,
        config: Mapping[str, Any] | None = None,
        group_id: str | None = None,
        start_from: str = "earliest",
        allow_lost_input: bool = False,
    ) -> None:
        super().__init__()
        # Before that, Flink's runner keeps every position that a reader has left, and checkpoints only grow.
        require_beam("2.77", "ReadKafka", "run the kafka command inline")
        self._settings = ClientSettings(bootstrap_servers, config)
        group_id = group_id or self._settings.group_id
        self._source = Source.from_settings(topics, group_id, start_from, allow_lost_input)

    def expand(self, begin: Any) -> beam.PCollection:
        return KafkaFeed(self._settings, self._source).read(begin)

    def display_data(self) -> dict[str, Any]:
        return {"topics": ", ".join(self._source.topics), "start_from": self._source.start_from}


class WriteKafkaOnce(beam.PTransform):
    """Writes, exactly once, the outputs of a `DeduplicateEvents` or `KeepLatest` that `ReadKafka` feeds.

    It connects with the reader's `config`, and keeps its progress in the topic UNIQUE-dedup-progress. A job
    that starts with no savepoint restores its keys from that topic.

    Args:
        bootstrap_servers: The reader's.
        unique: The topic for unique records, or for the latest ones. Only one job may write to it.
        late: The topic for late records. It needs one, unless the transform discards them.
        invalid: The topic for invalid records, which gain the headers `dedup-reason` and `dedup-message`.
        conflicts: The topic for conflicts. After `KeepLatest`, it is by default the invalid one.
        duplicates: The topic for duplicates.
        superseded: The topic for superseded records, after `KeepLatest`.
        seen_since: The event time from which the unique topic is whole. It is needed when retention has
            removed keys that still matter. Records from before it are then late.
        lanes: How many writers share the keys: a number, or "auto" for the parallelism. One keeps each
            partition's order, and several only each key's. By default it is "auto" where the key is the Kafka
            key, and otherwise 1.
        allow_lost_output: Go on, with a warning, when the unique topic has lost records that were written.
    """

    def __init__(
        self,
        bootstrap_servers: str,
        unique: str,
        *,
        late: str | None = None,
        invalid: str | None = None,
        conflicts: str | None = None,
        duplicates: str | None = None,
        superseded: str | None = None,
        seen_since: float | str | datetime | None = None,
        lanes: Lanes = None,
        allow_lost_output: bool = False,
    ) -> None:
        super().__init__()
        others = {"late": late, "invalid": invalid, "conflicts": conflicts, "duplicates": duplicates}
        others["superseded"] = superseded
        self._topics = {"unique": unique} | {
            name: topic for name, topic in others.items() if topic is not None
        }
        check_topics((), self._topics)
        self._servers = bootstrap_servers
        self._writing = Writing(seen_since, lanes, allow_lost_output)

    def expand(self, outputs: Any) -> beam.PCollection:
        named = outputs if isinstance(outputs, Mapping) else {}
        given = {"unique" if name == "latest" else name: output for name, output in named.items()}
        feed = feed_giving(given.get("unique"))
        if feed is None or any(given.get(name) is not output for name, output in feed.outputs.items()):
            raise ValueError(
                "WriteKafkaOnce takes all the outputs of a DeduplicateEvents or KeepLatest that ReadKafka"
                " feeds, with no step between, on Flink or Prism: (pipeline | ReadKafka(...) |"
                " DeduplicateEvents(...)) | WriteKafkaOnce(...)"
            )
        if self._servers != feed.client.bootstrap_servers:
            raise SettingError(
                "$bootstrap_servers must be the reader's, $given",
                given=brief(feed.client.bootstrap_servers),
            )
        for output, topic in self._topics.items():
            feed.add_topic(output, topic)
        feed.write(self._writing)
        return feed.settled | "Done" >> beam.Filter(bool)  # a composite needs a step

    def display_data(self) -> dict[str, Any]:
        return dict(self._topics)
