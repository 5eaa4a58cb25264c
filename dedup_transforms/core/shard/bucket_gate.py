"""For kafka/."""

from dedup_transforms.core.shard.messages import split_into_packs as split_into_packs
