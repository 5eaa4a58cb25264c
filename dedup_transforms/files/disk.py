"""Writing files so that a crash or a full disk is noticed, and spoils nothing."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from xxhash import xxh3_64

from dedup_transforms.formats.errors import FileError


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def draft_of(path: Path) -> Path:
    return path.with_name(path.name + ".dedup.new")  # a plain ".new" may be a file of the user's


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Names the file, which the error for a full disk doesn't."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"{name} can't be written: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """A crash leaves either the old file or the whole new one, which has the mode of the old, or `like`'s."""
    draft, like = draft_of(path), like or path
    with writing(path):
        try:
            with draft.open("wb") as file:
                if like.exists():
                    with suppress(PermissionError):  # the mode's meaning depends on the group
                        shutil.chown(draft, group=like.stat().st_gid)
                    shutil.copymode(like, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some systems can't sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def measure(file: IO[bytes], most: int = sys.maxsize) -> tuple[int, xxh3_64]:
    length, digest = 0, xxh3_64()
    while chunk := file.read(min(most - length, 1 << 20)):
        digest.update(chunk)
        length += len(chunk)
    return length, digest
