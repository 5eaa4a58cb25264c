"""How the sharded layout's speed and size go with the number of keys held, and with a year's jump in time."""

import argparse
import logging
import tracemalloc
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.metrics import Metrics, MetricsFilter

from benchmarks.measure import compare, timed
from dedup_transforms import DeduplicateBatches, DeduplicateEvents
from dedup_transforms.core.rules.first import FirstLedger
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, Rules
from dedup_transforms.testing import run_stream, watermark

PACK = 4_096


def fill(ledger: FirstLedger, held: int, start: int, stop: int) -> None:
    """One new key a microsecond, a tenth of them sent twice, with a lateness that keeps `held` of them."""
    rng = np.random.default_rng(start)
    for now in range(start, stop, PACK):
        rows = make_rows(rng.bytes(16 * PACK), np.arange(now, now + PACK))
        ledger.judge(np.concatenate([rows, rows[: PACK // 10]]), now - held)


def ledger_rate(held: int) -> float:
    """One shard of the default number, over a whole turnover of its keys."""
    ledger, share = FirstLedger(Rules()), held // DEFAULT_SHARDS
    fill(ledger, share, 0, share)
    count = max(share, 1_000_000)
    return 1.1 * count / timed(lambda: fill(ledger, share, share, share + count))


def hot_key_rate(held: int) -> float:
    """One key that is emitted every 5 ms, as its marks fill the lateness and then turn over."""
    rules = Rules(held * 5_000, lifetime=5_000)
    ledger, packs = FirstLedger(rules), np.arange(2 * held).reshape(-1, 1_000) * rules.span

    def work() -> None:
        for times in packs:
            ledger.judge(make_rows(bytes(16 * len(times)), times), int(times[0]) - rules.lateness)

    return packs.size / timed(work)


def bytes_per_key(held: int) -> tuple[float, float]:
    """What Python and NumPy hold between packs, at its lowest and highest over two turnovers."""
    tracemalloc.start()
    ledger, sizes = FirstLedger(Rules()), []
    for now in range(0, 3 * held, PACK):
        fill(ledger, held, now, now + PACK)
        sizes += [tracemalloc.get_traced_memory()[0] / len(ledger)] * (now > held)
    tracemalloc.stop()
    return min(sizes), max(sizes)


def batches(_: bytes, count: int, distinct: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, count, 100_000):
        yield pa.record_batch({"id": np.arange(start, start + 100_000) % distinct})


def pipeline_rate(count: int, distinct: int) -> float:
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    out = pipeline | beam.Impulse() | beam.FlatMap(batches, count, distinct) | DeduplicateBatches("id")
    out.unique | beam.Map(lambda batch: Metrics.counter("bench", "rows").inc(batch.num_rows))
    results = []
    seconds = timed(lambda: results.append(pipeline.run()))
    [rows] = results[0].metrics().query(MetricsFilter().with_namespace("bench"))["counters"]
    if rows.committed != distinct:
        raise SystemExit("the sides disagree")
    return count / seconds


def stream_seconds(step: int, layout: str) -> float:
    steps = [each for n in range(5) for each in ({"id": n}, watermark(1_600_000_000 + n * step))]
    return timed(lambda: run_stream(DeduplicateEvents("id", allowed_lateness=60, layout=layout), steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    logging.disable(logging.WARNING)
    few, many = "100,000 keys", "10,000,000 keys"
    compare(
        "A ledger alone", {few: lambda: ledger_rate(10**5), many: lambda: ledger_rate(10**7)}, [few], runs
    )
    hot = {"a minute": lambda: hot_key_rate(12_000), "an hour": lambda: hot_key_rate(720_000)}
    compare("One key with a lifetime of 5 ms, by lateness", hot, ["a minute"], runs)
    sides = {few: lambda: pipeline_rate(10**7, 10**5), many: lambda: pipeline_rate(10**7, 10**7)}
    compare("10,000,000 rows through DeduplicateBatches", sides, [few], runs)
    print("\nBytes of memory a key: {:.1f} to {:.1f}".format(*bytes_per_key(1_000_000)))
    for layout in ("sharded", "per_key"):
        steady, jumping = (stream_seconds(step, layout) for step in (1, 365 * 86_400))
        print(f"A ten-step TestStream, {layout}: {steady:.1f} s; with jumps of a year: {jumping:.1f} s")


if __name__ == "__main__":
    main()
