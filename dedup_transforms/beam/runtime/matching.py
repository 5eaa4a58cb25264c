"""For kafka/feed.py."""

from dedup_transforms.beam.runtime.explain import MATCH_ROW as MATCH_ROW
