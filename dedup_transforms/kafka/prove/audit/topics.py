"""The job's topics: where they end, what retention has taken, and their records as rows."""

from collections import defaultdict
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.batch import Columns, Offsets
from dedup_transforms.kafka.protocol import headers
from dedup_transforms.kafka.protocol.position import ERA, kafka_offsets, lowest
from dedup_transforms.kafka.prove.audit.checks import Way
from dedup_transforms.kafka.prove.scanner import NOWHERE, Numbers, Progress, Scanner, restore_timestamp
from dedup_transforms.kafka.records import TOPIC_HEADER

ELSEWHERE: Final = -2
"""As a source: a topic that this job doesn't read."""


class Topics:
    """One moment of them. The progress is read first and the inputs last, so that all it implies is there."""

    def __init__(self, scanner: Scanner, now: int) -> None:
        broker, plan = scanner.broker, scanner.plan
        progress = Progress(broker, plan)
        self.scanner, self.settings, self.inputs = scanner, progress.plan.settings, plan.source.topics
        self.unique, self.now = plan.outputs.name, now
        self.reached = kafka_offsets(lowest([last.position for last in progress.lasts]).values(), self.inputs)
        self.began = {} if progress.logs[0].start else kafka_offsets(progress.first.places, self.inputs)
        self.floor = max(last.floor for last in progress.lasts)
        self.has_table = plan.outputs.insert is not None
        self.ways: dict[str, int] = defaultdict(int)
        # A recovered duplicate follows its original, and that its late record.
        for output in sorted(plan.outputs.topics, key=lambda name: (name == "late", name == "unique")):
            self.ways[plan.outputs.topics[output]] |= Way[output.upper()]
        self.dropped = sum(
            Way[own.name] for own in plan.settings.verdicts if own.output not in plan.outputs.topics
        )
        self.drops_tombstones = plan.outputs.discards_tombstones
        self.ends = {name: broker.ends(scanner.partitions(name)) for name in self.ways}
        self.ends |= {name: broker.ends(scanner.partitions(name), stable=True) for name in self.inputs}
        self._configs = {name: broker.config(name) for name in self.ends}
        self.keep_stamps = all(
            self._configs[name]["message.timestamp.type"] == "CreateTime" for name in self.ways
        )
        self.was_reset = any(
            place.offset >= ERA or scanner.topics[place.partition[0]].is_other_than(place.topic_id)
            for place in (*progress.first.places, *progress.lasts[0].places, *progress.first.unique)
            if place.partition[0] in scanner.topics
        )
        """Whether the input or the unique topic has been cut from its end, or made anew."""
        self._late = f"{plan.outputs.topics.get('late')}:".encode()
        self._origins = {
            "{}:{}".format(*part).encode(): scanner.origins[part] for part in scanner.partitions(*self.inputs)
        }
        self.cuts = {name: self._first_left(ends) for name, ends in self.ends.items()}
        """By topic, the timestamp up to which records may be gone."""

    def expired(self, topic: str) -> int:
        """As `cuts`, if it was retention that deleted them. A quiet topic would seem cut lately."""
        millis, size = (int(self._configs[topic].get(f"retention.{unit}") or -1) for unit in ("ms", "bytes"))
        return min(self.cuts[topic], self.now - millis * 1000) if millis >= 0 > size else self.cuts[topic]

    def identify(self, records: Columns) -> tuple[Numbers, Numbers, Numbers, list[int]]:
        """Each record's content, own timestamp and source, and the positions of those that were recovered.

        The headers that the job adds are no part of the content, but for the one that is a part of the key.
        """
        own = Columns(records.keys, records.values, records.timestamps.copy(), records.headers.copy())
        sources, recovered, has_headers = np.full(len(own), NOWHERE), [], any(own.headers)
        for at, found in enumerate(own.headers) if has_headers else ():
            kept = [one for one in found or () if one[0][:6] != "dedup-" or one[0] == TOPIC_HEADER]
            if found and len(kept) < len(found):
                restore_timestamp(own, at)
                own.headers[at], added = kept or None, dict(found)
                if source := added.get(headers.SOURCE):
                    partition, _, offset = source.rpartition(b":")
                    is_known = partition in self._origins and offset.isdigit() and len(offset) < 15
                    sources[at] = self._origins[partition] + int(offset) if is_known else ELSEWHERE
                if (added.get(headers.RECOVERED) or b"").startswith(self._late):
                    recovered.append(at)
        others = [tuple(found) if found else () for found in own.headers] if has_headers else [()] * len(own)
        contents = np.fromiter(map(hash, zip(own.keys, own.values, others, strict=True)), np.int64, len(own))
        return contents, own.stamps(), sources, recovered

    def _first_left(self, ends: Offsets) -> int:
        cut = [{partition: start} for partition, start in self.scanner.broker.starts(ends).items() if start]
        firsts = (next(self.scanner.read(start, ends), None) for start in cut)
        return max((int(own.records.stamps()[0]) if own else self.now for own in firsts), default=NEVER)
