"""The lifetime rule by a clock, for fingerprints, in about 30 bytes each.

A receipt is a fingerprint and the time from which its lifetime runs. Receipts lie end to end in buckets,
oldest first, where `bytearray.find` looks them up: a dict would take five times the memory.
"""

import struct
import threading
from collections.abc import Callable, Iterable
from typing import Final, Literal

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.records.keys import KEY_ENCODING_VERSION
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.values import seal_state, unseal_state

_RECEIPT: Final = struct.Struct("<16sq")
_KIND: Final = "ContentDeduplicator"
_VERSION: Final = 1

Standing = Literal["new", "marked", "leased"]


class Receipts:
    def __init__(self, rules: Rules, namespace: str, clock: Callable[[], float]) -> None:
        self._rules = rules
        self._settings = {
            **rules.describe(),
            "namespace": namespace,
            "key encoding": str(KEY_ENCODING_VERSION),
        }
        self._clock = clock
        self._lock = threading.RLock()
        self._buckets: dict[bytes, bytearray] = {}
        self._swept = NEVER
        self._leases: set[bytes] = set()  # they need no length, since they end with the process

    def mark(self, fingerprints: Iterable[bytes], remember_new: bool = True) -> set[bytes]:
        """Returns those that are new. The others are renewed, if the lifetime slides."""
        won = set()
        with self._lock:
            now = self._now()
            ended, sliding = now - self._rules.span, self._rules.sliding
            if self._swept <= ended or self._swept > now:
                self._sweep(now)
            buckets, read, stamp = self._buckets, _RECEIPT.unpack_from, now.to_bytes(8, "little", signed=True)
            for fingerprint in fingerprints:
                bucket = buckets.get(fingerprint[:2])
                if bucket is None:
                    bucket = buckets[fingerprint[:2]] = bytearray()
                elif bucket and read(bucket)[1] <= ended:
                    _drop_ended(bucket, ended)
                at = bucket.find(fingerprint)
                if at < 0 or read(bucket, at)[1] <= ended:
                    won.add(fingerprint)
                    if not remember_new:
                        continue
                elif not sliding:
                    continue
                if at >= 0:
                    del bucket[at : at + _RECEIPT.size]
                bucket += fingerprint + stamp
        return won

    def forget(self, fingerprints: Iterable[bytes]) -> None:
        with self._lock:
            for fingerprint in fingerprints:
                bucket = self._buckets.get(fingerprint[:2], bytearray())
                if (at := bucket.find(fingerprint)) >= 0:
                    del bucket[at : at + _RECEIPT.size]

    def take_lease(self, fingerprint: bytes, token: int, length: int) -> Standing:
        with self._lock:
            if not self.mark([fingerprint], remember_new=False):
                return "marked"
            if fingerprint in self._leases:
                return "leased"
            self._leases.add(fingerprint)
            return "new"

    def mark_leased(self, fingerprint: bytes, token: int) -> bool:
        with self._lock:
            self._leases.remove(fingerprint)
            self.forget([fingerprint])  # the lifetime starts now, even if another has marked it meanwhile
            self.mark([fingerprint])
        return True

    def free_lease(self, fingerprint: bytes, token: int) -> None:
        with self._lock:
            self._leases.remove(fingerprint)

    def snapshot(self) -> bytes:
        with self._lock:
            self._sweep(self._now())
            packed = b"".join(self._buckets.values())
        return seal_state(_KIND, _VERSION, self._settings, None, packed)

    def restore(self, data: bytes) -> None:
        _, packed = unseal_state(_KIND, _VERSION, self._settings, data)
        buckets: dict[bytes, bytearray] = {}
        for at in range(0, len(packed), _RECEIPT.size):
            buckets.setdefault(packed[at : at + 2], bytearray()).extend(packed[at : at + _RECEIPT.size])
        with self._lock:
            self._buckets, self._swept = buckets, NEVER

    def close(self) -> None:
        """There is no connection to close."""

    def _now(self) -> int:
        return round(self._clock() * SECOND)

    def _sweep(self, now: int) -> None:
        """Once a lifetime, frees the buckets that no message has touched."""
        for bucket in self._buckets.values():
            _drop_ended(bucket, now - self._rules.span)
        self._buckets = {prefix: bucket for prefix, bucket in self._buckets.items() if bucket}
        self._swept = now


def _drop_ended(bucket: bytearray, ended: int) -> None:
    while bucket and _RECEIPT.unpack_from(bucket)[1] <= ended:
        del bucket[: _RECEIPT.size]
