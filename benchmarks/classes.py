"""Speed and memory of the plain classes, each beside what one would use instead.

Run `python -m benchmarks.classes [bounded] [content] [capacity] [similar]`.
It needs cachetools and redis-server.
"""

import asyncio
import multiprocessing
import random
import statistics
import sys
import threading
import time
import tracemalloc
import uuid
from pathlib import Path

import cachetools
from xxhash import xxh3_128_digest

from benchmarks.workload import events
from dedup_transforms import (
    AsyncContentDeduplicator,
    BoundedDedupe,
    ContentDeduplicator,
    NearDuplicateFilter,
)
from tests.plain.servers import running_cluster, running_server

RUNS = 5
BATCH = 1000


def compare(sides):
    """Runs the sides in turn. Each is a function that counts new values, its values, and the right count."""
    rates = {name: [] for name in sides}
    for _ in range(RUNS):
        for name, (count_new, values, expected) in sides.items():
            start = time.perf_counter()
            counted = count_new(values)
            rates[name].append(len(values) / (time.perf_counter() - start))
            assert counted == expected, f"{name} let {counted} through, not {expected}"
    baseline = statistics.median(next(iter(rates.values())))
    for name, each in rates.items():
        rate = statistics.median(each)
        print(f"  {name:38}{rate:11,.0f}/s  ({min(each):,.0f} to {max(each):,.0f})  {rate / baseline:.1f}x")


def batches(values):
    return (values[start : start + BATCH] for start in range(0, len(values), BATCH))


def locked(cache):
    lock = threading.Lock()

    def try_mark_seen(value):
        with lock:
            if value in cache:
                return False
            cache[value] = None
            return True

    return try_mark_seen


def bounded(cap=100_000):
    print(f"BoundedDedupe: a cap of {cap:,}, and 500,000 ids of which 10% are retries")
    makers = {
        "cachetools.FIFOCache under a lock": lambda: locked(cachetools.FIFOCache(cap)),
        "cachetools.LRUCache under a lock": lambda: locked(cachetools.LRUCache(cap)),
        "try_mark_seen": lambda: BoundedDedupe(cap).try_mark_seen,
    }

    def in_bulk(values):
        return sum(map(sum, map(BoundedDedupe(cap).try_mark_seen_many, batches(values))))

    ids = [record["id"] for record in events(500_000)]
    sides = {name: lambda values, make=make: sum(map(make(), values)) for name, make in makers.items()}
    compare({name: (side, ids, len(set(ids))) for name, side in {**sides, "in bulk": in_bulk}.items()})
    for name, make in makers.items():
        tracemalloc.start()
        mark = make()
        for number in range(3 * cap):
            mark(f"{number:036}")
        print(f"  {name:38}{tracemalloc.get_traced_memory()[0] / cap:6.0f} bytes a key")
        tracemalloc.stop()


def content():
    print(f"ContentDeduplicator: 136-byte messages, 10% retries, batches of {BATCH}")
    messages = [record["id"] + record["payload"] for record in events(100_000)]
    many, few = ((part, len(set(part))) for part in (messages, messages[:5000]))
    with running_server() as server, running_cluster() as nodes:

        def one_set_each(values):
            server.client.flushall()
            return sum(
                bool(server.client.set(xxh3_128_digest(v.encode()), 1, nx=True, ex=600)) for v in values
            )

        def side(url, batched):
            def count_new(values):
                with ContentDeduplicator("10m", uuid.uuid4().hex[:7], url) as seen:
                    return sum(
                        map(len, map(seen.filter, batches(values))) if batched else map(seen.is_new, values)
                    )

            return count_new

        def claimed(url):
            def count_new(values):
                count = 0
                with ContentDeduplicator("10m", uuid.uuid4().hex[:7], url) as seen:
                    for value in values:
                        with seen.claim(value) as is_new:
                            count += is_new
                return count

            return count_new

        async def submitted(values):
            async with AsyncContentDeduplicator("10m", uuid.uuid4().hex[:7], server.url) as seen:
                return sum([await answer for answer in [await seen.submit(value) for value in values]])

        compare(
            {
                "one SET NX EX a message": (one_set_each, *few),
                "Redis, filter": (side(server.url, True), *many),
                "Redis, asyncio submit": (lambda values: asyncio.run(submitted(values)), *many),
                "Redis Cluster of three, filter": (side(nodes[0].url, True), *many),
                "memory, filter": (side(None, True), *many),
                "memory, is_new": (side(None, False), *many),
                "Redis, is_new": (side(server.url, False), *few),
                "memory, claim": (claimed(None), *few),
                "Redis, claim": (claimed(server.url), *few),
            }
        )


def fill(url, keys=3_000_000):
    """Returns this process's peak memory in MB."""
    seen = ContentDeduplicator("1h", "default", url)
    assert sum(len(seen.filter(part)) for part in batches(range(keys))) == keys
    assert not seen.filter(range(0, keys, 1000))
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def capacity():
    print("ContentDeduplicator: 3 million keys")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(f"  in memory: the whole process peaks at {pool.apply(fill, [None]):.0f} MB")
    with running_server() as server:
        fill(server.url)
        memory = server.client.info("memory")
        print(f"  in Redis: the server's process holds {memory['used_memory_rss'] / 1e6:.0f} MB")


def similar():
    print("NearDuplicateFilter: new texts of 12 random words, as more are held")
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("ghijklmnopqrstuvwxyz", k=6)) for _ in range(20_000)]
    seen = NearDuplicateFilter()
    for held in (1000, 10_000, 100_000):
        texts = [" ".join(rng.choices(vocabulary, k=12)) for _ in range(held - len(seen) + 2000)]
        list(seen.filter(texts[2000:]))
        start = time.perf_counter()
        list(seen.filter(texts[:2000]))
        print(f"  {held:9,} held {2000 / (time.perf_counter() - start):9,.0f}/s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bounded, content, capacity, similar)}
    for name in sys.argv[1:] or parts:
        parts[name]()
