"""The last steps: they give each element back, on the output that its verdict names."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils import windowed_value

from dedup_transforms.beam.internals import with_windowing
from dedup_transforms.beam.messages import Judged
from dedup_transforms.beam.packing import GLOBAL, element_coder
from dedup_transforms.beam.reporting import LOGGER, count
from dedup_transforms.core.rules import LATE, Verdict
from dedup_transforms.core.times import show_duration


class Outputs(dict[str, beam.PCollection]):
    """A transform's outputs, by attribute or by name."""

    def __getattr__(self, name: str) -> beam.PCollection:
        if name not in self:
            raise AttributeError(f"there is no output {name!r}; the outputs are {', '.join(self)}")
        return self[name]


class Unpack(beam.DoFn):
    """Gives the elements that got one verdict, with their own timestamps, in the windowing that is given."""

    def __init__(
        self, source: beam.PCollection, name: str, verdict: Verdict, windowing: beam.Windowing
    ) -> None:
        self.name = name
        self.verdict = verdict
        self._coder = element_coder(source)
        windows = windowing.windowfn
        self._window_coder = None if isinstance(windows, GlobalWindows) else windows.get_window_coder()

    def process(self, judged: Judged) -> Iterator[Any]:
        verdicts, items = judged
        if self.verdict not in verdicts:
            return
        count(self.name, verdicts.count(self.verdict))
        decode, create = self._coder.get_impl().decode, windowed_value.create
        for encoded, stamp, window in compress(items, map(int(self.verdict).__eq__, verdicts)):
            yield create(
                decode(encoded), stamp, GLOBAL if self._window_coder is None else self.windows(window)
            )

    def windows(self, encoded: bytes) -> tuple[Any, ...]:
        return GLOBAL if self._window_coder is None else (self._window_coder.decode(encoded),)


def run_unpackers(
    judged: beam.PCollection,
    source: beam.PCollection,
    verdicts: Mapping[str, Verdict],
    unpack: type[Unpack] = Unpack,
) -> Outputs:
    outputs = Outputs()
    for name, verdict in verdicts.items():
        # Late records stay in the global window, where no later grouping drops them.
        windowing = beam.Windowing(GlobalWindows()) if verdict is LATE else source.windowing
        output = judged | f"Unpack {name}" >> beam.ParDo(
            unpack(source, name, verdict, windowing)
        ).with_output_types(Any)
        output.element_type = source.element_type
        outputs[name] = with_windowing(output, windowing)
    return outputs


def warn_of_strict_windows(source: beam.PCollection, needed_lateness: int) -> None:
    windowing = source.windowing
    if (
        not isinstance(windowing.windowfn, GlobalWindows)
        and windowing.allowed_lateness.micros < needed_lateness
    ):
        LOGGER.warning(
            "The input's windows allow %s of lateness, but a record that is let through can be %s behind the"
            " watermark, and a later grouping would drop it silently. Give WindowInto at least that"
            " allowed_lateness.",
            show_duration(windowing.allowed_lateness.micros),
            show_duration(needed_lateness),
        )
