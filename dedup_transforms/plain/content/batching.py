"""The asyncio form. One task takes all that is queued to the store, and ends when nothing is.

There is no timer: a lone call goes at once, and those that arrive meanwhile make up the next batch.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent import futures
from contextlib import asynccontextmanager
from typing import Any, Final, NamedTuple, TypeVar

from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.rules.rules import Expiry, check_count
from dedup_transforms.log import LOGGER
from dedup_transforms.plain.content.base import (
    ContentBase,
    Message,
    fingerprint_all,
    read_batch,
    take_winners,
)
from dedup_transforms.plain.content.errors import InProgress, StoreError

Result = TypeVar("Result")

_LEASE_THREADS: Final = 16


class _Call(NamedTuple):
    messages: list[Any]
    fingerprints: list[bytes]
    answer: "asyncio.Future[Any]"
    shape: Callable[[list[Any]], Any]
    """Turns the call's new messages into its answer."""


class AsyncContentDeduplicator(ContentBase):
    """`ContentDeduplicator` for one event loop, where concurrent calls share round trips to Redis.

    A cancelled call gives its message back. `max_pending` is the most calls that are queued: more wait for
    room. The other arguments are those of `ContentDeduplicator`.
    """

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
        max_pending: int = 4096,
    ) -> None:
        check_count(max_pending, "max_pending")
        super().__init__(
            lifetime,
            namespace,
            redis,
            expiry=expiry,
            clock=clock,
            allow_eviction=allow_eviction,
            allow_placeholders=allow_placeholders,
        )
        self._loop: asyncio.AbstractEventLoop
        # One thread, so that giving back waits for a batch whose caller has been cancelled.
        self._thread = None if redis is None else futures.ThreadPoolExecutor(1)
        self._lease_threads = None if redis is None else futures.ThreadPoolExecutor(_LEASE_THREADS)
        self._lease_ends: set[asyncio.Future[None]] = set()
        self._warned_of_cancelling = False
        self._queue: asyncio.Queue[_Call] = asyncio.Queue(max_pending)
        self._abandoned: set[bytes] = set()  # won, and handed to no caller
        self._worker: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def claim(self, message: Any, lease: DurationLike = "30s") -> AsyncIterator[bool]:
        """As `ContentDeduplicator.claim`. A cancellation frees the message, as an exception does."""
        held = self._lease(message, lease)
        if held.fingerprint in self._abandoned:
            self._wake()
            raise InProgress("a copy of this message is being given back: have its sender try again")
        self._loop = asyncio.get_running_loop()
        taking = None if self._lease_threads is None else self._lease_threads.submit(held.take)
        try:
            yield held.take() if taking is None else await asyncio.wrap_future(taking)
        except BaseException:
            await self._end_lease(held.free, taking)
            raise
        await self._end_lease(held.mark, taking)

    async def is_new(self, message: Any) -> bool:
        """Returns True, and remembers the message, if no copy of it is remembered."""
        return await self._ask([message], bool)

    async def filter(self, messages: Iterable[Message]) -> list[Message]:
        """Judges a batch, and returns the new messages in order. If it raises, none was marked as seen."""
        return await self._ask(read_batch(messages), list)

    async def submit(self, message: Any) -> "asyncio.Future[bool]":
        """Waits only for room in the queue, and returns a future of what `is_new` would return."""
        return await self._enqueue([message], bool)

    async def forget(self, message: Any) -> None:
        """Lets the next copy of the message through, as a handler that failed should."""
        await self._run(self._store.forget, fingerprint_all([message]))

    async def aclose(self) -> None:
        """Answers the calls that are queued, and closes the connections that were opened for a URL."""
        while self._worker and not self._worker.done():
            await asyncio.wait([self._worker])
        if self._lease_ends:
            await asyncio.wait(self._lease_ends)
        try:
            await self._run(self._release_abandoned)
        finally:
            await self._run(self._store.close)

    async def __aenter__(self) -> "AsyncContentDeduplicator":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _end_lease(self, end: Callable[[], None], taking: "futures.Future[bool] | None") -> None:
        """Waits for a `taking` whose caller was cancelled, and runs on if the caller is cancelled again."""
        if taking is None:
            return end()

        def end_once_taken() -> None:
            futures.wait([taking])
            end()

        ending = self._loop.run_in_executor(self._lease_threads, end_once_taken)
        self._lease_ends.add(ending)
        ending.add_done_callback(self._lease_ends.discard)
        await asyncio.shield(ending)

    async def _ask(self, messages: list[Any], shape: Callable[[list[Any]], Result]) -> Result:
        answer = await self._enqueue(messages, shape)
        try:
            return await answer
        except asyncio.CancelledError:
            # The caller can be cancelled after its answer was set, and before it wakes.
            if answer.done() and not answer.cancelled() and not answer.exception():
                won: Any = answer.result()
                self._abandoned.update(fingerprint_all(messages if won is True else won or ()))
                self._wake()
            raise

    async def _enqueue(
        self, messages: list[Any], shape: Callable[[list[Any]], Result]
    ) -> "asyncio.Future[Result]":
        answer = asyncio.get_running_loop().create_future()
        await self._queue.put(_Call(messages, self._fingerprints(messages), answer, shape))
        self._wake()
        return answer

    def _wait_for(self, reply: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(reply, self._loop).result()

    def _wake(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._abandoned or not self._queue.empty():
            calls = [self._queue.get_nowait() for _ in range(self._queue.qsize())]
            try:
                if self._abandoned:
                    await self._run(self._release_abandoned)
                await self._answer([call for call in calls if not call.answer.done()])
            except Exception as error:
                for call in calls:
                    if not call.answer.done():
                        call.answer.set_exception(_for_caller(error, call.messages))
                if self._queue.empty():
                    return  # what is still abandoned is released before the next batch

    async def _answer(self, calls: list[_Call]) -> None:
        await self._run(self._mark, [each for call in calls for each in call.fingerprints])
        while calls:
            handed_out: set[bytes] = set()
            copies = []
            for call in calls:
                if not handed_out.isdisjoint(call.fingerprints):
                    copies.append(call)
                elif not call.answer.done():
                    handed_out.update(self._abandoned.intersection(call.fingerprints))
                    winners = take_winners(call.messages, call.fingerprints, self._abandoned)
                    call.answer.set_result(call.shape(winners))
            if calls := copies:
                await asyncio.sleep(0)  # winners wake first, and a cancelled one gives its message back

    def _mark(self, fingerprints: list[bytes]) -> None:
        self._abandoned.update(self._store.mark(fingerprints))

    def _release_abandoned(self) -> None:
        if abandoned := set(self._abandoned):
            if self._thread is not None and not self._warned_of_cancelling:
                self._warned_of_cancelling = True
                LOGGER.warning(
                    "a cancelled call's message was marked until now, so another process may have dropped a"
                    " copy of it. Use claim where a call can be cancelled"
                )
            try:
                self._store.forget(abandoned)
            finally:
                self._abandoned.difference_update(abandoned)  # what failed, the store now owes

    async def _run(self, function: Callable[..., None], *arguments: Any) -> None:
        self._loop = asyncio.get_running_loop()
        if self._thread is None:
            function(*arguments)
        else:
            await self._loop.run_in_executor(self._thread, function, *arguments)


def _for_caller(error: Exception, messages: list[Any]) -> Exception:
    if not isinstance(error, StoreError):
        return error
    own = StoreError(*error.args)
    own.messages, own.__cause__ = messages, error.__cause__
    return own
