"""What a transform's input and its runner mean for it: what is refused when the pipeline is built."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args

import apache_beam as beam
from apache_beam.options.pipeline_options import TypeOptions
from apache_beam.transforms.window import FixedWindows, GlobalWindows, Sessions, SlidingWindows
from apache_beam.typehints.native_type_compatibility import extract_optional_type
from apache_beam.typehints.row_type import RowTypeConstraint
from apache_beam.typehints.schemas import named_fields_from_element_type

from dedup_transforms.beam.runtime.internals import steps_before
from dedup_transforms.beam.runtime.releases import convert_to_python_type, require_beam
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.records.expression import names_read
from dedup_transforms.core.records.reading import Function
from dedup_transforms.core.shard.ladder import TIMER_STEP, Ladder


def element_coder(source: beam.PCollection) -> beam.coders.Coder:
    return beam.coders.registry.get_coder(source.element_type or Any)


def runs_on_flink(pcoll: beam.PCollection) -> bool:
    """A portable runner may be Flink too."""
    return runs_on(pcoll, "FlinkRunner", "PortableRunner")


def runs_locally(pcoll: beam.PCollection) -> bool:
    direct = "SwitchingDirectRunner", "BundleBasedDirectRunner", "TestDirectRunner", "InteractiveRunner"
    return runs_on(pcoll, *direct, "FnApiRunner", "PrismRunner")


def runs_on(pcoll: beam.PCollection, *runners: str) -> bool:
    return type(pcoll.pipeline.runner).__name__ in runners


def may_be_bundle_based(pcoll: beam.PCollection) -> bool:
    """DirectRunner may choose BundleBasedDirectRunner."""
    return runs_on(pcoll, "BundleBasedDirectRunner", "SwitchingDirectRunner")


def check_input(source: beam.PCollection) -> None:
    if source.pipeline.options.view_as(TypeOptions).runtime_type_check:
        raise SettingError("turn $runtime_type_check off: its wrappers drop what these transforms emit")
    windows = source.windowing.windowfn
    if isinstance(windows, SlidingWindows) and windows.size > windows.period:
        raise ValueError(
            "the input has overlapping windows, which copy each element: deduplicate first, then window"
        )
    is_unknown = type(windows) not in (GlobalWindows, FixedWindows, SlidingWindows, Sessions)
    if is_unknown and not isinstance(next(steps_before(source)).transform, beam.WindowInto):
        raise ValueError(
            f"{type(windows).__name__} may put an element in several windows, and a step after its WindowInto"
            " can make a copy for each, which would be duplicates: deduplicate first, then window, or put"
            " that WindowInto straight before this transform"
        )


def check_content(source: beam.PCollection) -> None:
    """For a transform that takes its elements' `CONTENT`, of which a class's name is part."""
    for kind in _renamed_classes(source.element_type):
        raise SettingError(
            "CONTENT includes the class's name, and in a shuffle Beam's RowCoder can turn a $kind into a"
            " class of its own, so a redelivery could be missed. Name the fields, or give a $parse that makes"
            " dicts, such as $example. A job that has saved state keeps its keys only with"
            " $parse=lambda record: record, and the same steps before it",
            kind=kind.__name__,
            example="dataclasses.asdict" if dataclasses.is_dataclass(kind) else f"{kind.__name__}._asdict",
        )


def _renamed_classes(kind: Any, is_in_row: bool = False) -> Iterator[type]:
    if (fields := _fields_of(kind)) is None:
        for part in get_args(convert_to_python_type(kind)):
            yield from _renamed_classes(part, is_in_row)
    elif is_in_row or isinstance(beam.coders.registry.get_coder(kind), beam.coders.RowCoder):
        if not (own := getattr(kind, "user_type", kind)).__name__.startswith("BeamSchema_"):
            yield own
        for part in fields.values():
            yield from _renamed_classes(part, True)


def check_fields(source: beam.PCollection, parse: Function | None, **settings: object) -> None:
    """Refuses a field that a setting names, and that the input's schema lacks."""
    if parse is not None:
        return
    for setting, given in settings.items():
        for name in names_read(*(given if isinstance(given, list | tuple) else [given])):
            if not _may_have(source.element_type, name):
                raise SettingError(
                    f"${setting} names the field $field, which the input's schema lacks: it has $fields",
                    field=brief(name),
                    fields=", ".join(_fields_of(source.element_type) or ()),
                )


def _fields_of(kind: Any) -> dict[str, Any] | None:
    """None for a type that doesn't say what fields it has."""
    row = RowTypeConstraint.from_user_type(kind) if isinstance(kind, type) else kind
    return dict(named_fields_from_element_type(row)) if isinstance(row, RowTypeConstraint) else None


def _may_have(kind: Any, name: str) -> bool:
    """As `get_field` reads a name: whole, and then as a dotted path."""
    kind = extract_optional_type(convert_to_python_type(kind)) or kind
    fields = _fields_of(kind)
    if fields is None:
        return True
    user_type = getattr(kind, "user_type", kind)
    splits = [(name[:at], name[at + 1 :]) for at, letter in enumerate(name + ".") if letter == "."]
    return any(
        (not rest or _may_have(fields[first], rest))
        if first in fields
        else first.isdigit() or (hasattr(user_type, first) and not callable(getattr(user_type, first)))
        for first, rest in splits
    )


def most_behind(ladder: Ladder, lateness: int) -> int:
    """How far behind the watermark downstream a record that was on time can be, in whole milliseconds."""
    return -(-lateness // TIMER_STEP) * TIMER_STEP + ladder.resolution


def ladder_for(source: beam.PCollection, ladder: Ladder, lateness: int | None) -> Ladder | None:
    """Bounded input has no watermark to learn. Other input needs a lateness that its windows allow."""
    if source.is_bounded:
        return None
    if runs_on(source, "SparkRunner"):
        raise SettingError(
            "SparkRunner keeps no state between the batches of an unbounded input, so redeliveries would get"
            " through: choose another $runner, such as FlinkRunner"
        )
    if runs_on(source, "PrismRunner"):  # 2.60's misplaces records against the watermark
        require_beam("2.77", "an unbounded input on PrismRunner", "use BundleBasedDirectRunner")
    if lateness is None:
        raise SettingError(
            'the input is unbounded: give $allowed_lateness, such as "10m", to say how long after its event'
            " time a record or a retry may arrive"
        )
    return ladder
