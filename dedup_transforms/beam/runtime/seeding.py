"""The steps of `seen=`: they pack the seeds, and then tell each shard how many it must wait for."""

from collections.abc import Callable
from typing import Any

import apache_beam as beam

from dedup_transforms.beam.runtime.grouping import group_packs
from dedup_transforms.beam.runtime.internals import with_windowing
from dedup_transforms.beam.runtime.packing import PackFn, run_packer
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import SettingError, SettingTypeError
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.messages import Pack, decode_pack, encode


def seed_floor(seen: object, since: object, settings: Settings) -> int:
    """Checks the settings `seen` and `seen_since`, and returns the time before which records are late."""
    if not isinstance(seen, beam.PCollection | None):
        raise SettingTypeError("$seen must be a PCollection, not a $kind", kind=type(seen).__name__)
    if seen is not None and not seen.is_bounded:
        raise SettingError("$seen must be bounded, as no record is judged until all of it is in")
    if (time := settings.read_seen_since(since, wall_clock())) is None:
        return NEVER
    if seen is None or settings.times.event_time is None:
        raise SettingError("$seen_since is the $event_time from which $seen is complete: give both of those")
    return settings.rules.floor_for_seeds(time)


class PackSeeds(beam.PTransform):
    """Gives `(shard, encoded pack)` pairs. A runner keeps no order between them, hence the totals."""

    def __init__(self, new_packer: Callable[[beam.PCollection], PackFn], floor: int) -> None:
        super().__init__(names.SEEDS)
        self._new_packer = new_packer
        self._floor = floor

    def expand(self, seen: beam.PCollection) -> beam.PCollection:
        packer = self._new_packer(seen)
        packer.seed_floor = self._floor
        packs, _ = run_packer(seen, packer)
        sizes = packs | names.MEASURE_SEEDS >> beam.MapTuple(_measure)
        # These give every shard a total, and hold the watermark while records wait for the seeds. A side
        # input would too, but Flink can't checkpoint one.
        zeros = (
            seen.pipeline
            | names.START >> beam.Impulse()
            | names.EACH_SHARD >> beam.FlatMap(_zeros, packer.shards)
        )
        groups = group_packs((sizes, zeros) | names.GATHER_SIZES >> beam.Flatten())
        totals = groups | names.TOTAL_SEEDS >> beam.Map(_total, self._floor)
        return (packs, with_windowing(totals, packs.windowing)) | names.GATHER >> beam.Flatten()


def _measure(shard: int, pack: bytes) -> tuple[int, int]:
    return shard, len(decode_pack(pack).rows)


def _zeros(_: bytes, shards: int) -> list[tuple[int, int]]:
    return [(shard, 0) for shard in range(shards)]


def _total(group: Any, floor: int) -> tuple[int, bytes]:
    shard, sizes = group
    return shard, encode(Pack(seed_floor=floor, seed_total=sum(sizes)))
