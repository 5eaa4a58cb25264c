"""Receipts in Redis: a key a message, which expires by itself. docs/internals/formats.md has the layout.

A caller that has begun to settle is always given its messages, even if Redis then stops answering: that
risks a second copy, where an error would risk none at all. A write that follows a caller's answer can't be
taken back, so if it fails it is *owed*: it is tried every second, and the next call sends it first.
"""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, count
from typing import Any, Final, NamedTuple, NoReturn
from urllib.parse import quote

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from dedup_transforms.chore import Chore
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.log import LOGGER
from dedup_transforms.plain.content import redis_scripts as scripts
from dedup_transforms.plain.content.errors import StoreError
from dedup_transforms.plain.content.receipts import Standing
from dedup_transforms.plain.content.redis_connection import Connection

_KEYS_PER_SCRIPT: Final = 1000  # Redis does nothing else while a script runs
_CLUSTER_SHARDS: Final = 16
_POLICY_SECONDS: Final = 10  # a policy can be changed, and another server can take over
_OWED_SECONDS: Final = 1
_LEASE: Final = b":lease"

Command = tuple[Any, ...]


class _Reservation(NamedTuple):
    prefix: bytes
    token: int
    fingerprints: list[bytes]
    contested: bool = False


class RedisStore:
    def __init__(self, rules: Rules, namespace: str, connection: Connection, allow_eviction: bool) -> None:
        self._connection = connection
        name = quote(namespace, safe="").encode()
        self._prefix = b"dt1{%b}" % name
        self._cluster_prefixes = [_cluster_prefix(name, shard) for shard in range(_CLUSTER_SHARDS)]
        self._arguments = (_milliseconds(rules.span), rules.describe()["expiry"])
        self._owed: deque[Command] = deque()
        self._sending_owed = threading.Lock()
        self._leases: dict[int, tuple[bytes, int]] = {}  # by token: a fingerprint, and milliseconds
        self._upkeep = Chore(self._keep_up)
        self._policy_due = math.inf if allow_eviction else -math.inf

    def mark(self, fingerprints: Iterable[bytes]) -> set[bytes]:
        """Returns those that are new, and remembers them. If it raises, it remembers none."""
        self._begin()
        reservations = []
        for prefix, part in self._split(fingerprints):
            reservation = _Reservation(prefix, secrets.randbits(63), part)
            verdicts = self._run_step(scripts.RESERVE, reservation) or ""
            if candidates := _not_duplicates(part, verdicts):
                reservations.append(reservation._replace(fingerprints=candidates, contested="c" in verdicts))

        won: set[bytes] = set()
        try:
            while reservations:
                won.update(self._settle(reservations[-1]))
                reservations.pop()
        except StoreError as error:
            for reservation in reservations:
                won.update(reservation.fingerprints)
                self._owe(("ZREM", reservation.prefix, reservation.token))
            LOGGER.warning("new messages were let through unconfirmed, so a copy may pass too: %s", error)
        return won

    def forget(self, fingerprints: Iterable[bytes]) -> None:
        self._send_or_owe(
            *[("DEL", *[prefix + each for each in part]) for prefix, part in self._split(fingerprints)]
        )

    def take_lease(self, fingerprint: bytes, token: int, length: int) -> Standing:
        self._begin()
        keys, length = self._lease_keys(fingerprint), _milliseconds(length)
        try:
            standing: Standing = self._connection.send(*self._script(scripts.TAKE_LEASE, keys, token), length)
        except StoreError:
            self._owe(self._script(scripts.FREE_LEASE, keys[-1:], token))  # only the reply may have been lost
            raise
        if standing == "new":
            self._leases[token] = fingerprint, length
            self._upkeep.run_within(_renewal_seconds(length))
        return standing

    def mark_leased(self, fingerprint: bytes, token: int) -> bool:
        """Returns whether the token's lease was still running."""
        return bool(self._end_lease(scripts.MARK_LEASED, self._lease_keys(fingerprint), token))

    def free_lease(self, fingerprint: bytes, token: int) -> None:
        self._end_lease(scripts.FREE_LEASE, self._lease_keys(fingerprint)[-1:], token)

    def snapshot(self) -> NoReturn:
        raise ValueError("with redis the state is on the server, which has snapshots of its own")

    def restore(self, data: bytes) -> NoReturn:
        self.snapshot()

    def close(self) -> None:
        self._upkeep.stop()
        try:
            self._send_owed()
        finally:
            self._connection.close()

    def _begin(self) -> None:
        self._send_owed()
        if time.monotonic() >= self._policy_due:
            self._connection.refuse_eviction()
            self._policy_due = time.monotonic() + _POLICY_SECONDS

    def _end_lease(self, script: str, keys: list[bytes], token: int) -> Any:
        try:
            return self._send_or_owe(self._script(script, keys, token))
        finally:
            del self._leases[token]

    def _keep_up(self) -> float:
        """Renews the leases of the blocks that are running, and sends what is owed."""
        leases = {each: (token, length) for token, (each, length) in self._leases.copy().items()}
        for prefix, part in self._split(leases):
            keys = [prefix + each + _LEASE for each in part]
            with suppress(StoreError):  # the block's end says so, if its lease runs out
                self._connection.send(
                    "EVAL", scripts.RENEW_LEASES, len(keys), *keys, *chain(*(leases[each] for each in part))
                )
        with suppress(StoreError):
            self._send_owed()
        pauses = [_renewal_seconds(length) for _, length in leases.values()]
        return min([*pauses, _OWED_SECONDS if self._owed else math.inf])

    def _settle(self, reservation: _Reservation) -> list[bytes]:
        token_alone = reservation._replace(fingerprints=[])
        if not reservation.contested and self._run_step(scripts.SETTLE, token_alone) is not None:
            return reservation.fingerprints
        return _not_duplicates(reservation.fingerprints, self._run_step(scripts.SETTLE, reservation) or "")

    def _send_or_owe(self, *commands: Command) -> Any:
        """Returns the last reply."""
        unsent, reply = deque(commands), None
        try:
            self._send_owed()
            while unsent:
                reply = self._connection.send(*unsent[0])
                unsent.popleft()
        finally:
            for command in unsent:
                self._owe(command)
        return reply

    def _owe(self, command: Command) -> None:
        self._owed.append(command)
        self._upkeep.run_within(_OWED_SECONDS)

    def _send_owed(self) -> None:
        if self._owed:
            with self._sending_owed:  # a call must not overtake a `forget` that another thread is sending
                while self._owed:
                    self._connection.send(*self._owed[0])
                    self._owed.popleft()

    def _split(self, fingerprints: Iterable[bytes]) -> Iterator[tuple[bytes, list[bytes]]]:
        """Distinct fingerprints, in parts that share a key prefix, and with it a slot of a cluster."""
        shards = {self._prefix: list(dict.fromkeys(fingerprints))}
        if self._connection.is_cluster():
            for each in shards.pop(self._prefix):
                shards.setdefault(self._cluster_prefixes[each[0] % _CLUSTER_SHARDS], []).append(each)
        for prefix, members in shards.items():
            for start in range(0, len(members), _KEYS_PER_SCRIPT):
                yield prefix, members[start : start + _KEYS_PER_SCRIPT]

    def _lease_keys(self, fingerprint: bytes) -> list[bytes]:
        prefix, _ = next(self._split([fingerprint]))
        return [prefix, prefix + fingerprint, prefix + fingerprint + _LEASE]

    def _script(self, script: str, keys: list[bytes], token: int) -> Command:
        return ("EVAL", script, len(keys), *keys, token, *self._arguments)

    def _run_step(self, script: str, reservation: _Reservation) -> str | None:
        prefix, token, fingerprints, _ = reservation
        keys = [prefix, *[prefix + each for each in fingerprints]]
        verdicts: str | None = self._connection.send(*self._script(script, keys, token))
        return verdicts


def _cluster_prefix(name: bytes, shard: int) -> bytes:
    """The first prefix whose slot is in the shard's own part of the slots. Plain numbers would bunch."""
    prefixes = (b"dt1{%x:%b}" % (salt, name) for salt in count())
    return next(
        each for each in prefixes if key_slot(each) * _CLUSTER_SHARDS // REDIS_CLUSTER_HASH_SLOTS == shard
    )


def _milliseconds(micros: int) -> int:
    return -(-micros // 1000)


def _renewal_seconds(lease_milliseconds: int) -> float:
    """Soon enough for one renewal to fail."""
    return min(lease_milliseconds / 3000, 60)


def _not_duplicates(fingerprints: list[bytes], verdicts: str) -> list[bytes]:
    return list(compress(fingerprints, map("d".__ne__, verdicts)))
