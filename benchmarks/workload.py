"""The records that every benchmark uses, and the counts that a right answer has."""

import heapq
import random
import uuid
from collections.abc import Iterator
from typing import Any

START_MS = 1_700_000_000_000
DISORDER_MS = 2_000
LATENESS_S = 60
PAYLOAD_BYTES = 100


def events(
    count: int, retries: float = 0.1, hot_key: bool = False, per_second: int = 1_000, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Yields `count` records with an `id`, a `time` in ms and a `payload`, at most 2 s out of order.

    The share `retries` of them are copies of a recent record. With `hot_key`, every second record has one
    and the same id. None is late, so the number of distinct ids is the number of unique records.
    """
    rng = random.Random(seed)
    in_flight: list[tuple[int, int, dict[str, Any]]] = []
    record: dict[str, Any] | None = None
    for serial in range(count):
        now = START_MS + serial * 1000 // per_second
        if record is None or rng.random() >= retries:
            number = 0 if hot_key and serial % 2 else rng.getrandbits(128)
            payload = rng.randbytes(PAYLOAD_BYTES // 2).hex()
            record = {"id": str(uuid.UUID(int=number)), "time": now, "payload": payload}
        heapq.heappush(in_flight, (record["time"] + rng.randrange(DISORDER_MS), serial, dict(record)))
        while in_flight and in_flight[0][0] <= now:
            yield heapq.heappop(in_flight)[2]
    yield from (record for _, _, record in sorted(in_flight))
