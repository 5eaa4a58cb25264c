"""Refusing a pipeline that would lose records around a transform. Call these from `expand`."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Final

import apache_beam as beam
from apache_beam.transforms.trigger import AccumulationMode, AfterWatermark, DefaultTrigger
from apache_beam.transforms.userstate import is_stateful_dofn
from apache_beam.transforms.util import ReshufflePerKey
from apache_beam.transforms.window import GlobalWindows

from dedup_transforms.beam.runtime.inputs import may_be_bundle_based, runs_locally
from dedup_transforms.beam.runtime.internals import (
    NeverTrigger,
    QuickDoFn,
    before_run,
    current_label,
    is_read,
    steps_after,
    steps_before,
)
from dedup_transforms.beam.runtime.packing import PackFn
from dedup_transforms.beam.runtime.unpacking import Outputs
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import SECOND, show_duration
from dedup_transforms.core.records.reading import KeyReader

Discard = str | Sequence[str]
_IsWritten = Callable[[beam.PCollection], bool]

# The outputs whose records may be in no other.
_MUST_BE_KEPT: Final = ("late", "invalid", "conflicts", "failed")


def read_discard(discard: Discard, outputs: type[Outputs]) -> frozenset[str]:
    known = list(outputs.__annotations__)
    given = discard if isinstance(discard, Iterable) and not isinstance(discard, str) else [discard]
    for name in (names := list(given)):
        if name not in known:
            raise SettingError(f"$discard names outputs ({', '.join(known)}), not $value", value=brief(name))
    return frozenset(names)


def require_kept(
    outputs: Mapping[str, beam.PCollection],
    discard: Container[str],
    is_written: _IsWritten | None = None,
) -> None:
    """Makes it an error that nothing reads an output whose records are in no other.

    `is_written` is for outputs that Kafka's reader feeds, and says whether one has a topic. A step that
    waited for their first record would make that reader replay its input after each restore.
    """
    wanted = {name: outputs[name] for name in _MUST_BE_KEPT if name in outputs and name not in discard}
    if first := next(iter(wanted.values()), None):
        before_run(first.pipeline, _check_kept, current_label(first), wanted, is_written)


def _check_kept(label: str, outputs: Mapping[str, beam.PCollection], is_written: _IsWritten | None) -> None:
    unread = {
        name: output
        for name, output in outputs.items()
        if not is_read(output) and not (is_written and is_written(output))
    }
    for name, output in unread.items():
        if is_written or not (output.is_bounded or runs_locally(output)):
            raise SettingError(
                "nothing keeps the $names records of $label, so they would be lost: read or write each such"
                " output, or give $discard=$list if that is meant",
                names=" or ".join(unread),
                label=label,
                list=str(list(unread)),
            )
        output | f"{label} unread {name}" >> beam.ParDo(_Refuse(label, name))


class _Refuse(QuickDoFn):
    def __init__(self, label: str, name: str) -> None:
        self._label = label
        self._name = name

    def process(self, element: Any) -> None:
        cause = ""
        if self._name in ("invalid", "failed"):  # the messages of other reasons can quote the whole record
            is_of_a_field = element.reason.endswith(("_key", "_time", "_version"))
            cause = f" ({element.reason}: {element.msg})" if is_of_a_field else f" ({element.reason})"
        raise ValueError(
            f"a record went to the {self._name} output of {self._label}{cause}, and nothing keeps it: read"
            f" that output, or give discard={[self._name]} if it is meant to be lost"
        )


def refuse_dropping_groupings(outputs: Outputs, discard: frozenset[str], behind: int) -> None:
    """For the outputs of a stream, whose on-time records can be `behind` the watermark."""
    label = current_label(first := next(iter(outputs.values())))
    advice = (
        f"{label} lets through records that are up to {show_duration(behind)} behind it. Give WindowInto"
        f" allowed_lateness={-(-behind // SECOND)} or more, with which a window fires again for such a record"
    )
    if hasattr(type(outputs), "windowed"):
        advice += ", or make the windows with out.windowed(...), which fire once"
    on_time = [output for name, output in outputs.items() if name not in ("late", "invalid", *discard)]
    before_run(first.pipeline, _check_groupings, on_time, behind, advice)
    if "late" not in discard:
        advice = (
            f"the late records of {label} are any distance behind it. Group them in the global window, with a"
            " trigger: out.windowed(...) and other windows are for records that are on time"
        )
        before_run(first.pipeline, _check_groupings, [outputs["late"]], math.inf, advice)


def _check_groupings(outputs: list[beam.PCollection], needed: float, advice: str) -> None:
    for step in steps_after(outputs, until=_judges_anew):
        if not _drops_from_closed_windows(step):
            continue
        grouped, outer = step.inputs[0], step.parent
        if not _is_global(grouped) and (allowed := grouped.windowing.allowed_lateness.micros) < needed:
            raise ValueError(
                f"{step.full_label} would drop records: its windows close {show_duration(allowed)} after the"
                f" watermark passes their end, but {advice}"
            )
        is_reshuffle = isinstance(outer.transform, ReshufflePerKey)
        if is_reshuffle and not _is_global(outer.inputs[0]) and may_be_bundle_based(grouped):
            raise ValueError(
                f"on BundleBasedDirectRunner, {outer.full_label} would drop records that are behind the"
                " watermark, whatever their windows allow: put it before the windows, or use PrismRunner"
            )


def _judges_anew(step: Any) -> bool:
    """Another of these transforms, which checks what follows it."""
    return isinstance(step.transform, beam.ParDo) and isinstance(step.transform.fn, PackFn)


def _drops_from_closed_windows(step: Any) -> bool:
    is_stateful = isinstance(step.transform, beam.ParDo) and is_stateful_dofn(step.transform.fn)
    return is_stateful or isinstance(step.transform, beam.GroupByKey)


def refuse_repeated_results(elements: beam.PCollection) -> None:
    """For a sink that keeps a key's first row: a window's first total may not be its whole one."""
    for step in steps_before(elements, until=_gives_results):
        if _gives_results(step) and _fires_again(step.inputs[0]):
            raise SettingError(
                "$step can give several results for one window, and $sink keeps only the first row of a key,"
                " so a stored total could be too low. Make the windows with out.windowed(...), which fire"
                " once, or accumulate the results and give the sink an $order_by that rises with each",
                step=step.full_label,
                sink=current_label(elements),
            )


def refuse_recurring_keys(elements: beam.PCollection, keys: KeyReader) -> None:
    """For a sink that keeps one row for each of these keys."""
    for step in filter(_judges_anew, steps_before(elements, until=_judges_anew)):
        judged = step.transform.fn.settings
        if judged.rules.lifetime and (judged.keys.key, judged.keys.ignore) == (keys.key, keys.ignore):
            raise SettingError(
                "a transform before $sink lets a key come out again, and the table would keep only its first"
                ' row: give the sink the same $event_time, and $lifetime="$span"',
                sink=current_label(elements),
                span=show_duration(judged.rules.lifetime),
            )


def _gives_results(step: Any) -> bool:
    """In the global window, a plain grouping that discards only moves or batches records, as Reshuffle's."""
    return isinstance(step.transform, beam.GroupByKey) and (
        not _is_global(step.inputs[0])
        or step.inputs[0].windowing.accumulation_mode == AccumulationMode.ACCUMULATING
        or isinstance(step.parent.transform, beam.CombinePerKey)
    )


def _fires_again(grouped: beam.PCollection) -> bool:
    trigger = grouped.windowing.triggerfn
    if grouped.is_bounded or isinstance(trigger, NeverTrigger):
        return False
    waits = isinstance(trigger, DefaultTrigger) or (isinstance(trigger, AfterWatermark) and not trigger.early)
    return bool(grouped.windowing.allowed_lateness.micros) or not waits


def _is_global(pcoll: beam.PCollection) -> bool:
    return isinstance(pcoll.windowing.windowfn, GlobalWindows)
