"""The stateless first step: it reads each record, sets invalid ones aside, and packs the rest by shard."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, Final

import apache_beam as beam
import numpy as np
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.row_type import RowTypeConstraint
from apache_beam.utils import windowed_value
from numpy.typing import NDArray

from dedup_transforms.beam.runtime.capture import Capture
from dedup_transforms.beam.runtime.inputs import check_input, element_coder
from dedup_transforms.beam.runtime.internals import GLOBAL_ONCE, QuickDoFn, with_windowing
from dedup_transforms.beam.runtime.reporting import error_row, report_invalid
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.extractor import Extractor, Reading
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import END_OF_TIME, START_OF_TIME, TIMER_STEP
from dedup_transforms.core.shard.messages import Item, encode
from dedup_transforms.core.shard.readings import make_pack, split_reading
from dedup_transforms.log import warn

_MOST_BYTES: Final = 16 << 20
_BYTES_PER_RECORD: Final = 400  # what holding one costs besides its content, so this bounds their number too


class PackFn(QuickDoFn):
    """Gives `(shard, encoded pack)` pairs and invalid rows, both in the global window."""

    label: str
    seed_floor: int | None = None
    """With it, the records are seeds."""

    def __init__(self, source: beam.PCollection, settings: Settings, shards: int, sends_keys: bool) -> None:
        check_input(source)
        self.settings = settings
        self.shards = shards
        self.sends_keys = sends_keys
        self._bounded = source.is_bounded
        self._window_coder = windows_coder(source.windowing)

    def encode_windows(self, windows: Any) -> bytes:
        return b"" if self._window_coder is None else bytes(self._window_coder.encode(windows))

    def extractor(self) -> Extractor:
        return Extractor(self.settings, seeds=self.seed_floor is not None, for_any_edition=True)

    def split(self, reading: Reading) -> list[tuple[int, NDArray[np.intp]]]:
        return split_reading(reading, self.shards, self.settings.rules)

    def times_from(self, stamps: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """The elements' timestamps as event times, if there is no other."""
        if self.settings.times.event_time is not None:
            return None
        # On bounded input, a grouping stamps its results with the end of time, which is no time at all.
        return np.where((stamps >= END_OF_TIME - TIMER_STEP) & self._bounded, 0, stamps)

    def warn_of_doubts(self, reading: Reading) -> None:
        if self.settings.keys and self.settings.keys.compares_nothing(reading.rows):
            warn("compare", "The fields of compare are all missing or null. Check their names.")

    def pack(
        self, shard: int, reading: Reading, chosen: NDArray[np.intp], items: list[Item], stamp: int
    ) -> Any:
        pack = make_pack(reading, chosen, items, self.sends_keys)
        if self.seed_floor is not None:
            pack.items, pack.seed_floor, stamp = [], self.seed_floor, START_OF_TIME
        return windowed_value.create((shard, encode(pack)), stamp, GLOBAL_ONCE)

    def invalid(self, element: Any, stamp: int, problem: BadRecord) -> Any:
        if self.seed_floor is not None:
            raise ValueError(
                f"a record of seen= is invalid ({problem.reason}): {problem}. Its retries could not be"
                " caught, so correct it or filter it out"
            )
        report_invalid(problem.reason)
        row = error_row(element, problem.reason, problem)
        return beam.pvalue.TaggedOutput(names.INVALID_TAG, windowed_value.create(row, stamp, GLOBAL_ONCE))


class PackElements(PackFn):
    """Gathers the elements of a bundle, a bounded number at a time, and reads them in bulk."""

    label = names.PACK_ELEMENTS

    def __init__(
        self, source: beam.PCollection, settings: Settings, shards: int, sends_keys: bool = False
    ) -> None:
        super().__init__(source, settings, shards, sends_keys)
        self._coder = element_coder(source)

    def start_bundle(self) -> None:
        self._encode = self._coder.get_impl().encode
        self._clear()

    def process(self, element: Any, whole: Any = beam.DoFn.WindowedValueParam) -> Iterable[Any] | None:
        try:
            encoded = self._encode(element)
        except Exception as error:
            # No output could carry it, so the message does.
            problem = BadRecord("unencodable", f"Beam's {self._coder} can't encode {element!a}: {error}")
            return [self.invalid(None, whole.timestamp_micros, problem)]
        self._capture.add(element)
        self._encoded.append(encoded)
        self._stamps.append(whole.timestamp_micros)
        if self._window_coder is not None:
            self._windows.append(self.encode_windows(whole.windows))
        self._room -= len(encoded) + _BYTES_PER_RECORD
        return None if self._room > 0 else self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        capture, encoded, windows = self._capture, self._encoded, self._windows
        stamps = np.array(self._stamps, np.int64)
        if not encoded:
            return
        self._clear()
        reading = self.read(capture, self.times_from(stamps))
        decode = self._coder.get_impl().decode
        for position, problem in reading.problems.items():
            yield self.invalid(decode(encoded[position]), int(stamps[position]), problem)
        self.warn_of_doubts(reading)
        for shard, chosen in self.split(reading):
            positions, own_stamps = reading.valid[chosen].tolist(), stamps[reading.valid[chosen]]
            own_windows = map(windows.__getitem__, positions) if windows else repeat(b"")
            items = zip(map(encoded.__getitem__, positions), own_stamps.tolist(), own_windows, strict=False)
            yield self.pack(shard, reading, chosen, list(items), int(own_stamps.min()))

    def read(self, capture: Capture, stamps: NDArray[np.int64] | None) -> Reading:
        return capture.read(stamps)

    def _clear(self) -> None:
        self._capture = Capture(self.settings, self.extractor())
        self._encoded: list[bytes] = []
        self._stamps: list[int] = []
        self._windows: list[bytes] = []
        self._room = _MOST_BYTES


def windows_coder(windowing: beam.Windowing) -> beam.coders.Coder | None:
    """None for the global window. An element of a user's own WindowFn can be in several."""
    if isinstance(windowing.windowfn, GlobalWindows):
        return None
    return beam.coders.TupleSequenceCoder(windowing.windowfn.get_window_coder())


def run_packer(source: beam.PCollection, packer: PackFn) -> tuple[beam.PCollection, beam.PCollection]:
    """Returns the packs and the invalid rows."""
    step = beam.ParDo(packer).with_output_types(Any)
    step.label = packer.label
    outputs = source | names.PACK >> step.with_outputs(names.INVALID_TAG, main="packs")
    packs, invalid = outputs.packs, outputs[names.INVALID_TAG]
    packs.element_type = beam.typehints.KV[int, bytes]
    has_schema = isinstance(element_coder(source), beam.coders.RowCoder)
    # Under any other coder an element may break its own type hints, as invalid ones often do.
    element = beam.typehints.Optional[source.element_type] if has_schema else Any
    invalid.element_type = RowTypeConstraint.from_fields(
        [("element", element), ("msg", str), ("stack", str), ("reason", str)]
    )
    unwindowed = beam.Windowing(GlobalWindows())
    return with_windowing(packs, unwindowed), with_windowing(invalid, unwindowed)
