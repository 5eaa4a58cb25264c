"""The last steps: they give each element back, on the output that its verdict names."""

from collections.abc import Iterable, Mapping
from itertools import compress, repeat
from operator import itemgetter
from typing import Any, Final

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils import windowed_value

from dedup_transforms.beam.runtime.inputs import element_coder
from dedup_transforms.beam.runtime.internals import GLOBAL, QuickDoFn, with_windowing
from dedup_transforms.beam.runtime.packing import windows_coder
from dedup_transforms.beam.runtime.reporting import count
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, LATE, UNIQUE, Verdict
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.messages import Judged

OUTPUTS: Final = {verdict.output: verdict for verdict in (UNIQUE, DUPLICATES, LATE, CONFLICTS)}


class Outputs(dict[str, beam.PCollection]):
    """A transform's outputs, by attribute or by name.

    Each transform has a subclass, as its attribute `Outputs`, which declares the names for editors and type
    checkers. Beam copies these as it does any dict, so a subclass must not change the constructor.
    """

    def __getattr__(self, name: str) -> beam.PCollection:
        if name not in self:
            raise AttributeError(
                f"pick one of the outputs ({', '.join(self)}) to go on with; none is {name!r}"
            )
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Unpack(QuickDoFn):
    """Gives the elements that got one verdict, with their own timestamps, in the windowing that is given."""

    def __init__(
        self, source: beam.PCollection, name: str, verdict: Verdict, windowing: beam.Windowing
    ) -> None:
        self.name = name
        self.verdict = verdict
        self._selector = bytes(byte == verdict for byte in range(256))
        self._coder = element_coder(source)
        self._window_coder = windows_coder(windowing)

    def process(self, judged: Judged) -> Iterable[Any]:
        verdicts, items = judged[:2]
        if self.verdict not in verdicts:
            return ()
        count(self.name, verdicts.count(self.verdict))
        chosen = list(compress(items, verdicts.translate(self._selector)))
        # Nested maps, so that no Python frame runs for each element. zip(*chosen) would make an iterator
        # for each, which sets the garbage collector off.
        encoded, stamps, windows = (map(itemgetter(part), chosen) for part in range(3))
        elements = map(self._coder.get_impl().decode, encoded)
        restored = repeat(GLOBAL) if self._window_coder is None else map(self.windows, windows)
        return map(windowed_value.create, elements, stamps, restored)

    def records(self, element: Any) -> Iterable[tuple[Any, Any]]:
        """Each record of an element: as an element of its own, and as `parse` is given it."""
        return [(element, element)]

    def record_of(self, encoded: bytes) -> Any:
        """That of an item that holds one, as `parse` is given it."""
        [(_, record)] = self.records(self.decode(encoded))
        return record

    def decode(self, encoded: bytes) -> Any:
        return self._coder.decode(encoded)

    def windows(self, encoded: bytes) -> tuple[Any, ...]:
        return GLOBAL if self._window_coder is None else tuple(self._window_coder.decode(encoded))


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
        output = judged | names.UNPACK.format(output=name) >> beam.ParDo(
            unpack(source, name, verdict, windowing)
        ).with_output_types(Any)
        output.element_type = source.element_type
        outputs[name] = with_windowing(output, windowing)
    return outputs
