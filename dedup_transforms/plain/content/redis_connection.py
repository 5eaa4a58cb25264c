"""Sends commands to a Redis server or cluster, through a URL or a user's client, and words its failures."""

import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, Final

import redis
import redis.asyncio
from redis import exceptions

from dedup_transforms.core.errors import SettingTypeError
from dedup_transforms.plain.content.errors import StoreError

_RETRY_PAUSES: Final = (0.05, 0.2)
_TIMEOUTS: Final[dict[str, Any]] = {"socket_timeout": 5, "socket_connect_timeout": 5}
_FAILURES: Final = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_DEMOTED: Final = (exceptions.ReadOnlyError, exceptions.MasterDownError)
_PASSING: Final = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ClusterError, *_DEMOTED)


class Connection:
    """`wait_for` gives the result of an asyncio client's coroutine, whose loop runs in another thread."""

    def __init__(self, server: Any, wait_for: Callable[[Any], Any] | None) -> None:
        self._url = server if isinstance(server, str) else None
        if self._url is not None:
            redis.ConnectionPool.from_url(self._url)  # a wrong URL is refused now, with no connection
        elif not hasattr(server, "execute_command"):
            raise SettingTypeError(
                "$redis must be a URL or a redis-py client, not $value", value=type(server).__qualname__
            )
        elif wait_for is None and inspect.iscoroutinefunction(server.execute_command):
            raise TypeError("an asyncio client needs AsyncContentDeduplicator")
        self._client: Any = None if self._url is not None else server
        self._wait_for = wait_for
        self._connecting = threading.Lock()

    def is_cluster(self) -> bool:
        return isinstance(self._connect(), redis.RedisCluster | redis.asyncio.RedisCluster)

    def send(self, *command: Any, **options: Any) -> Any:
        """The command may run more than once, and may have run when StoreError is raised."""

        def attempt() -> Any:
            try:
                return self._result(client.execute_command(*command, **options))
            except _DEMOTED:
                # Open connections stay with the old primary. New ones go where the address now points.
                if not self.is_cluster():
                    self._result(client.connection_pool.disconnect(inuse_connections=False))
                raise

        client = self._connect()
        reply = _persist(attempt)
        return reply.decode() if isinstance(reply, bytes) else reply

    def refuse_eviction(self) -> None:
        """Raises StoreError unless every primary keeps its keys. Managed servers forbid CONFIG, not INFO."""
        try:
            reply = self.send("INFO", "memory", **{"target_nodes": "primaries"} if self.is_cluster() else {})
        except StoreError as error:
            if not isinstance(error.__cause__, exceptions.ResponseError):
                raise
            raise StoreError(
                f"Redis refused INFO, which tells whether it evicts keys ({error.__cause__}): allow that"
                " command, or give allow_eviction=True"
            ) from error.__cause__
        for memory in [each for each in reply.values() if isinstance(each, dict)] or [reply]:
            policy = memory.get("maxmemory_policy", "unknown")
            if policy != "noeviction" and memory.get("maxmemory") != 0:  # some hide the limit that they have
                raise StoreError(
                    f"Redis has a memory limit and the maxmemory-policy {policy}, so when it is full it"
                    " forgets messages and their copies pass: set the policy to noeviction, or give"
                    " allow_eviction=True"
                )

    def close(self) -> None:
        if self._url is not None and self._client is not None:
            self._client.close()
            self._client = None

    def _result(self, reply: Any) -> Any:
        return self._wait_for(reply) if self._wait_for and inspect.iscoroutine(reply) else reply

    def _connect(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = _persist(lambda: _open_url(str(self._url)))
            return self._client


def _open_url(url: str) -> Any:
    client: Any = redis.Redis.from_url(url, **_TIMEOUTS)
    try:
        # Each has its own key prefix, so whatever refuses either command must stay a lone server.
        client.execute_command("CLUSTER", "KEYSLOT", "any")
        client.execute_command("CLUSTER", "SLOTS")  # a lone Valkey 9 refuses only this one
    except exceptions.ResponseError:
        return client
    client.close()
    return redis.RedisCluster.from_url(url, **_TIMEOUTS)


def _persist(attempt: Callable[[], Any]) -> Any:
    """Tries again after a failure that may pass, and raises StoreError in the end."""
    try:
        for pause in _RETRY_PAUSES:
            try:
                return attempt()
            except _PASSING:
                time.sleep(pause)
        return attempt()
    except _FAILURES as error:
        raise StoreError(f"Redis {_diagnose(error)}: {error}") from error


def _diagnose(error: Exception) -> str:
    if "maxmemory" in str(error):
        return "is full; raise its maxmemory or shorten the lifetime"
    if "hash to the same slot" in str(error):
        return (
            "put one namespace's keys in several slots, since they are binary and can hold braces."
            ' On Redis Cloud, use a database with the "Redis hashing policy", not the standard one'
        )
    return "refused the request" if isinstance(error, exceptions.ResponseError) else "is not available"
