"""Keeping a shard's keys as a log of changes in bags, with a copy in the worker's cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from dedup_transforms.core.shard import bags
from dedup_transforms.core.shard.effects import Count, Gauge
from dedup_transforms.core.shard.names import LOG_STATE
from dedup_transforms.core.shard.state import CachedState, StepContext

Kept = TypeVar("Kept", bound=CachedState)


class LogFormat(Protocol[Kept]):
    def load(self, parts: Iterable[bytes], floor: int) -> Kept:
        """A bag promises no order."""

    def is_bloated(self, copy: Kept, log_bytes: int) -> bool: ...

    def write(self, step: StepContext, copy: Kept) -> None:
        """Appends the whole copy to an empty log."""


@contextmanager
def borrow(step: StepContext, log: LogFormat[Kept]) -> Iterator[Kept]:
    """Lends the log's copy. Whoever changes it appends the change."""
    header, state = step.header, step.state
    copy: Any = state.cache.take(header.token) if step.copy is None else step.copy
    # A worker can outlive its job, and meet the same state again under another cap.
    if copy is None or copy.rules != step.rules:
        copy = log.load(bags.read(step, LOG_STATE) if header.bag_bytes else (), header.floor)
        step.do(Count("state_reloads", bool(header.bag_bytes)))
    step.copy = copy
    must_split = bags.has_one_large_log(step)

    yield copy

    if must_split or log.is_bloated(copy, header.bag_bytes):
        bags.clear(step, LOG_STATE)
        header.bag_bytes = 0
        log.write(step, copy)
    header.next_deadline = copy.next_deadline()
    header.token = state.cache.put(header.token, copy)


def append(step: StepContext, part: bytes, overhead: int = 0) -> None:
    bags.add(step, LOG_STATE, part)
    step.header.bag_bytes += len(part) + overhead


def report_keys(step: StepContext, before: int, after: int, forgotten: int) -> None:
    step.do(
        Count("keys_held", after - before),
        Count("keys_forgotten", forgotten),
        Gauge(f"keys_held_in_shard_{step.state.number}", after),
    )
