"""What both forms of the deduplicator need of the place where receipts are kept."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from dedup_transforms.core.errors import SettingError, SettingTypeError, brief
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.frames import refuse_frame
from dedup_transforms.core.records.keys import encode_content, fingerprint
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.plain.receipts import Receipts, Standing

Message = TypeVar("Message")


class Store(Protocol):
    def mark(self, fingerprints: Iterable[bytes]) -> set[bytes]:
        """Returns those that are new, and remembers them. If it raises, it remembers none."""

    def forget(self, fingerprints: Iterable[bytes]) -> None:
        """If this or an end of a lease raises, the store finishes it as soon as it can."""

    def take_lease(self, fingerprint: bytes, token: int, length: int) -> Standing:
        """Says how the message stood, and if it was new, keeps it leased to the token until it is told."""

    def mark_leased(self, fingerprint: bytes, token: int) -> bool:
        """Marks the message and ends the token's lease. Returns whether that was still running."""

    def free_lease(self, fingerprint: bytes, token: int) -> None:
        """Ends the lease, unless it is another token's by now."""

    def snapshot(self) -> bytes: ...

    def restore(self, data: bytes) -> None: ...

    def close(self) -> None: ...


def open_store(
    lifetime: DurationLike,
    namespace: str | None,
    redis: Any,
    expiry: str,
    clock: Callable[[], float] | None,
    allow_eviction: bool,
    get_loop: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> Store:
    rules = Rules.from_settings(lifetime=lifetime, expiry=expiry)
    if rules.lifetime is None:
        raise SettingError('$lifetime must be a duration such as "10m", not None')
    if namespace is None and redis is not None:
        raise SettingError(
            "with $redis, give a $namespace that names this service, since all who share one hide each"
            ' other\'s messages. To keep the keys that were stored without one, give $namespace="default"'
        )
    namespace = "default" if namespace is None else namespace
    if not isinstance(namespace, str) or not namespace:
        raise SettingError("$namespace must be text that is not empty, not $value", value=brief(namespace))
    if redis is None and "://" in namespace:
        raise SettingError("$namespace looks like a URL: to use Redis, pass the URL as $redis=")
    if clock is not None and not callable(clock):
        raise SettingTypeError(
            "$clock must be a function that returns seconds, not $value", value=brief(clock)
        )
    if redis is None:
        return Receipts(rules, namespace, time.time if clock is None else clock)
    if clock is not None:
        raise SettingError("with $redis, lifetimes run by the server's clock: leave $clock out")
    try:
        from dedup_transforms.plain.content.redis_connection import Connection
        from dedup_transforms.plain.content.redis_store import RedisStore
    except ModuleNotFoundError as error:
        raise ImportError(
            'redis= needs the redis package: install this one with the extra "redis"'
        ) from error
    return RedisStore(rules, namespace, Connection(redis, get_loop), allow_eviction)


def read_batch(messages: Iterable[Message]) -> list[Message]:
    refuse_frame(messages)  # which would give its columns' names
    if isinstance(messages, str | bytes | bytearray | memoryview | Mapping):
        raise TypeError("filter takes many messages: give one to is_new")
    return list(messages)


def fingerprint_all(messages: Iterable[Any]) -> list[bytes]:
    return list(map(fingerprint, map(encode_content, messages)))


def take_winners(messages: list[Message], fingerprints: list[bytes], won: set[bytes]) -> list[Message]:
    """The first copy of each message that was won. Their fingerprints are taken out of `won`."""
    winners = []
    for message, candidate in zip(messages, fingerprints, strict=True):
        if candidate in won:
            won.remove(candidate)
            winners.append(message)
    return winners
