"""Merging several inputs by event time."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.ledger import Times
from dedup_transforms.files.packs import FilePack
from dedup_transforms.files.watermark import HOUR, MOST_STRAYS
from dedup_transforms.formats.blocks import Layout

_FAN_IN: Final = 8


def merge_by_rank(inputs: Sequence[Iterator[FilePack]], layout: Layout) -> Iterator[FilePack]:
    """A stable sort that can be done a pack at a time, since no input's ranks fall."""
    if len(inputs) > _FAN_IN:  # a round costs as much for each input, however little it takes from it
        groups = [inputs[start : start + _FAN_IN] for start in range(0, len(inputs), _FAN_IN)]
        yield from merge_by_rank([merge_by_rank(group, layout) for group in groups], layout)
        return
    waiting = {source: pack for source, packs in enumerate(inputs) if (pack := next(packs, None))}
    while waiting:
        bound, shortest = min((int(pack.ranks[-1]), source) for source, pack in waiting.items())
        parts = []
        for source, pack in waiting.items():
            if count := int(pack.ranks.searchsorted(bound, "right" if source <= shortest else "left")):
                parts.append(pack.part(0, count))
                waiting[source] = pack.part(count)
        if len(parts) == 1:
            yield parts[0]
        else:
            order = np.concatenate([part.ranks for part in parts]).argsort(kind="stable")
            records, *others = zip(*parts, strict=True)
            yield FilePack(
                layout.take(layout.join(records), order), *(np.concatenate(each)[order] for each in others)
            )
        if following := next(inputs[shortest], None):
            waiting[shortest] = following
        else:
            del waiting[shortest]


def with_ranks(packs: Iterator[FilePack], lateness: int) -> Iterator[FilePack]:
    """A record's rank is the highest time so far in its input.

    A stray must not count, or the rest of its input would wait for all the others, and be late. Files can be
    read ahead, so here a leap is a stray only if one of the next times comes back.
    """
    waiting: deque[FilePack] = deque()
    times, reached = np.empty(0, np.int64), NEVER

    def release() -> FilePack:
        nonlocal times, reached
        pack = waiting.popleft()
        valid, ranks = pack.earliest != NEVER, np.full(len(pack.lines), reached)
        ranks[valid] = own = times[: valid.sum()]
        if (own > np.maximum.accumulate(np.r_[reached, own])[:-1] + lateness + HOUR).any():
            ranks[valid] = list(_highest_but_strays(times, len(own), reached, lateness))
        ranks = np.maximum(np.maximum.accumulate(ranks), reached)
        times, reached = times[len(own) :], int(ranks[-1])
        return pack._replace(ranks=ranks)

    for pack in packs:
        waiting.append(pack)
        times = np.r_[times, pack.earliest[pack.earliest != NEVER]]
        while waiting and len(times) - (waiting[0].earliest != NEVER).sum() >= MOST_STRAYS:
            yield release()
    while waiting:
        yield release()


def _highest_but_strays(times: Times, count: int, reached: int, lateness: int) -> Iterator[int]:
    for after, time in enumerate(times[:count].tolist(), 1):
        if reached != NEVER and time > reached + lateness + HOUR:
            following = times[after : after + MOST_STRAYS]
            if ((following >= reached - lateness) & (following < time - lateness - HOUR)).any():
                time = reached
        reached = max(reached, time)
        yield reached
