"""Spreading a shard's log, and the records that wait, over bags that are each small enough to read.

Flink sends a whole bag in one message, so a large one can be written but never restored. Each of the two is
therefore a *shelf*: the bag of its own name, and then as many of the shard's spare bags as it has filled.
The header lists them. A part that no bag could hold is cut into pieces, each in a bag of its own.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from dedup_transforms.core.shard.effects import Append, Clear, Warn
from dedup_transforms.core.shard.names import LOG_STATE, SPARE_BAGS
from dedup_transforms.core.shard.state import Bag, StepContext

MOST_BYTES: Final = 16_000_000
PART_OVERHEAD: Final = 8  # a runner stores each part's length
_FEW_SPARES: Final = 8


def add(step: StepContext, shelf: str, part: bytes) -> None:
    bags = step.header.bags[shelf] = _listed(step, shelf)
    room = MOST_BYTES - PART_OVERHEAD
    if not bags[-1].is_piece and bags[-1].size + len(part) <= room:
        _append(step, bags[-1], part)
        return
    used = {bag.name for listed in step.header.bags.values() for bag in listed}
    spares, starts = [name for name in SPARE_BAGS if name not in used], range(0, len(part), room)
    if len(spares) - len(starts) < _FEW_SPARES:
        step.do(nearly_full(step))
    if len(spares) < len(starts):  # a bag that is too large may still be read, so that is better than failing
        _append(step, min((bag for bag in bags if not bag.is_piece), key=lambda bag: bag.size), part)
        return
    for name, start in zip(spares, starts, strict=False):
        bags.append(Bag(name, is_piece=len(starts) > 1, continues=start != starts[-1]))
        _append(step, bags[-1], part[start : start + room])


def read(step: StepContext, shelf: str) -> Iterator[bytes]:
    """The parts, in no certain order."""
    return _parts(step, _listed(step, shelf))


def take_some(step: StepContext, shelf: str) -> list[bytes]:
    """Removes and returns the parts of the shelf's first bag. It is `is_listed` while more are left."""
    bags = _listed(step, shelf)
    count = 1 + next(at for at, bag in enumerate(bags) if not bag.continues)
    parts = list(_parts(step, bags[:count]))
    _drop(step, shelf, count)
    return parts


def clear(step: StepContext, shelf: str) -> None:
    _drop(step, shelf, len(_listed(step, shelf)))


def is_listed(step: StepContext, shelf: str) -> bool:
    return shelf in step.header.bags


def has_one_large_log(step: StepContext) -> bool:
    """As state of format 1 may. It is read whole once more, and rewritten."""
    return not is_listed(step, LOG_STATE) and step.header.bag_bytes > MOST_BYTES


def nearly_full(step: StepContext) -> Warn:
    return Warn(
        "full",
        f"Shard {step.state.number} is near or past the most that it can be sure to restore: 20 million keys,"
        " or 900 MB of texts, versions, pinned keys and waiting records. Beyond that it is read in messages"
        " of over 16 MB, which a runner may fail to send. Start the job with more shards or less"
        " allowed_lateness, or see that the watermark moves.",
    )


def _listed(step: StepContext, shelf: str) -> list[Bag]:
    return step.header.bags.get(shelf) or [Bag(shelf, step.header.bag_bytes if shelf == LOG_STATE else 0)]


def _append(step: StepContext, bag: Bag, part: bytes) -> None:
    step.do(Append(bag.name, part))
    bag.size += len(part) + PART_OVERHEAD


def _parts(step: StepContext, bags: Iterable[Bag]) -> Iterator[bytes]:
    pieces: list[bytes] = []
    for bag in bags:
        for part in step.state.read_bag(bag.name):
            pieces.append(part)
            if not bag.continues:
                yield b"".join(pieces)
                pieces = []


def _drop(step: StepContext, shelf: str, count: int) -> None:
    bags = _listed(step, shelf)
    step.do(*(Clear(bag.name) for bag in bags[:count]))
    step.header.bags.pop(shelf, None)
    if bags[count:]:
        step.header.bags[shelf] = bags[count:]
