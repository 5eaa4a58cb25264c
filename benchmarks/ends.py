"""A source and a sink in memory. Being in a module of their own keeps them out of Beam's pickles."""

import json
from collections.abc import Iterator
from typing import Any

source: list[Any] = []
sink: list[Any] = []


def read(_: bytes) -> Iterator[Any]:
    yield from source


def write_id(record: Any) -> None:
    sink.append(record["id"])


def write_json(record: Any) -> None:
    sink.append(json.dumps(record))
