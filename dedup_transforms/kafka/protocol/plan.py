"""What a job is asked to read and to write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Protocol
from uuid import uuid4

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.rules.table import LOW, Rows
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.protocol.reading import Problem
from dedup_transforms.kafka.records import value_parser


class Insert(Protocol):
    @property
    def table(self) -> str: ...

    @property
    def name(self) -> str:
        """That of the table, and of its database."""

    def __call__(self, records: Columns) -> Mapping[int, Problem]:
        """Stores them so that doing it again changes nothing. Returns the problems of those it refused."""


INLINE: Final = "inline"
"""The job of every process that runs with no runner."""


@dataclass(frozen=True)
class Source:
    topics: tuple[str, ...]
    group_id: str | None = None
    start_from: str = "earliest"
    allow_lost_input: bool = False

    @classmethod
    def from_settings(
        cls, topics: str | Sequence[str], group_id: str | None, start_from: str, allow_lost_input: bool
    ) -> "Source":
        names = tuple(dict.fromkeys(topics)) if isinstance(topics, list | tuple) else (topics,)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise SettingError(
                "$topics must be a topic's name or a list of them, not $given", given=brief(topics)
            )
        if start_from not in ("earliest", "latest"):
            raise SettingError(
                '$start_from must be "earliest" or "latest", not $given', given=brief(start_from)
            )
        return cls(tuple(map(str, names)), group_id, start_from, allow_lost_input)


@dataclass(frozen=True)
class Target:
    name: str
    """The unique topic's, if there is one. The progress topic and the transactional ids are named for it."""
    topics: Mapping[str, str]
    """By output."""
    seen_since: int | None = None
    insert: Insert | None = None
    allow_lost_output: bool = False
    discards_tombstones: bool = False
    has_trial: bool = False
    """See trial.py."""

    @classmethod
    def of(cls, source: Source, topics: Mapping[str, str], insert: Insert | None, **rest: Any) -> "Target":
        """With no unique topic, it is named for its first input and for what it fills."""
        filled = xxh3_64_hexdigest((insert.name if insert else min(topics.values())).encode())[:8]
        return cls(
            topics.get("unique") or f"{source.topics[0][:200]}-{filled}", topics, insert=insert, **rest
        )

    @property
    def unique(self) -> str | None:
        return self.topics.get("unique")

    @property
    def table(self) -> str:
        return self.insert.table if self.insert else ""

    @property
    def progress(self) -> str:
        return f"{self.name}-dedup-progress"

    def transactional_id(self, lane: int) -> str:
        """No topic's name has a colon, so no other job has these."""
        return f"dedup-transforms-{self.name}" + (f":{lane}" if lane else "")


class Routing(msgspec.Struct, frozen=True, array_like=True):
    """Which lane a key belongs to. A lane owns whole shards, so no other moves their horizons."""

    lanes: int = 1
    shards: int = 1

    @classmethod
    def of(cls, lanes: int, shards: int) -> "Routing":
        return cls(lanes, shards if shards % lanes else lanes)

    def lanes_of(self, rows: Rows) -> NDArray[np.int64]:
        return rows[:, LOW] % self.shards % self.lanes


@dataclass(frozen=True)
class Plan:
    source: Source
    settings: Settings = field(default_factory=Settings)
    target: Target | None = None
    routing: Routing = field(default_factory=Routing)
    job: str = field(default_factory=lambda: uuid4().hex)
    """Names this submission, which a runner may start many times."""
    is_proven: bool = False
    """Whether its parser has given a valid record, by the progress topic."""

    @property
    def parser(self) -> str:
        parse = value_parser(self.settings.parse)
        if hasattr(parse, "has_schemas"):
            return str(parse.url)
        named = parse if hasattr(parse, "__name__") else type(parse)
        return f"{getattr(named, '__module__', '')}:{named.__name__}"

    @property
    def outputs(self) -> Target:
        assert self.target is not None
        return self.target


def check_topics(inputs: Sequence[str], topics: Mapping[str, str]) -> None:
    unique = topics.get("unique")
    for output, topic in topics.items():
        if not isinstance(topic, str) or not topic:
            raise SettingError(f"${output} must be a topic's name, not $given", given=brief(topic))
        if topic in inputs:
            raise ValueError(f"the topic {topic} is the input, and can't be an output too")
        if unique and output != "unique" and topic in (unique, Target(unique, {}).progress):
            use = "unique records" if topic == unique else "the job's progress"
            raise ValueError(f"the topic {topic} is for {use}, and can't take others too")
