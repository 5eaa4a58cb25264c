"""The key encoding of a whole column at once. It repeats keys.py's answer faster, and tests hold it to that.

Each step is one call over a column, so that the interpreter does nothing for a single value.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from itertools import accumulate, chain, pairwise, repeat
from types import NoneType
from typing import Any, Final
from uuid import UUID

from dedup_transforms.core.records.keys import TEXT_TAG, TextUUID, encode_key

Encoded = Sequence[bytes]

_AT_ONCE: Final = 1024
_MOST_DEPTH: Final = 32
_SCALARS: Final = frozenset({bool, NoneType, float, Decimal, datetime, date, UUID})


def encode_column(values: Sequence[Any], ignored: Collection[Any] = ()) -> list[bytes]:
    """Gives b"" for values that it leaves to `encode_content`: those near one that is not plain data.

    `ignored` are members to leave out of the values, which are then mappings.
    """
    encoded: list[bytes] = []
    for start in range(0, len(values), _AT_ONCE):
        some = values[start : start + _AT_ONCE]
        try:
            encoded += _encode_dicts(some, _MOST_DEPTH, ignored) if ignored else _encode(some, _MOST_DEPTH)
        except (TypeError, ValueError, ArithmeticError):
            encoded += [b""] * len(some)
    return encoded


def join_columns(columns: Sequence[Encoded]) -> list[bytes]:
    """The encoding of each row as a list, or b"" if one of its parts is."""
    joined = _frame(b"l", [(b"", column) for column in columns])
    for column in columns:
        if not all(column):
            joined = [whole if part else b"" for whole, part in zip(joined, column, strict=True)]
    return joined


def _encode(values: Sequence[Any], depth: int) -> Encoded:
    if len(kinds := set(map(type, values))) != 1:
        return _in_groups(values, map(type, values), partial(_encode, depth=depth))
    kind = kinds.pop()
    if kind is str:
        texts = ("s" + "\0s".join(values)).encode("utf-8", "surrogatepass").split(b"\0")
        return texts if len(texts) == len(values) else list(map(encode_key, values))
    if kind is TextUUID:
        return _encode(list(map(str, values)), depth)
    if kind is int:
        return (b"i%x " * len(values) % tuple(values)).split()
    if kind is bytes:
        return [TEXT_TAG + value for value in values]
    if kind in _SCALARS:
        if kind is datetime:  # two that are equal can be an hour apart
            return list(map(encode_key, values))
        return list(map({value: encode_key(value) for value in set(values)}.__getitem__, values))
    if kind is dict and depth:
        return _encode_dicts(values, depth)
    if kind is list and depth:
        parts = _encode(list(chain.from_iterable(values)), depth - 1)
        framed = _frame(b"", [(b"", parts)])
        bounds = pairwise(accumulate(map(len, values), initial=0))
        return [b"l" + b"".join(framed[start:end]) for start, end in bounds]
    raise TypeError


def _encode_dicts(values: Sequence[Any], depth: int, ignored: Collection[Any] = ()) -> Encoded:
    names = list(values[0])
    if list(chain.from_iterable(values)) != names * len(values):  # no dict has a name twice
        return _in_groups(values, map(tuple, values), partial(_encode_dicts, depth=depth, ignored=ignored))
    if not all(type(name) is str for name in names):  # 1 equals True
        raise TypeError
    members = list(chain.from_iterable(map(dict.values, values)))
    labels = {at: encode_key(name) for at, name in enumerate(names) if name not in ignored}
    columns = [
        (b"%d:%b" % (len(label), label), _encode(members[at :: len(names)], depth - 1))
        for at, label in labels.items()
    ]
    return _frame(b"m", sorted(columns)) if columns else [b"m"] * len(values)


def _in_groups(
    values: Sequence[Any], kinds: Iterable[Hashable], encode: Callable[[list[Any]], Encoded]
) -> Encoded:
    groups = defaultdict(list)
    for position, kind in enumerate(kinds):
        groups[kind].append(position)
    encoded = [b""] * len(values)
    for positions in groups.values():
        for position, value in zip(positions, encode([values[at] for at in positions]), strict=True):
            encoded[position] = value
    return encoded


def _frame(tag: bytes, columns: list[tuple[bytes, Encoded]]) -> list[bytes]:
    """For each row: the tag, then each column's label, the length of its value, and that value."""
    pieces: list[Iterable[bytes]] = []
    for label, column in columns:
        lengths = list(map(len, column))
        heads = {length: b"%b%b%d:" % (tag, label, length) for length in set(lengths)}
        pieces += [repeat(*heads.values()) if len(heads) == 1 else map(heads.__getitem__, lengths), column]
        tag = b""
    return list(map(b"".join, zip(*pieces, strict=False)))
