"""Judging bounded input in order of event time, so that the order in which it came doesn't matter."""

from collections.abc import Iterable, Iterator
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.ledger import rows_from_bytes
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import LATE, Rules
from dedup_transforms.core.rules.table import HIGH, LOW, TIME, Rows
from dedup_transforms.core.shard.effects import Effect, Emit, ReportLate
from dedup_transforms.core.shard.messages import Item, decode_pack
from dedup_transforms.core.shard.winners import Rank

_MOST_IN_AN_EMIT: Final = 4096


def judge_in_order(encoded: Iterable[bytes], rules: Rules, rank: Rank, explains: bool) -> Iterator[Effect]:
    """`encoded` are the packs of all the records and seeds of their keys, with an item for each record."""
    packs = list(map(decode_pack, encoded))
    ledger = new_ledger(rules)
    if floors := [pack.seed_floor for pack in packs if pack.seed_floor is not None]:
        seeds = rows_from_bytes(b"".join(pack.rows for pack in packs if pack.seed_floor is not None), rules)
        ledger.apply([ledger.encode(seeds[np.lexsort(seeds.T[::-1])])], max(floors))
    rows = rows_from_bytes(b"".join(pack.rows for pack in packs if pack.seed_floor is None), rules)
    items = [item for pack in packs for item in pack.items]
    order = _order(rows, items, rank)
    for start in range(0, len(order), _MOST_IN_AN_EMIT):
        chosen = order[start : start + _MOST_IN_AN_EMIT]
        own = rows[chosen]
        verdicts, _, held_times = ledger.judge(own, NEVER, explains=explains)
        if LATE in verdicts:
            yield ReportLate(own[verdicts == LATE, TIME], ledger.floor)
        explained = None if held_times is None else held_times.tolist()
        yield Emit(verdicts.tobytes(), [items[at] for at in chosen], explained)


def _order(rows: Rows, items: list[Item], rank: Rank) -> list[int]:
    """Keys don't affect each other, so each key's records are put together: by time, and then by rank."""
    by_time = np.lexsort((rows[:, TIME], rows[:, LOW], rows[:, HIGH]))
    places = rows[by_time][:, [HIGH, LOW, TIME]]
    bounds = np.flatnonzero(np.concatenate([[True], (places[1:] != places[:-1]).any(axis=1), [True]]))
    order: list[int] = by_time.tolist()
    for tie in np.flatnonzero(np.diff(bounds) > 1).tolist():
        span = slice(bounds[tie], bounds[tie + 1])
        if len({items[at] for at in order[span]}) > 1:
            order[span] = sorted(order[span], key=lambda at: rank(items[at]))
    return order
