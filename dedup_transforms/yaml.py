"""The transforms as Beam YAML takes them. Name this module in a pipeline's providers:

providers:
  - type: python
    config: {}
    transforms:
      DeduplicateEvents: dedup_transforms.yaml.DeduplicateEvents
      KeepLatest: dedup_transforms.yaml.KeepLatest
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import apache_beam as beam

from dedup_transforms.beam.transforms import deduplicate, latest
from dedup_transforms.core.errors import SettingError
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.shard import names

__all__ = ["DeduplicateEvents", "KeepLatest"]


class _FromYaml(beam.PTransform):
    _kind: ClassVar[type[beam.PTransform]]

    def __init__(
        self,
        content: bool = False,
        compare_content: bool = False,
        error_handling: Mapping[str, Any] | None = None,
        key_expr: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if bool(content) + ("key" in settings) + (key_expr is not None) != 1:
            raise SettingError("give either $key or $content: true, or else $key_expr")
        if key_expr is not None:
            settings["key"] = Expression(key_expr)
        if compare_content and "compare" in settings:
            raise SettingError("give either $compare or $compare_content: true, not both")
        if unknown := sorted(set(error_handling or {}) - {"output"}):
            raise SettingError("$error_handling takes only output here, not $value", value=", ".join(unknown))
        settings |= {name: CONTENT for name, on in (("key", content), ("compare", compare_content)) if on}
        self._transform = self._kind(**settings)
        self._errors = (error_handling or {}).get("output", "invalid")

    def expand(self, source: beam.PCollection) -> Any:  # Beam warns of any type but its own
        outputs = dict(source | names.IN_YAML >> self._transform)
        invalid = outputs.pop("invalid")
        if self._errors in outputs:
            raise SettingError(
                "$error_handling's output can't be $value, which is another output's name",
                value=repr(self._errors),
            )
        return {**outputs, self._errors: invalid}


class DeduplicateEvents(_FromYaml):
    """Lets each idempotency key through once. Its outputs: unique, duplicates, late, conflicts and invalid.

    Args:
        key: A field name, or a list of them.
        key_expr: The key as a JMESPath expression, in place of `key`.
        content: Use the whole record as the key, in place of `key`.
        ignore: Fields to leave out of the content.
        event_time: The field with the record's time. By default, the element's timestamp.
        allowed_lateness: How far behind the watermark a record is still on time, such as 10m. Needed for
            unbounded input.
        time_unit: s, ms, us, ns, days or ticks, for a time that is a number. By default, size decides.
        time_format: A `strptime` format, for a time that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. By default 1h.
        resolution: How finely the watermark is followed. By default 1s.
        shards: The parts that the keys are split into, which bound the parallelism. Saved state fixes it.
        key_version: Change it when the keys come to mean something else, so that saved state is refused.
        layout: sharded for speed, by_time for more keys than fit in memory, or per_key for exact keys.
        lifetime: A key may come out again this far, in event time, from an earlier arrival.
        expiry: fixed measures the lifetime from emitted arrivals, sliding from every on-time one.
        max_keys: The most keys to hold. The oldest are then forgotten early, and their retries are late.
        compare: Fields. A repeat that differs in them goes to conflicts.
        compare_content: Send a repeat that differs anywhere to conflicts.
        explain: Adds the output matches, with a row for each duplicate or conflict.
        deterministic: For bounded input: the same results in whatever order the records come.
        allow_placeholders: Takes a key such as NA or null for a real one, and not as invalid.
        discard: Outputs whose records are meant to be lost. Otherwise an unread late, invalid or conflicts is
            an error.
        error_handling: `output` names the output of invalid rows, and Beam then requires it to be read.
    """

    _kind = deduplicate.DeduplicateEvents


class KeepLatest(_FromYaml):
    """Keeps each key's latest version. Its outputs: latest, superseded, duplicates, conflicts, late, invalid.

    Args:
        key: A field name, or a list of them.
        key_expr: The key as a JMESPath expression, in place of `key`.
        order_by: The field with the version, or a list of them. By default, the event time.
        event_time: The field with the record's time. Needed for unbounded input.
        allowed_lateness: How far behind the watermark a record is still on time, such as 10m. Needed for
            unbounded input.
        time_unit: s, ms, us, ns, days or ticks, for a time that is a number. By default, size decides.
        time_format: A `strptime` format, for a time that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. By default 1h.
        resolution: How finely the watermark is followed. By default 1s.
        shards: The parts that the keys are split into, which bound the parallelism. Saved state fixes it.
        key_version: Change it when the keys come to mean something else, so that saved state is refused.
        compare: Fields. A record of the same version that differs in them goes to conflicts. By default, one
            that differs anywhere does.
        compare_content: Names that default.
        ignore: Fields to leave out of that comparison, such as those that a resend changes.
        text_versions: Orders text that is neither a number nor an instant letter by letter.
        allow_placeholders: Takes a key such as NA or null for a real one, and not as invalid.
        discard: Outputs whose records are meant to be lost. Otherwise an unread late, invalid or conflicts is
            an error.
        error_handling: `output` names the output of invalid rows, and Beam then requires it to be read.
    """

    _kind = latest.KeepLatest

    def __init__(
        self,
        compare_content: bool = False,
        error_handling: Mapping[str, Any] | None = None,
        key_expr: str | None = None,
        **settings: Any,
    ) -> None:
        if ("key" in settings) == (key_expr is not None):
            raise SettingError("give either $key or $key_expr")
        super().__init__(
            settings.pop("content", False), compare_content, error_handling, key_expr, **settings
        )
