"""What the blocking and the asyncio form share: their settings, and the store that those choose."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from dedup_transforms.core.errors import SettingError, SettingTypeError, brief
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.frames import refuse_frame
from dedup_transforms.core.records.keys import encode_content, fingerprint
from dedup_transforms.core.rules.rules import Expiry, Rules
from dedup_transforms.plain.content.lease import Lease, Store
from dedup_transforms.plain.content.receipts import Receipts
from dedup_transforms.plain.ids import Ids

Message = TypeVar("Message")


class ContentBase:
    _wait_for: Any = None
    """In the asyncio form, it waits in another thread for an asyncio client's reply."""

    def __init__(
        self,
        lifetime: DurationLike,
        namespace: str | None = None,
        redis: Any = None,
        *,
        expiry: Expiry = "fixed",
        clock: Callable[[], float] | None = None,
        allow_eviction: bool = False,
        allow_placeholders: bool = False,
    ) -> None:
        rules = Rules.from_settings(lifetime=lifetime, expiry=expiry)
        if rules.lifetime is None:
            raise SettingError('$lifetime must be a duration such as "10m", not None')
        if namespace is None and redis is not None:
            raise SettingError(
                "with $redis, give a $namespace that names this service, since all who share one hide each"
                ' other\'s messages. To keep the keys stored without one, give $namespace="default"'
            )
        namespace = "default" if namespace is None else namespace
        if not isinstance(namespace, str) or not namespace:
            raise SettingError(
                "$namespace must be text that is not empty, not $value", value=brief(namespace)
            )
        if redis is None and "://" in namespace:
            raise SettingError("$namespace looks like a URL: to use Redis, pass the URL as $redis=")
        if clock is not None and not callable(clock):
            raise SettingTypeError(
                "$clock must be a function that returns seconds, not $value", value=brief(clock)
            )
        self._fingerprints = Ids(allow_placeholders).fingerprints
        self._store: Store
        if redis is None:
            self._store = Receipts(rules, namespace, time.time if clock is None else clock)
            return
        if clock is not None:
            raise SettingError("with $redis, lifetimes run by the server's clock: leave $clock out")
        try:
            from dedup_transforms.plain.content.redis_connection import Connection
            from dedup_transforms.plain.content.redis_store import RedisStore
        except ModuleNotFoundError as error:
            raise ImportError('redis= needs this package\'s extra "redis"') from error
        self._store = RedisStore(rules, namespace, Connection(redis, self._wait_for), allow_eviction)

    def snapshot(self) -> bytes:
        """The state, for `restore`, where there is no Redis."""
        return self._store.snapshot()

    def restore(self, data: bytes) -> None:
        """Takes the state of a snapshot. Damage or other settings raise ValueError, and change nothing."""
        self._store.restore(data)

    def _lease(self, message: Any, length: DurationLike) -> Lease:
        return Lease(self._store, message, self._fingerprints([message])[0], length)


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
