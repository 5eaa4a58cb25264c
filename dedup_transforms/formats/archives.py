"""Compressed inputs, read to their very end or not at all, and binary ones, which are refused."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

import filetype
from filetype.types import ARCHIVE

from dedup_transforms.formats.errors import FileError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED: Final = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
DAMAGE: Final = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_PIECE_BYTES: Final = 1 << 16
_HEAD_BYTES: Final = 4096
_ANY_WINDOW: Final = zstd.DecompressionParameter.window_log_max
_STREAMS: Final[dict[bytes, Callable[[], Any]]] = {
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\0": lzma.LZMADecompressor,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        zstd.ZstdDecompressor, options={_ANY_WINDOW: _ANY_WINDOW.bounds()[1]}
    ),
}
# Text may hold a signature, as "mustard" does tar's. So one counts only beside a byte that text lacks,
# and those of two or three letters not at all.
_CONTROL: Final = re.compile(rb"[\0\x02-\x06\x0e-\x1a]")
_ARCHIVES: Final = [kind for kind in ARCHIVE if kind.extension not in ("exe", "ps", "swf")]


def unpacked(name: str, raw: io.BufferedReader) -> Any:
    """A file to read from, which raises one of DAMAGE."""
    magic = raw.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    for signature, start in _STREAMS.items():
        if re.match(signature, magic):
            return io.BufferedReader(_Pieces(_streams(raw, start)))
    if name.lower().endswith(COMPRESSED):
        raise EOFError("it does not start as a gzip, bzip2, xz or zstd archive does")
    return raw


def refuse_binary(name: str, stream: Any, is_declared_text: bool) -> None:
    head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    if head.startswith((b"PAR1\x15", b"Obj\x01")):
        raise FileError(
            f"{name} holds Parquet or Avro, which can't be read as text:"
            " unpack it, or drop --format, --pattern and --records"
        )
    if _CONTROL.search(head) and (kind := filetype.match(head, _ARCHIVES)):
        raise FileError(
            f"{name} is a {kind.extension} file, which is not read: unpack it, or export its table as CSV"
        )
    # A log may have a run of zeros where a crash or a rotation left a hole, and a cell may have a stray one.
    is_garbled = "\ufffd" in head.decode(errors="replace")[:-1]
    if not is_declared_text and b"\0" in (head if is_garbled else head[:16].strip(b"\0")):
        raise FileError(
            f"{name} is not UTF-8 text. Unpack an archive, and convert ORC or Arrow to Parquet."
            " If it is text, give its --format, or its encoding, such as --encoding utf-16"
        )


def _streams(raw: io.BufferedReader, start: Callable[[], Any]) -> Iterator[bytes]:
    """Python's own files take padding, or damage at the start of a later stream, for the archive's end."""
    stream = None
    while data := raw.read1(_PIECE_BYTES):
        while data := data if stream else data.lstrip(b"\0"):
            stream = stream or start()
            yield stream.decompress(data, _PIECE_BYTES)
            while not stream.eof and not stream.needs_input:
                yield stream.decompress(b"", _PIECE_BYTES)
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream:
        raise EOFError("it ends in the middle of a stream")


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)
