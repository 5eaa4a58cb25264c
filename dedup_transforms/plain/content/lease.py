"""One `claim` of a message: taken before its handler runs, and then either marked or freed."""

import secrets
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from dedup_transforms.core.errors import SettingError
from dedup_transforms.core.micros import DurationLike, read_duration, show_duration
from dedup_transforms.log import LOGGER
from dedup_transforms.plain.content.errors import InProgress, StoreError

if TYPE_CHECKING:
    from dedup_transforms.plain.content.receipts import Receipts
    from dedup_transforms.plain.content.redis_store import RedisStore

Store: TypeAlias = "Receipts | RedisStore"
_read_text: Final = lru_cache(read_duration)


class Lease:
    def __init__(self, store: Store, message: Any, fingerprint: bytes, length: DurationLike) -> None:
        self._length = (
            _read_text(length, "lease") if isinstance(length, str) else read_duration(length, "lease")
        )
        if not self._length:
            raise SettingError("$lease must be above zero")
        self.fingerprint = fingerprint
        self._store = store
        self._message = message
        self._token = secrets.randbits(63)
        self._taken = False

    def take(self) -> bool:
        """Returns whether the message is new."""
        try:
            standing = self._store.take_lease(self.fingerprint, self._token, self._length)
        except StoreError as error:
            error.messages = [self._message]
            raise
        if standing == "leased":
            raise InProgress("a copy of this message is being handled: have its sender try again")
        self._taken = standing == "new"
        return self._taken

    def mark(self) -> None:
        """Raises no StoreError: the message has been handled, and an error would have it sent again."""
        try:
            if self._taken and not self._store.mark_leased(self.fingerprint, self._token):
                LOGGER.warning(
                    "a lease of %s could not be renewed in time, so a copy may have been handled too",
                    show_duration(self._length),
                )
        except StoreError as error:
            LOGGER.warning(
                "a handled message is not marked yet, so a copy may pass after its lease: %s", error
            )

    def free(self) -> None:
        """Raises no StoreError, which would hide the handler's own."""
        try:
            if self._taken:
                self._store.free_lease(self.fingerprint, self._token)
        except StoreError as error:
            LOGGER.warning("a lease is not freed yet, so copies may be in progress until it ends: %s", error)
