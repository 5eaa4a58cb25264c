"""Keeping each key's latest version of bounded input, with the same result in whatever order it comes.

No record is known to have won until all are in. So packs are grouped by key, and a group is read twice: to
find the winners, and to judge each record by them. Only the winners and one pack are ever in memory.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from dedup_transforms.core.rules.latest import make_entries
from dedup_transforms.core.rules.ledger import rows_from_bytes, rows_to_bytes
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, SUPERSEDED, UNIQUE, Rules
from dedup_transforms.core.shard.effects import Effect, Emit
from dedup_transforms.core.shard.messages import Item, Pack, decode_pack

Rank = Callable[[Item], Any]
"""Of a key's records with the highest version, the one that ranks lowest wins."""


@dataclass(slots=True)
class _Winner:
    version: bytes
    digest: int
    item: Item
    rank: Any = None
    """It is worked out only for a tie."""
    has_left: bool = False


def shed(pack: Pack, rules: Rules) -> tuple[Pack, list[Effect]]:
    """Sends on the records that their own pack supersedes, so that few of a hot key's are grouped."""
    rows, highest = rows_from_bytes(pack.rows, rules), dict[bytes, bytes]()
    entries = make_entries(rows, pack.versions)
    for key, _, _, version in entries:
        if version > highest.get(key, b""):
            highest[key] = version
    stays = np.array([version == highest[key] for key, _, _, version in entries], np.bool_)
    if stays.all():
        return pack, []
    items, versions = list(compress(pack.items, stays)), list(compress(pack.versions, stays))
    verdicts = np.full(len(rows) - len(items), SUPERSEDED, np.uint8)
    superseded = Emit(verdicts.tobytes(), list(compress(pack.items, ~stays)))
    rest = Pack(rows_to_bytes(rows[stays]), items, versions=versions)
    return rest, [superseded]


def judge_group(packs: Iterable[bytes], rules: Rules, rank: Rank) -> Iterator[Effect]:
    """`packs` hold all the records of their keys, and are iterated twice."""
    winners = _find_winners(packs, rules, rank)
    for pack in map(decode_pack, packs):
        rows, verdicts = rows_from_bytes(pack.rows, rules), bytearray()
        for (key, _, digest, version), item in zip(
            make_entries(rows, pack.versions), pack.items, strict=True
        ):
            winner = winners[key]
            if version < winner.version:
                verdicts.append(SUPERSEDED)
            elif winner.has_left or item != winner.item:
                verdicts.append(DUPLICATES if digest == winner.digest else CONFLICTS)
            else:
                verdicts.append(UNIQUE)
                winner.has_left = True
        yield Emit(bytes(verdicts), pack.items)


def _find_winners(packs: Iterable[bytes], rules: Rules, rank: Rank) -> dict[bytes, _Winner]:
    winners: dict[bytes, _Winner] = {}
    for pack in map(decode_pack, packs):
        entries = make_entries(rows_from_bytes(pack.rows, rules), pack.versions)
        for (key, _, digest, version), item in zip(entries, pack.items, strict=True):
            winner = winners.get(key)
            if winner is None or version > winner.version:
                winners[key] = _Winner(version, digest, item)
            elif version == winner.version and item != winner.item:
                if winner.rank is None:
                    winner.rank = rank(winner.item)
                if (own := rank(item)) < winner.rank:
                    winners[key] = _Winner(version, digest, item, own)
    return winners
