"""The blocking form."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dedup_transforms.core.micros import DurationLike
from dedup_transforms.plain.content.base import (
    ContentBase,
    Message,
    fingerprint_all,
    read_batch,
    take_winners,
)
from dedup_transforms.plain.content.errors import StoreError


class ContentDeduplicator(ContentBase):
    """The first receipt of a message hides its copies for `lifetime`. It is thread-safe.

    Args:
        lifetime: How long a message is remembered, such as "24h".
        namespace: All who use the same one, on the same Redis, share what they have seen. Redis needs one.
        redis: A URL or a client. Without it, messages are remembered in this process.
        expiry: "fixed" counts the lifetime from the first copy, and "sliding" from the last.
        clock: Replaces the wall clock where there is no Redis, and returns seconds.
        allow_eviction: Accepts a Redis that forgets messages when it is full, so that their copies pass.
        allow_placeholders: Takes a message such as "NULL" or "NA" for a real one. None and "" never are.
    """

    @contextmanager
    def claim(self, message: Any, lease: DurationLike = "30s") -> Iterator[bool]:
        """Gives whether the message is new, and marks it only when the block ends normally.

        A copy that is claimed meanwhile raises InProgress. The lease is renewed while the block runs: if
        this process dies, the message is free after `lease`.
        """
        held = self._lease(message, lease)
        try:
            yield held.take()
        except BaseException:
            held.free()
            raise
        held.mark()

    def is_new(self, message: Any) -> bool:
        """Returns True, and remembers the message, if no copy of it is remembered."""
        return bool(self._mark([message], self._fingerprints([message])))

    def filter(self, messages: Iterable[Message]) -> list[Message]:
        """Judges a batch, and returns the new messages in order. If it raises, none was marked as seen."""
        batch = read_batch(messages)
        fingerprints = self._fingerprints(batch)
        return take_winners(batch, fingerprints, self._mark(batch, fingerprints))

    def forget(self, message: Any) -> None:
        """Lets the next copy of the message through, as a handler that failed should."""
        self._store.forget(fingerprint_all([message]))

    def close(self) -> None:
        """Closes the connections that were opened for a URL. A client that was passed in stays open."""
        self._store.close()

    def __enter__(self) -> "ContentDeduplicator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mark(self, batch: list[Any], fingerprints: list[bytes]) -> set[bytes]:
        try:
            return self._store.mark(fingerprints)
        except StoreError as error:
            error.messages = batch
            raise
