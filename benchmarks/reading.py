"""What it costs to read a record, for each way to say the key: python -m benchmarks.reading"""

import json
import time

from benchmarks.workload import events
from dedup_transforms import CONTENT, Expression
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.parsed import Beside
from dedup_transforms.core.settings import Settings

RECORDS = 5_000
ROUNDS = 30
SIDES = {
    "A top-level key": {"key": "id"},
    "A Kafka key or header": {"key": "$key"},
    "A nested key": {"key": "meta.id"},
    "Two fields": {"key": ["id", "version"]},
    "compare of one field": {"key": "id", "compare": "payload"},
    "CONTENT": {"key": CONTENT},
    "Keeping the latest": {"key": "id", "keeps_latest": True, "order_by": "version"},
    "An expression": {"key": Expression("id || version")},
}


def main() -> None:
    records = [{**record, "version": serial + 1} for serial, record in enumerate(events(RECORDS))]
    flat = [json.dumps(record).encode() for record in records]
    ids = [record.pop("id") for record in records]
    nested = [json.dumps({"meta": {"id": id}, **r}).encode() for id, r in zip(ids, records, strict=True)]
    beside = {"$key": [id.encode() for id in ids]}
    best = dict.fromkeys(SIDES, float("inf"))
    for _ in range(ROUNDS):
        for side, arguments in SIDES.items():
            settings = Settings.of(event_time="time", **arguments)
            start = time.process_time()
            parsed = JsonReader(settings.fields).read(nested if arguments["key"] == "meta.id" else flat)
            reading = Extractor(settings).read(
                Beside(parsed, RECORDS, beside) if arguments["key"] == "$key" else parsed, wall_clock()
            )
            best[side] = min(best[side], time.process_time() - start)
            assert len(reading.valid) == RECORDS
    for side, seconds in best.items():
        print(f"{side:24}{seconds / RECORDS * 1e6:5.2f} µs a record")


if __name__ == "__main__":
    main()
