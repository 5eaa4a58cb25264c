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

    It takes the arguments of `dedup_transforms.DeduplicateEvents`, and these.

    Args:
        content: Use the whole record as the key, in place of `key`.
        key_expr: The key as a JMESPath expression, in place of `key`.
        compare_content: Send a repeat that differs anywhere to conflicts.
        error_handling: `output` names the output of invalid rows, and Beam then requires it to be read.
    """

    _kind = deduplicate.DeduplicateEvents


class KeepLatest(_FromYaml):
    """Keeps each key's latest version. Its outputs: latest, superseded, duplicates, conflicts, late, invalid.

    It takes the arguments of `dedup_transforms.KeepLatest`, and `key_expr` and `error_handling` as above.
    """

    _kind = latest.KeepLatest
