"""The envelope of stored bytes, and the check that stored state is opened with the settings that wrote it."""

import struct
from collections.abc import Mapping
from typing import Final

from xxhash import xxh3_64_digest

_MAGIC: Final = b"DEDUPTX\0"
_HEADER: Final = struct.Struct("<8s24sI")  # magic, kind, version
CHECKSUM_BYTES: Final = 8


def seal(kind: str, version: int, body: bytes) -> bytes:
    content = _HEADER.pack(_MAGIC, kind.encode(), version) + body
    return content + xxh3_64_digest(content)


def unseal(kind: str, version: int, sealed: bytes) -> bytes:
    """Returns the body. Raises ValueError for damage, another kind, or a later version."""
    content, checksum = sealed[:-CHECKSUM_BYTES], sealed[-CHECKSUM_BYTES:]
    if sealed[: len(_MAGIC)] != _MAGIC:
        raise ValueError("this is not a dedup-transforms snapshot, or its start is damaged")
    if len(content) < _HEADER.size or xxh3_64_digest(content) != checksum:
        raise ValueError("the snapshot is damaged: its checksum does not match")
    _, padded_kind, stored_version = _HEADER.unpack_from(content)
    stored_kind = padded_kind.rstrip(b"\0").decode()
    if stored_kind != kind:
        raise ValueError(f"this is a snapshot of {stored_kind}, not of {kind}")
    if not 0 < stored_version <= version:
        raise ValueError(f"the snapshot has format version {stored_version}; this release reads {version}")
    return bytes(content[_HEADER.size :])


class ChangedSettings(ValueError):
    def __init__(self, changes: str) -> None:
        super().__init__(changes)
        self.changes = changes

    def __str__(self) -> str:
        return (
            f"the saved state was written with other settings: {self.changes}."
            " Put them back, or start without the saved state"
        )


def check_settings(stored: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Names each setting under which stored state would be misread."""
    if changed := [name for name in {**stored, **current} if stored.get(name) != current.get(name)]:
        changes = (f"{name} was {stored.get(name)} and is now {current.get(name)}" for name in changed)
        raise ChangedSettings("; ".join(changes))
