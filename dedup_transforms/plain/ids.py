"""The transforms' rule for what is no key, applied to values of any type."""

from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from dedup_transforms.core.records.keys import TEXT_TAG, encode_content, fingerprint
from dedup_transforms.core.records.placeholders import is_suspect
from dedup_transforms.core.records.reading import KeyReader

_MAY_BE_NO_KEY: Final = (type(None), str, bytes, bytearray, memoryview, float, Decimal, UUID)


class Ids:
    """The methods raise BadRecord for a value that different records would share."""

    def __init__(self, allow_placeholders: bool) -> None:
        self._read = KeyReader(lambda key: key, allow_placeholders=allow_placeholders).read_key

    def check_key(self, key: Any) -> None:
        """A tuple is a key of several parts."""
        if isinstance(key, tuple):
            if not key or any(map(_is_doubtful, key)):
                self._read([part if isinstance(part, _MAY_BE_NO_KEY) else 0 for part in key])
        elif _is_doubtful(key):
            self._read(key)

    def fingerprints(self, messages: list[Any]) -> list[bytes]:
        """A single value may be an id. Any other is content, which may hold nulls."""
        if set(map(type, messages)) == {str} and all(map(str.strip, messages)):  # the usual, at less cost
            encoded = [TEXT_TAG + text.encode("utf-8", "surrogatepass") for text in messages]
            if not any(map(is_suspect, encoded)):
                return list(map(fingerprint, encoded))
        for message in filter(_is_doubtful, messages):
            self._read(message)
        return list(map(fingerprint, map(encode_content, messages)))


def _is_doubtful(value: Any) -> bool:
    """Spares the usual values the whole rule's cost."""
    kind = type(value)
    if kind is str and value.isascii():
        return not value.strip() or is_suspect(TEXT_TAG + value.encode())
    if kind is bytes and value[:1].isalnum():
        return is_suspect(TEXT_TAG + value)
    return kind is not int and kind is not dict and isinstance(value, _MAY_BE_NO_KEY)
