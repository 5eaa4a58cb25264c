"""Carrying out effects with Beam's state, timers, outputs and metrics."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from dedup_transforms.beam.runtime.reporting import count, gauge, report_late
from dedup_transforms.core.shard import effects, names
from dedup_transforms.log import warn


def apply(wanted: Iterable[effects.Effect], states: Mapping[str, Any], timers: Any) -> Iterator[Any]:
    for effect in wanted:
        match effect:
            case effects.EmitAside(value, stamp):
                if stamp is not None:
                    value = GlobalWindows.windowed_value(value, Timestamp(micros=stamp))
                yield beam.pvalue.TaggedOutput(names.SIDE_TAG, value)
            case effects.Count(name, amount):
                count(name, amount)
            case effects.Emit(verdicts, items, held_times, changes):
                yield verdicts, items, held_times, changes
            case effects.Append(bag, part):
                states[bag].add(part)
            case effects.Clear(bag):
                states[bag].clear()
            case effects.SetTimers(times):
                for tag, micros in times.items():
                    timers.set(Timestamp(micros=micros), dynamic_timer_tag=tag)
            case effects.SaveHeader(encoded):
                states[names.HEADER_STATE].write(encoded)
            case effects.Gauge(name, level):
                gauge(name, level)
            case effects.Warn(topic, message):
                warn(topic, "%s", message)
            case effects.ReportLate(late_times, on_time_from):
                report_late(late_times, on_time_from)
