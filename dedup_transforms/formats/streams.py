"""From an input's name to its lines: Beam's file systems, compression and encodings."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

from dedup_transforms.formats.archives import COMPRESSED, DAMAGE, refuse_binary, unpacked
from dedup_transforms.formats.errors import FileError

STDIN: Final = "-"
MAX_RECORD_BYTES: Final = 32 << 20
TOO_LONG: Final = f"the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"

_MAX_SKIPPED_BYTES: Final = 1 << 30
_SHOWN_BYTES: Final = 1000

_stopped: set[str] = set()


class Overlong(bytes):
    """The start of a line that is past the limit. It is always a stretch of its own."""


def is_remote(name: str) -> bool:
    return re.match(r"[a-zA-Z][-a-zA-Z0-9+.]+://", name) is not None


def extension_of(name: str) -> str:
    """Less that of any compression, and a rotated log's number."""
    stem, extension = os.path.splitext(name)
    return extension_of(stem) if extension.lower() in COMPRESSED or extension[1:].isdigit() else extension


def size_of(name: str) -> int | None:
    """None for a stream."""
    if is_remote(name):
        return int(file_systems().get_filesystem(name).size(name))
    return os.path.getsize(name) if name != STDIN and os.path.isfile(name) else None


def open_raw(name: str, holds_descriptor: bool = True) -> io.BufferedReader:
    if not holds_descriptor and name != STDIN and os.path.isfile(name):
        return io.BufferedReader(_ReopenedFile(name))
    if is_remote(name):
        return io.BufferedReader(file_systems().open(name, compression_type="uncompressed"))
    return open(sys.stdin.fileno(), "rb", closefd=False) if name == STDIN else open(name, "rb")


class _ReopenedFile(io.RawIOBase):
    """Is open only during a read, so that more files can be merged than a process may have open."""

    def __init__(self, name: str) -> None:
        self._name, self._status, self._position = name, os.stat(name), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._status.st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with io.FileIO(self._name) as file:
            if not os.path.samestat(os.fstat(file.fileno()), self._status):
                raise FileError(f"{self._name} was replaced while it was being read")
            file.seek(self._position)
            count = file.readinto(buffer) or 0
        self._position += count
        return count


def stop_standard_input() -> None:
    """Ends a live stream from a signal handler. A line that has only partly arrived is no record."""
    _stopped.add(STDIN)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())


@cache
def file_systems() -> Any:
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions

    FileSystems.set_options(PipelineOptions([]))  # S3's can't do without, and then goes by AWS's variables
    return FileSystems


class Text:
    """An input as chunks of UTF-8, whatever its compression and encoding, less any byte-order mark.

    Bytes that the encoding doesn't cover are carried along, so that they can be written back.
    """

    def __init__(
        self, name: str, raw: io.BufferedReader, encoding: str, chunk_bytes: int, has_format: bool = False
    ) -> None:
        self.name, self._has_format = name, has_format
        self._chunks = self._read(raw, encoding, chunk_bytes)
        self.start = b""
        """The first chunks: enough of them to hold something other than white space."""
        for chunk in self._chunks:
            self.start += chunk
            if self.start.strip(codecs.BOM_UTF8 + b" \t\r\n") or len(self.start) > MAX_RECORD_BYTES:
                break
        self.marked = self.start.startswith(codecs.BOM_UTF8)
        self.start = self.start.removeprefix(codecs.BOM_UTF8)
        if self.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FileError(f"{name} is not UTF-8 text: give its encoding, such as --encoding utf-16")

    def __iter__(self) -> Iterator[bytes]:
        yield self.start
        yield from self._chunks

    def stretches(self, bare_returns: bool = False) -> Iterator[bytes]:
        """Yields the whole lines that have arrived, end to end. The very last may have no ending."""
        pending: list[bytes] = []
        size = 0
        for chunk in self:
            if bare_returns and pending and pending[-1].endswith(b"\r"):
                chunk, pending[-1], size = b"\r" + chunk, pending[-1][:-1], size - 1
            end = chunk.rfind(b"\n") + 1
            if bare_returns:  # a return at the very end waits, since its line feed may be on the way
                end = max(end, chunk.rfind(b"\r", end, -1) + 1)
            if end:
                first = split_lines(chunk, bare_returns)[0] if size + end > MAX_RECORD_BYTES else b""
                if size + len(first) > MAX_RECORD_BYTES:
                    yield _overlong([*pending, first])
                    if len(first) < end:
                        yield chunk[len(first) : end]
                else:
                    yield b"".join([*pending, memoryview(chunk)[:end]])
                pending, size = [], 0
            if size > MAX_RECORD_BYTES:
                pending = [_overlong(pending)]
            pending.append(chunk[end:])
            size += len(chunk) - end
            if size > _MAX_SKIPPED_BYTES:
                raise FileError(f"{self.name} has a line of more than 1 GiB: {TOO_LONG}")
        if size and self.name not in _stopped:
            yield _overlong(pending) if size > MAX_RECORD_BYTES else b"".join(pending)

    def _read(self, raw: io.BufferedReader, encoding: str, chunk_bytes: int) -> Iterator[bytes]:
        decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("surrogateescape")
        try:
            stream = unpacked(self.name, raw)
            refuse_binary(self.name, stream, self._has_format or encoding.startswith(("utf-16", "utf-32")))
            read = stream.read1 if self.name == STDIN else stream.read
            while chunk := read(chunk_bytes):
                yield decoder.decode(chunk).encode(errors="surrogateescape") if decoder else chunk
            yield decoder.decode(b"", True).encode(errors="surrogateescape") if decoder else b""
        except DAMAGE as error:
            raise FileError(f"{self.name} is cut off, damaged or unreadable: {error}") from error
        except UnicodeError as error:
            raise FileError(f"{self.name} is not {encoding} text ({error}): check --encoding") from error


def split_lines(stretch: bytes, bare_returns: bool) -> list[bytes]:
    """With their endings."""
    if type(stretch) is Overlong:
        return [stretch]
    return stretch.splitlines(keepends=True) if bare_returns else io.BytesIO(stretch).readlines()


def _overlong(pieces: list[bytes]) -> Overlong:
    return Overlong(b"".join(piece[:_SHOWN_BYTES] for piece in pieces)[:_SHOWN_BYTES])
