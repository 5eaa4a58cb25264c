"""The bytes of a --state file, and its lock. docs/internals/formats.md is their specification."""

import json
import os
import shutil
import struct
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Final, Literal

import msgspec
from xxhash import xxh3_64

from dedup_transforms.core.snapshot import CHECKSUM_BYTES, seal, unseal
from dedup_transforms.files.disk import measure, replacing, sync_folder, writing
from dedup_transforms.files.drift import KeyForm
from dedup_transforms.files.held import Held, Parts
from dedup_transforms.files.sink import Extent
from dedup_transforms.files.tally import Tally
from dedup_transforms.files.watermark import Watermark
from dedup_transforms.formats.errors import FileError

_KIND: Final = "files --state"
_VERSION: Final = 4
_LENGTH: Final = struct.Struct("<Q")
_PART_BYTES: Final = 96 << 13  # a whole number of rows, of three integers or four


class RunProgress(msgspec.Struct):
    """One run."""

    names: list[str]
    """The inputs that no earlier run judged, as they were given."""
    now: int
    tally: Tally
    positions: list[int]
    """How many records of each input have been judged."""
    absent: list[str]
    """The fields that no record has had so far."""
    phase: Literal["reading", "publishing", "finished"] = "reading"
    extents: dict[str, Extent] = {}
    inputs: list[str] = []
    output: str = ""
    flags: dict[str, str] = {}
    seen: list[str] = []
    """The inputs of --seen that no earlier run took in, as they were given."""
    form: KeyForm = msgspec.field(default_factory=KeyForm)
    """That of this run's keys and of all earlier ones."""
    before: str = ".before"
    """The suffix of the copy that `abandon` goes back to."""


class Contents(msgspec.Struct):
    settings: dict[str, str]
    inputs: dict[str, Extent]
    progress: RunProgress
    seen: dict[str, Extent] = {}


class _Head(Contents, kw_only=True):
    watermark: int
    floor: int
    leaps: list[int] = []
    arrivals: int = 0


class StoredState:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(os.path.realpath(name))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with its process, however that ends."""
        import fcntl  # only --state needs a system that has it

        with writing(self.name):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = self.path.with_name(self.path.name + ".lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"--state {self.name} is in use by another run") from None
            yield

    def read(self) -> tuple[Contents, Held]:
        with self.path.open("rb") as file:
            end = max(os.fstat(file.fileno()).st_size - CHECKSUM_BYTES, 0)
            is_whole = measure(file, end)[1].digest() == file.read()
            file.seek(0)
            envelope = file.read(len(_envelope(_VERSION)))
            try:
                if not is_whole or envelope not in map(_envelope, range(1, _VERSION + 1)):
                    unseal(_KIND, _VERSION, envelope + file.read())  # which names the fault
                members = json.loads(file.readline())
                members["progress"].setdefault("positions", members["progress"]["tally"].get("positions"))
                head = msgspec.convert(members, _Head, str_keys=True)
            except ValueError as error:
                raise FileError(f"--state {self.name}: {error}") from error
            if envelope == _envelope(_VERSION):
                sections = [_framed(file, end) for _ in range(3)]
            elif envelope == _envelope(3):
                sections = [_framed(file, end)]
            else:
                sections = [_unframed(file, members.get(size, 0)) for size in ("marks_bytes", "places_bytes")]
                sections.append(_unframed(file, end - file.tell()))
        held = Held(Watermark(head.watermark, head.leaps), head.floor, head.arrivals, *sections)
        return Contents(head.settings, head.inputs, head.progress, head.seen), held

    def write(self, contents: Contents, held: Held) -> None:
        """Writes a part at a time: joining them would copy every key."""
        head = _Head(
            **msgspec.structs.asdict(contents),
            watermark=held.watermark.reached,
            leaps=held.watermark.leaps,
            floor=held.floor,
            arrivals=held.arrivals,
        )
        checksum = xxh3_64()
        with replacing(self.path) as file:

            def put(*pieces: bytes) -> None:
                for piece in pieces:
                    checksum.update(piece)
                    file.write(piece)

            put(_envelope(_VERSION), json.dumps(msgspec.to_builtins(head)).encode(), b"\n")
            for section in (held.marks, held.places, held.originals):
                for part in filter(None, section()):
                    put(_LENGTH.pack(len(part)), part)
                put(_LENGTH.pack(0))
            file.write(checksum.digest())

    def before(self, progress: RunProgress) -> Path:
        return self.path.with_name(self.path.name + progress.before)

    def keep_as_before(self, progress: RunProgress) -> None:
        """Notes what `abandon` goes back to."""
        if not self.path.exists():
            self.before(progress).unlink(missing_ok=True)
            return
        with self.path.open("rb") as earlier, replacing(self.before(progress), like=self.path) as copy:
            shutil.copyfileobj(earlier, copy)

    def abandon(self, progress: RunProgress) -> None:
        with writing(self.name):
            if self.before(progress).exists():
                self.before(progress).replace(self.path)
            else:
                self.path.unlink()
        sync_folder(self.path.parent)


def _framed(file: IO[bytes], end: int) -> Parts:
    spans = []
    while file.tell() < end and (size := _LENGTH.unpack(file.read(_LENGTH.size))[0]):
        spans.append((file.seek(size, os.SEEK_CUR) - size, size))
    return _read_later(file, spans)


def _unframed(file: IO[bytes], size: int) -> Parts:
    stop = file.seek(size, os.SEEK_CUR)
    return _read_later(
        file, [(at, min(_PART_BYTES, stop - at)) for at in range(stop - size, stop, _PART_BYTES)]
    )


def _read_later(file: IO[bytes], spans: list[tuple[int, int]]) -> Parts:
    """Even once a commit has replaced the file."""
    descriptor = os.dup(file.fileno())

    def parts() -> Iterable[bytes]:
        return (os.pread(descriptor, size, start) for start, size in spans)

    weakref.finalize(parts, os.close, descriptor)
    return parts


def _envelope(version: int) -> bytes:
    return seal(_KIND, version, b"")[:-CHECKSUM_BYTES]
