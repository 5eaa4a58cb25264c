"""The far end of a job that judges on a runner's shards: see session.py. No Beam here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

import msgspec
import numpy as np

from dedup_transforms.core.rules.latest import Entry, decode_entries
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.messages import Parcel, Stub, Ticket
from dedup_transforms.kafka.session import Plan
from dedup_transforms.kafka.writer import Writer

_FORMAT: Final = 1


class DeskState(msgspec.Struct, frozen=True, array_like=True):
    """Enough to tell that a desk's memory is current. It is stored: see docs/internals/formats.md."""

    format: int = _FORMAT
    session: str = ""
    done: int = 0
    """The sequence of the last batch that left."""
    held: int = 0
    """How many parcels and tickets wait for the rest of their batch."""


@dataclass
class _Slot:
    parcel: Parcel | None = None
    tickets: list[Ticket] = field(default_factory=list)
    judged: int = 0

    def renewed_versions(self) -> list[Entry]:
        encoded = [ticket.renewals for ticket in self.tickets if ticket.renewals]
        return [entry for entries in map(decode_entries, encoded) for entry in entries]


class Desk:
    """Matches one session's batches with their verdicts, and commits them in order.

    What waits is only in memory. That is safe because no checkpoint finds anything waiting, which `resume`
    checks.
    """

    def __init__(self, plan: Plan, connect: Callable[[], Broker], session: str, done: int) -> None:
        self._plan = plan
        self._connect = connect
        self._session = session
        self._done = done
        self._held = 0
        self._slots: dict[int, _Slot] = {}
        self._handed_over: dict[int, Parcel] = {}
        self._writer: Writer | None = None

    @classmethod
    def resume(
        cls, known: "Desk | None", stored: DeskState, session: str, plan: Plan, connect: Callable[[], Broker]
    ) -> "Desk":
        """The desk for a message of `session`: the one that this process knows, if the state is its own."""
        if known and known.state == stored and stored.session == session:
            return known
        if stored.held or stored.format != _FORMAT:
            raise JobError(
                "the saved state was taken with records in flight, as an unaligned checkpoint is. Restore"
                " another, or start without one"
            )
        if known:
            known.close()
        return cls(plan, connect, session, stored.done if stored.session == session else 0)

    @property
    def state(self) -> DeskState:
        return DeskState(_FORMAT, self._session, self._done, self._held)

    def hand_over(self, parcel: Parcel) -> Parcel | Stub:
        """For the reader's thread. Returns what it must still send through the runner."""
        if parcel.session != self._session:
            return parcel
        self._handed_over[parcel.sequence] = parcel
        return Stub(parcel.session, parcel.sequence)

    def add(self, message: Parcel | Ticket | Stub) -> None:
        if isinstance(message, Stub):
            if message.sequence not in self._handed_over:
                raise Interrupted("the writer has moved to another process, without its batch")
            message = self._handed_over.pop(message.sequence)
        slot = self._slots.setdefault(message.sequence, _Slot())
        if isinstance(message, Parcel):
            slot.parcel = message
        else:
            slot.tickets.append(message)
            slot.judged += len(message.verdicts)
        self._held += 1

    def settle(self) -> Iterator[tuple[Parcel, Verdicts]]:
        """Commits the batches whose turn has come, and gives them."""
        while (slot := self._slots.get(self._done + 1)) and (parcel := slot.parcel):
            batch = parcel.batch
            if parcel.verdicts is not None:
                verdicts = np.frombuffer(parcel.verdicts, np.uint8)
            elif slot.judged + len(batch.problems) < len(batch.records):
                return
            else:
                verdicts = np.full(len(batch.records), Verdict.INVALID, np.uint8)
                for ticket in slot.tickets:
                    positions = np.frombuffer(ticket.positions, np.int32)
                    verdicts[positions] = np.frombuffer(ticket.verdicts, np.uint8)
                    if ticket.held_times:
                        batch.note_held_times(positions, verdicts[positions], ticket.held_times)
            if parcel.serial and self._plan.target:
                self._writer = self._writer or Writer(self._connect(), self._plan.target, self._plan.criteria)
                self._writer.write(
                    parcel.serial,
                    batch,
                    verdicts,
                    slot.renewed_versions() if self._plan.criteria.keeps_latest else [],
                )
            del self._slots[parcel.sequence]
            self._done += 1
            self._held -= 1 + len(slot.tickets)
            yield parcel, verdicts

    def close(self) -> None:
        if self._writer:
            self._writer.close()
