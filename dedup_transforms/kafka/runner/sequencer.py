"""A lane's first step on a runner. It restores the lane's shards, and then numbers its batches.

Shares come from all the readers in any order. After this step, every shard sees them in the same one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledger import rows_from_bytes, rows_to_bytes
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.table import TIME, Rows
from dedup_transforms.core.shard.ladder import START_OF_TIME
from dedup_transforms.core.shard.messages import FINGERPRINTED, Pack, encode
from dedup_transforms.core.shard.readings import make_pack, split_reading
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Interrupted
from dedup_transforms.kafka.protocol.lane import Lane, unsettled
from dedup_transforms.kafka.protocol.position import advance
from dedup_transforms.kafka.runner import names
from dedup_transforms.kafka.runner.messages import Order, Prepare, Sent, ShardVerdicts, Share, Topology

_SEEDS_IN_A_PACK: Final = 65_536
_SEEDS_IN_A_STEP: Final = 16 * _SEEDS_IN_A_PACK
LOST_MEMORY: Final = "a step has moved to another process, without what it held"


class Sequencer:
    def __init__(self, broker: Broker, topology: Topology, key: int, prepare: Prepare) -> None:
        self._topology, self._key, self._attempt = topology, key, prepare.attempt
        self._rules, number = topology.plan.settings.rules, topology.lane_keys.index(key)
        start = advance({}, prepare.start)
        self._lane = Lane(broker, topology.plan, number, prepare.opening, start, prepare.watermark)
        self._shards = range(number, topology.shards, len(topology.lane_keys))
        self._preparing = self._prepare(prepare)
        self._sequence = 0
        self._shares: Counter[int] = Counter()

    def receive(self, message: Prepare | Share) -> Iterator[Sent]:
        if isinstance(message, Share):
            return self._admit(message)
        return iter(self._preparing.__next__, None) if not self._sequence else iter(())

    def _prepare(self, prepare: Prepare) -> Iterator[Sent | None]:
        """None ends a step."""
        if prepare.greets:
            yield from (Sent(names.PACKS, shard, Pack()) for shard in self._shards)
        if opening := prepare.opening:
            yield from (Sent(names.PACKS, shard, Pack(seed_floor=opening.floor)) for shard in self._shards)
            ledger, rows, versions, sent = new_ledger(self._rules), list[Rows](), list[bytes](), 0
            for changes in self._lane.restore(prepare.held):
                own = ledger.decode(changes)
                rows.append(own[0])
                versions += own[1]
                if (count := sum(map(len, rows))) >= _SEEDS_IN_A_PACK or len(rows) >= 1024:
                    yield from self._seed(np.concatenate(rows), versions, opening.floor)
                    rows, versions, sent = [], [], sent + count
                if sent >= _SEEDS_IN_A_STEP:
                    sent = 0
                    yield None
            if rows:
                yield from self._seed(np.concatenate(rows), versions, opening.floor)
        self._sequence = 1
        ready = Order(self._attempt, 1, None, self._lane.watermark, self._lane.horizon, opening=opening)
        yield Sent(names.PENDING, self._key, ready)

    def _seed(self, rows: Rows, versions: Sequence[bytes], floor: int) -> Iterator[Sent]:
        marks = self._keyed(Reading(rows, np.arange(len(rows)), [], {}, versions))
        for shard, chosen in split_reading(marks, self._topology.shards, self._rules):
            if len(live := chosen[self._rules.outlasts(rows[chosen, TIME], floor)]):
                pack = make_pack(marks, live, [], self._topology.sends_keys)
                pack.seed_floor = floor
                yield Sent(names.PACKS, shard, pack)

    def _admit(self, share: Share) -> Iterator[Sent]:
        reader, number = share.batch
        self._shares[reader] += 1
        if not self._sequence or number != self._shares[reader]:
            raise Interrupted(LOST_MEMORY)
        self._sequence += 1
        lane, sends_keys = self._lane, self._topology.sends_keys
        before, horizon = lane.watermark, lane.horizon
        earlier = lane.admit(share.spans)
        rows, valid = (
            rows_from_bytes(share.rows, self._rules),
            np.frombuffer(share.valid, "<i4").astype(np.intp),
        )
        whole = Reading(rows, valid, share.keys, {}, share.versions, share.earlier, share.rounded)
        reading = self._keyed(unsettled(whole, earlier))
        order = Order(
            self._attempt,
            self._sequence,
            share.batch,
            lane.watermark,
            horizon,
            earlier.tobytes(),
            len(reading.rows),
        )
        yield Sent(names.PENDING, self._key, order)
        stamp = max(lane.watermark, START_OF_TIME)  # where a new shard will look first
        for shard, chosen in split_reading(reading, self._topology.shards, self._rules):
            positions = reading.valid[chosen].astype("<i4")
            # Records that go on to their own keys must travel apart.
            groups = positions.reshape(-1, 1) if sends_keys else [positions]
            tickets = (
                ShardVerdicts(self._attempt, self._key, self._sequence, own.tobytes()) for own in groups
            )
            pack = make_pack(reading, chosen, [(encode(own), stamp, b"") for own in tickets], sends_keys)
            pack.watermark = before
            yield Sent(names.PACKS, shard, pack)

    def _keyed(self, reading: Reading) -> Reading:
        """The changelog has only fingerprints, so where there is one, they are the per-key layout's keys."""
        if not (self._topology.sends_keys and self._topology.plan.target):
            return reading
        fingerprints = np.frombuffer(rows_to_bytes(reading.rows[:, :TIME]), "V16").tolist()
        return reading._replace(keys=[FINGERPRINTED + own for own in fingerprints])
