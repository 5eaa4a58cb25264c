"""A shard that keeps what it remembers in its bag, with a copy in the worker's cache."""

from collections.abc import Mapping

from dedup_transforms.beam.cache import COPIES
from dedup_transforms.beam.shard import Shard, ShardFn
from dedup_transforms.core.ladder import Ladder
from dedup_transforms.core.rules import Rules


class RememberingShard(ShardFn):
    def __init__(self, rules: Rules, ladder: Ladder | None, shards: int, settings: Mapping[str, str]) -> None:
        super().__init__(ladder, shards, settings)
        self.rules = rules

    def forget(self, shard: Shard) -> None:
        """Drops what the horizon has passed, and sets `next_deadline` in the header."""
        raise NotImplementedError

    def horizon(self, shard: Shard) -> int:
        return self.rules.horizon(shard.header.progress.learned)

    def after_tick(self, shard: Shard) -> bool:
        return shard.header.next_deadline is not None and shard.header.next_deadline <= self.horizon(shard)

    def sweep(self, shard: Shard) -> None:
        if self.after_tick(shard):
            self.forget(shard)

    def after_end(self, shard: Shard) -> None:
        COPIES.take(shard.header.token)
