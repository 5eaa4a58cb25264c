"""A column of text that is still in the buffer it came in. Making a Python object of a value costs most."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

_WIDEST_GRID: Final = 256
_MOST_DIGITS: Final = 19
_MAY_START_A_SPACE: Final = np.isin(np.arange(256), [*range(9, 14), *range(28, 33), 0xC2, 0xE1, 0xE2, 0xE3])


@dataclass(frozen=True)
class Spans:
    """Each value is `codes[start:end]`, and is valid UTF-8."""

    codes: NDArray[np.uint8]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of_texts(cls, values: list[Any]) -> "Spans | None":
        """None unless all the values are valid text."""
        try:
            codes = np.frombuffer("\0".join(values).encode(), np.uint8)
        except (TypeError, UnicodeEncodeError):
            return None
        ends = np.append(np.flatnonzero(codes == 0), len(codes))
        return cls(codes, np.append(0, ends[:-1] + 1), ends) if len(ends) == len(values) else None

    @classmethod
    def of_bytes(cls, values: list[bytes]) -> "Spans":
        """These need not be text, so `tolist` is not for them."""
        ends = np.fromiter(map(len, values), np.int64, len(values)).cumsum()
        return cls(np.frombuffer(b"".join(values), np.uint8), np.append(0, ends[:-1]), ends)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, positions: NDArray[np.intp]) -> "Spans":
        return Spans(self.codes, self.starts[positions], self.ends[positions])

    def tolist(self) -> list[str]:
        return list(map(bytes.decode, self.encoded()))

    def encoded(self, prefix: bytes = b"") -> list[bytes]:
        lengths = self.ends - self.starts
        width = int(lengths.max(initial=0))
        # NumPy takes the zeros off the end of each value.
        if not 0 < width <= _WIDEST_GRID or not self.codes[self.ends[lengths > 0] - 1].all():
            view, bounds = self.codes.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
            return [prefix + view[start:end] for start, end in bounds]
        width += len(prefix)
        grid = self._grid(self.starts - len(prefix), width)
        grid[:, : len(prefix)] = list(prefix)
        if lengths.min() < lengths.max():
            grid *= np.tri(width + 1, width, -1, np.uint8).take(lengths + len(prefix), axis=0)
        values: list[bytes] = grid.view(f"S{width}").ravel().tolist()
        return values

    def blanks(self) -> NDArray[np.intp]:
        """The positions of the values that are empty, or all white space."""
        is_blank = self.starts == self.ends
        if not is_blank.all():
            suspects = np.flatnonzero(_MAY_START_A_SPACE.take(self.codes.take(self.starts, mode="clip")))
            is_blank[suspects] = [
                not text.decode(errors="replace").strip() for text in self.take(suspects).encoded()
            ]
        return np.flatnonzero(is_blank)

    def equal_to(self, value: bytes) -> NDArray[np.intp]:
        positions = np.flatnonzero(self.ends - self.starts == len(value))
        for at, code in enumerate(value):
            positions = positions[self.codes[self.starts[positions] + at] == code]
        return positions

    def integers(self) -> NDArray[np.int64] | None:
        """None unless every value is all ASCII digits, and fits."""
        lengths = self.ends - self.starts
        width = int(lengths.max(initial=0))
        if not 0 < width <= _MOST_DIGITS or not lengths.all():
            return None
        digits = self._grid(self.ends - width, width) - np.uint8(ord("0"))
        if lengths.min() < width:
            digits *= np.arange(width, 0, -1) <= lengths[:, None]
        if digits.max() > 9:
            return None
        numbers: NDArray[np.int64] = (digits @ 10 ** np.arange(width, dtype=np.uint64)[::-1]).view(np.int64)
        return numbers if numbers.min() >= 0 else None

    def _grid(self, starts: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
        """A row of `width` bytes from each start, which may reach past either end of the buffer."""
        codes = self.codes
        if starts.min() < 0 or starts.max() + width > len(codes):
            margin = np.zeros(width, np.uint8)
            codes, starts = np.concatenate([margin, codes, margin]), starts + width
        windows: NDArray[np.void] = np.ndarray(len(codes) - width + 1, f"V{width}", codes.data, strides=(1,))
        return windows[starts].view(np.uint8).reshape(-1, width)
