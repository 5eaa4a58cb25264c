"""Reading the progress topic. Partition N is lane N's history: its places, its verdicts and its changes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

import msgspec

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.batch import Fetch, Offsets, Partition
from dedup_transforms.kafka.client.broker import Broker, scan
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol import older
from dedup_transforms.kafka.protocol.entry import FORMAT, Entry, Stretch

_FIRST_LOOK: Final = 32


class Changelog:
    """What one partition held when this was made.

    It waits for an open transaction, so fence the lane first, or give `stable` for a view that may be stale.
    """

    def __init__(self, broker: Broker, partition: Partition, stable: bool = False) -> None:
        self._broker, self.partition = broker, partition
        self.start = broker.starts([partition])[partition]
        self.end = broker.ends([partition], stable)[partition]

    def last(self) -> Entry | None:
        for offset in self._further_back():
            last = None
            for last in self._opened_from(offset):  # noqa: B007
                pass
            if last:
                return last
        return None

    def first_number(self) -> int | None:
        return next((entry.number for entry in self._from(self.start)), None)

    def since(self, is_early_enough: Callable[[Entry], bool]) -> Iterator[Entry]:
        """From the last entry that is early enough, or else from the first that is left."""
        for offset in self._further_back():
            if (first := next(self._opened_from(offset), None)) and is_early_enough(first):
                break
        chosen = None
        entries = self._opened_from(offset)
        for entry in entries:
            if not is_early_enough(entry):
                yield from [chosen, entry] if chosen else [entry]
                yield from entries
                return
            chosen = entry
        yield from [chosen] if chosen else []

    def changes(self, keyset: str, stretches: Iterable[Stretch], after: int = -1) -> Iterator[Entry]:
        """The entries of these stretches, and between them, whose numbers are above `after`."""
        if not (needed := [stretch for stretch in stretches if stretch.last > after]):
            return
        expected = max(needed[0].first, after + 1)
        for entry in self._from(max(needed[0].offset, self.start)):
            if entry.generation.keyset == keyset and entry.number >= expected:
                if entry.number > expected:
                    break
                yield entry
                if (expected := expected + 1) > needed[-1].last:
                    return
        raise Interrupted(f"entries of {brief(self.partition[0])} were removed as they were read")

    def _further_back(self) -> Iterator[int]:
        distance = _FIRST_LOOK
        while self.end - distance > self.start:
            yield self.end - distance
            distance *= 4
        yield self.start

    def _opened_from(self, offset: int) -> Iterator[Entry]:
        return (entry for entry in self._from(offset) if not entry.is_preparing)

    def _from(self, offset: int) -> Iterator[Entry]:
        pieces = _Pieces()
        for fetch in scan(self._broker, {self.partition: offset}, {self.partition: self.end}):
            yield from (entry for _, entry in pieces.entries(fetch))


class Tail:
    """Follows some lanes' entries as they are committed."""

    def __init__(self, broker: Broker, offsets: Offsets) -> None:
        self._cursor, self._pieces = broker.cursor(), _Pieces()
        self._cursor.seek(offsets)

    def read(self, timeout: float) -> list[tuple[int, Entry]]:
        """Each entry, with its lane."""
        fetch = self._cursor.read(timeout)
        for name, _ in fetch.lost:
            raise Interrupted(f"entries of {brief(name)} were removed as they were read")
        return list(self._pieces.entries(fetch))

    def close(self) -> None:
        self._cursor.close()


class _Pieces:
    """Puts entries together. One whose first piece was not read is passed over."""

    def __init__(self) -> None:
        self._begun: dict[Partition, list[bytes]] = {}

    def entries(self, fetch: Fetch) -> Iterator[tuple[int, Entry]]:
        for run, own in fetch.slices():
            pieces = self._begun.setdefault(run.partition, [])
            for key, value in zip(fetch.records.keys[own], fetch.records.values[own], strict=True):
                number, _, count = (key or b"0/1").partition(b"/")
                if number == b"%d" % len(pieces):
                    pieces.append(value or b"")
                if count == b"%d" % len(pieces):
                    whole = b"".join(pieces)
                    pieces.clear()
                    yield run.partition[1], _decode(whole, brief(run.partition[0]))


def _decode(value: bytes, topic: str) -> Entry:
    try:
        if (version := msgspec.msgpack.decode(value, type=older.Format).format) == older.FORMAT:
            return older.OlderEntry.decode(value)
        if version != FORMAT:
            raise JobError(
                f"the topic {topic} has format version {version}; this release reads up to {FORMAT}"
            )
        return msgspec.msgpack.decode(value, type=Entry)
    except msgspec.DecodeError:
        raise JobError(f"the topic {topic} holds a record that this job didn't write") from None
