import asyncio
import threading

import pytest
import redis.asyncio

from dedup_transforms import AsyncContentDeduplicator, StoreError
from tests.plain.proxy import RESERVE, running_proxy


def run(scenario, **settings):
    async def main():
        async with AsyncContentDeduplicator("1h", "default", **settings) as seen:
            await asyncio.wait_for(scenario(seen), 60)

    asyncio.run(main())


def test_concurrent_copies_have_one_winner(url):
    async def scenario(seen):
        answers = await asyncio.gather(*[seen.is_new(number % 300) for number in range(900)])
        assert answers == [True] * 300 + [False] * 600
        await seen.forget(7)
        assert await seen.filter([6, 7, 7, 300]) == [7, 300]

    run(scenario, redis=url, max_pending=200)


def test_concurrent_calls_share_round_trips(server):
    async def scenario(seen):
        assert all(await asyncio.gather(*map(seen.is_new, range(1000))))

    run(scenario, redis=server.url)
    assert server.client.info("commandstats")["cmdstat_eval"]["calls"] == 2


def test_a_lone_message_waits_for_no_timer():
    async def scenario(seen):
        answer = await seen.submit("a")
        await asyncio.sleep(0)
        assert answer.result() is True

    run(scenario)


def test_asyncio_clients(server, cluster):
    async def main():
        for client in (
            redis.asyncio.Redis.from_url(server.url),
            redis.asyncio.RedisCluster.from_url(cluster[0].url),
        ):
            async with AsyncContentDeduplicator("1h", "own client", client) as seen:
                assert len(await seen.filter(range(100))) == 100
                await seen.forget(5)
                assert await seen.filter(range(100)) == [5]
            await client.aclose()

    asyncio.run(main())


@pytest.fixture
def held_up(server):
    """A URL whose first reservation sets `reached`, and then waits for `resume`."""
    reached, resume = threading.Event(), threading.Event()
    with running_proxy(server) as proxy:
        proxy.on(RESERVE, [lambda: (reached.set(), resume.wait(60))])
        yield proxy.url, reached, resume


def test_a_fast_producer_waits(held_up):
    url, reached, resume = held_up

    async def scenario(seen):
        answers = [await seen.submit("first")]
        await asyncio.to_thread(reached.wait)

        async def produce():
            for number in range(100):
                answers.append(await seen.submit(number))

        producer = asyncio.create_task(produce())
        await asyncio.sleep(0.05)
        assert len(answers) == 1 + 10
        resume.set()
        await producer
        assert await asyncio.gather(*answers) == [True] * 101

    run(scenario, redis=url, max_pending=10)


def test_a_call_cancelled_in_flight_gives_its_message_up_and_warns(held_up, caplog):
    url, reached, resume = held_up

    async def scenario(seen):
        lone, first, second = (asyncio.create_task(seen.is_new(message)) for message in "abb")
        await asyncio.to_thread(reached.wait)
        lone.cancel()
        first.cancel()
        resume.set()
        assert await second
        assert await seen.filter(["a", "b"]) == ["a"]

    run(scenario, redis=url)
    assert caplog.text.count("Use claim") == 1


@pytest.mark.parametrize("turns", range(5))
@pytest.mark.parametrize("method", ["is_new", "filter"])
def test_a_call_cancelled_at_any_turn_marks_nothing(turns, method):
    async def scenario(seen):
        call = asyncio.create_task(getattr(seen, method)(["a"]))
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled = call.cancel()
        await asyncio.wait([call])
        assert await getattr(seen, method)(["a"]) if cancelled else call.result()

    run(scenario)


def test_each_caller_gets_its_own_error_and_can_retry(server):
    async def scenario(seen):
        server.stop()
        errors = await asyncio.gather(
            seen.is_new("a"), seen.is_new(object()), seen.filter(["b"]), return_exceptions=True
        )
        assert list(map(type, errors)) == [StoreError, TypeError, StoreError]
        assert (errors[0].messages, errors[2].messages) == (["a"], ["b"])
        server.start()
        assert await seen.filter(["a", "b"]) == ["a", "b"]

    run(scenario, redis=server.url)


def test_closing_answers_what_is_queued_and_a_snapshot_carries_it_on():
    async def main():
        async with AsyncContentDeduplicator("1h") as seen:
            answer = await seen.submit("a")
        assert answer.result() is True
        async with AsyncContentDeduplicator("1h") as again:
            again.restore(seen.snapshot())
            assert not await again.is_new("a")

    asyncio.run(main())


@pytest.mark.parametrize("turns", range(5))
def test_a_cancelled_call_does_not_hide_a_waiting_copy(turns):
    async def scenario(seen):
        first, second = (asyncio.create_task(seen.is_new("a")) for _ in range(2))
        for _ in range(turns):
            await asyncio.sleep(0)
        first.cancel()
        assert (await asyncio.gather(first, second, return_exceptions=True)).count(True) == 1

    run(scenario)


def test_a_call_in_flight_when_the_loop_ends_marks_nothing(held_up, server):
    url, reached, resume = held_up

    async def consume():
        async with AsyncContentDeduplicator("1h", "default", url) as seen:
            try:
                await seen.is_new("a")
            finally:
                asyncio.get_running_loop().call_later(0.05, resume.set)

    async def main():
        consumer = asyncio.create_task(consume())
        await asyncio.to_thread(reached.wait)
        return consumer

    async def retry(seen):
        assert await seen.is_new("a")

    assert asyncio.run(main()).cancelled()
    run(retry, redis=server.url)
