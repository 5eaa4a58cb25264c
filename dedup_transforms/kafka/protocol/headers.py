"""The headers that say why a record took a side output, and where it came from."""

import json
from typing import Final

from dedup_transforms.core.micros import show_time
from dedup_transforms.kafka.client.batch import Header, Partition
from dedup_transforms.kafka.protocol.position import ERA
from dedup_transforms.kafka.protocol.reading import Problem

SOURCE: Final = "dedup-source"
HORIZON: Final = "dedup-horizon"
MESSAGE: Final = "dedup-message"
RECOVERED: Final = "dedup-recovered"
_LONGEST: Final = 1000


def source(partition: Partition, offset: int) -> Header:
    return SOURCE, f"{partition[0]}:{partition[1]}:{offset % ERA}".encode()


def horizon(time: int) -> Header:
    return HORIZON, show_time(time).encode()


def reason(problem: Problem) -> list[Header]:
    message = problem.msg[:_LONGEST].encode(errors="replace")
    return [("dedup-reason", problem.reason.encode()), (MESSAGE, message)]


def match(key: object, held_time: int) -> list[Header]:
    """A key of text or bytes stands as it is, and any other as JSON."""
    if not isinstance(key, bytes):
        text = (
            key if isinstance(key, str) else json.dumps(key, ensure_ascii=False, default=str, skipkeys=True)
        )
        key = text.encode(errors="replace")
    return [("dedup-key", key[:_LONGEST]), ("dedup-held-time", show_time(held_time).encode())]
