import asyncio
import multiprocessing
import signal
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import redis.asyncio

from dedup_transforms import AsyncContentDeduplicator, ContentDeduplicator, InProgress, StoreError
from dedup_transforms.plain.content import redis_store
from tests.plain.proxy import FREE, MARK, OUTAGE, RENEW, RESERVE, SETTLE, TAKE
from tests.plain.servers import running_server, wait_until
from tests.plain.test_asyncio import run
from tests.plain.test_redis import KEY_OF_A, shared


class HandlerFailed(Exception):
    pass


def deliver(seen, message, **settings):
    """What a web hook would answer."""
    try:
        with seen.claim(message, **settings) as is_new:
            return "handled" if is_new else "duplicate"
    except InProgress:
        return "try again"


async def deliver_async(seen, message):
    try:
        async with seen.claim(message) as is_new:
            await asyncio.sleep(0)
            return "handled" if is_new else "duplicate"
    except InProgress:
        return "try again"


def fail(block, error=HandlerFailed):
    """Ends a block that was entered by hand with an exception, which it must not swallow."""
    assert not block.__exit__(error, error(), None)


def entered(block):
    assert block.__enter__() is True
    return block


@pytest.fixture
def seen(url):
    with ContentDeduplicator("1h", "default", url) as opened:
        yield opened


@pytest.mark.parametrize("error", [HandlerFailed, ConnectionError, TimeoutError, KeyboardInterrupt])
def test_a_retry_during_a_handler_that_then_fails_is_not_lost(seen, error, caplog):
    first = entered(seen.claim("a"))
    assert [deliver(seen, each) for each in "aab"] == ["try again", "try again", "handled"]
    fail(first, error)
    assert [deliver(seen, "a") for _ in range(2)] == ["handled", "duplicate"]
    assert not seen.is_new("a")
    assert not caplog.text


def test_a_duplicate_s_block_that_fails_unmarks_nothing(seen):
    seen.is_new("a")
    with suppress(HandlerFailed), seen.claim("a") as is_new:
        raise HandlerFailed
    assert (is_new, deliver(seen, "a")) == (False, "duplicate")


def test_is_new_takes_a_leased_message_as_unmarked_and_its_mark_outlasts_the_lease(seen):
    block = entered(seen.claim("a"))
    assert seen.filter(["a", "a"]) == ["a"]
    fail(block)
    assert deliver(seen, "a") == "duplicate"


def test_forgetting_frees_no_lease(seen):
    with seen.claim("a"):
        seen.forget("a")
        assert deliver(seen, "a") == "try again"


def test_a_lease_in_memory_lasts_as_long_as_its_block(clock, caplog):
    seen = ContentDeduplicator(10, clock=clock)
    with seen.claim("a", lease=1):
        clock.now = 1000
        assert deliver(seen, "a") == "try again"
    assert (deliver(seen, "a"), caplog.text) == ("duplicate", "")


def wait_for_renewals(nodes, count):
    """Twice gives every lease an hour, which only a renewal cuts back, to the lease's own length."""
    leases = [(node.client, key) for node in nodes for key in node.client.keys("*:lease")]
    assert len(leases) == count
    for _ in range(2):
        assert all(client.expire(key, 3600) for client, key in leases)
        wait_until(lambda: all(0 < client.ttl(key) <= 600 for client, key in leases))


@pytest.fixture
def eager(monkeypatch):
    """Renews long leases often, so that no test depends on the machine's speed."""
    monkeypatch.setattr(redis_store, "_renewal_seconds", lambda _: 0.02)


@shared
def test_leases_are_renewed_while_their_blocks_run(request, url, seen, eager, caplog):
    clustered = request.node.callspec.params["url"] == "cluster"
    nodes = request.getfixturevalue("cluster") if clustered else [request.getfixturevalue("server")]
    with ExitStack() as blocks:
        assert all(blocks.enter_context(seen.claim(message, lease="10m")) for message in range(40))
        wait_for_renewals(nodes, 40)
    assert (seen.filter(range(41)), caplog.text) == ([40], "")
    wait_until(lambda: "dedup-transforms" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("own_client", [False, True])
def test_an_async_block_s_lease_is_renewed(valkey, eager, own_client):
    async def main(server):
        async with (
            redis.asyncio.Redis.from_url(server.url) as client,
            AsyncContentDeduplicator("1h", "default", client if own_client else server.url) as seen,
            seen.claim("a", lease="10m"),
        ):
            if own_client:
                await asyncio.to_thread(wait_for_renewals, [server], 1)
            else:
                wait_for_renewals([server], 1)  # even while the handler blocks the loop

    with running_server(program=valkey) as server:
        asyncio.run(main(server))


def test_renewals_go_on_after_an_outage(server, proxy, flaky, eager):
    proxy.on(RENEW, ["lose the request"] * 3)
    with flaky.claim("a", lease="10m"):
        wait_for_renewals([server], 1)
    assert proxy.fates == []


def test_a_short_lease_does_not_wait_for_a_long_one_s_renewal(server, direct):
    with direct.claim("a", lease="1000d"):
        server.client.expire(KEY_OF_A + b":lease", 600)
        with direct.claim("b", lease="30ms"):
            wait_until(lambda: server.client.ttl(KEY_OF_A + b":lease") > 600, 30)


def test_a_holder_renews_and_frees_only_its_own_lease(server, proxy, flaky, direct, eager):
    slow = entered(flaky.claim("a", lease="10m"))
    server.client.set(KEY_OF_A + b":lease", "another's token", ex=3600)
    proxy.on(RENEW, [None] * 2)
    wait_until(lambda: not proxy.fates)
    fail(slow)
    assert server.client.ttl(KEY_OF_A + b":lease") > 600


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_block_whose_lease_ran_out_marks_and_warns(server, direct, caplog, overtaken):
    with direct.claim("a"):
        server.client.delete(KEY_OF_A + b":lease")
        other = entered(direct.claim("a")) if overtaken else None
    assert "a lease of 30s could not be renewed" in caplog.text
    if other:
        fail(other)
    assert deliver(direct, "a") == "duplicate"


@pytest.mark.parametrize(("expiry", "at_35"), [("fixed", "handled"), ("sliding", "duplicate")])
def test_the_lifetime_starts_when_the_block_ends(clock, expiry, at_35):
    seen = ContentDeduplicator(10, expiry=expiry, clock=clock)
    with seen.claim("a"):
        clock.now = 20
    assert [deliver(seen, "a") for clock.now in (29, 35)] == ["duplicate", at_35]


@pytest.mark.parametrize(("expiry", "renewed"), [("fixed", False), ("sliding", True)])
def test_the_stored_layout_of_a_lease(server, expiry, renewed):
    seen = ContentDeduplicator("1h", "default", server.client, expiry=expiry)
    with seen.claim("a", lease="10m"):
        assert server.client.keys() == [KEY_OF_A + b":lease"]
        assert 500 < server.client.ttl(KEY_OF_A + b":lease") <= 600
    assert server.client.keys() == [KEY_OF_A]
    assert 3500 < server.client.ttl(KEY_OF_A) <= 3600
    server.client.expire(KEY_OF_A, 600)
    assert deliver(seen, "a") == "duplicate"
    assert (server.client.ttl(KEY_OF_A) > 600) == renewed


def test_a_snapshot_holds_no_lease():
    old, new = ContentDeduplicator("1h"), ContentDeduplicator("1h")
    with old.claim("a"):
        new.restore(old.snapshot())
    assert deliver(new, "a") == "handled"


@pytest.mark.parametrize("lease", [0, -1, None, "soon"])
def test_a_wrong_lease_is_refused(lease):
    with pytest.raises(ValueError, match="lease"):
        deliver(ContentDeduplicator("1h"), "a", lease=lease)


def hang_in_a_block(url, handling):
    seen = ContentDeduplicator("1h", "default", url)
    with seen.claim("a", lease="2s"):
        handling.send(True)
        time.sleep(120)


@shared
def test_a_killed_process_s_message_is_free_when_its_lease_ends(url, seen):
    context = multiprocessing.get_context("spawn")
    told, tell = context.Pipe()
    process = context.Process(target=hang_in_a_block, args=(url, tell), daemon=True)
    seen.is_new("connected")
    process.start()
    assert told.poll(120)
    process.kill()
    process.join()
    assert (process.exitcode, deliver(seen, "a")) == (-signal.SIGKILL, "try again")
    wait_until(lambda: deliver(seen, "a") == "handled", 20)
    assert deliver(seen, "a") == "duplicate"


def race_and_fail_once(url, barrier, results):
    handled, failed = [], set()
    with ContentDeduplicator("1h", "default", url) as seen:
        for message in range(100):
            barrier.wait(120)
            while True:
                with suppress(InProgress, HandlerFailed):
                    with seen.claim(message, lease="10m") as is_new:
                        if is_new and message not in failed:
                            failed.add(message)
                            raise HandlerFailed
                        handled += [message] * is_new
                    break
    results.put(handled)


def test_racing_processes_whose_handlers_fail_handle_each_message_once(server):
    context = multiprocessing.get_context("spawn")
    arguments = server.url, context.Barrier(3), (results := context.Queue())
    processes = [context.Process(target=race_and_fail_once, args=arguments, daemon=True) for _ in range(3)]
    for process in processes:
        process.start()
    assert sorted(each for _ in processes for each in results.get(timeout=120)) == list(range(100))
    for process in processes:
        process.join()


@pytest.mark.parametrize("step", [TAKE, MARK], ids=["take", "mark"])
@pytest.mark.parametrize("fate", ["lose the reply", "lose the request"])
def test_a_passing_fault_changes_no_answer(proxy, flaky, direct, step, fate, caplog):
    proxy.on(step, [fate] * 2)
    assert (deliver(flaky, "a"), deliver(direct, "a")) == ("handled", "duplicate")
    assert (proxy.fates, caplog.text) == ([], "")


def test_a_lease_whose_reply_never_came_is_freed_by_the_next_call(proxy, flaky):
    proxy.on(TAKE, ["lose the reply"] * 3)
    with pytest.raises(StoreError) as caught:
        deliver(flaky, "a")
    assert caught.value.messages == ["a"]
    assert deliver(flaky, "a") == "handled"


@pytest.mark.parametrize("closed", [False, True])
def test_a_mark_that_fails_is_no_error_and_is_made_when_redis_is_back(proxy, flaky, direct, caplog, closed):
    proxy.on(MARK, OUTAGE)
    assert (deliver(flaky, "a"), deliver(direct, "a")) == ("handled", "try again")
    assert "not marked yet" in caplog.text
    proxy.fates.clear()
    if closed:
        flaky.close()
    else:
        wait_until(lambda: deliver(direct, "a") != "try again")
    assert deliver(direct, "a") == "duplicate"


def test_an_outage_does_not_hide_the_handler_s_error(proxy, flaky, caplog):
    proxy.on(FREE, ["lose the request"] * 3)
    with pytest.raises(HandlerFailed), flaky.claim("a"):
        raise HandlerFailed
    assert "not freed yet" in caplog.text
    assert deliver(flaky, "a") == "handled"


def test_a_server_that_fills_during_a_block_marks_it_and_refuses_the_next(server, direct):
    with direct.claim("a"):
        server.client.config_set("maxmemory", 1)
    assert deliver(direct, "a") == "duplicate"
    with pytest.raises(StoreError, match="Redis is full"):
        deliver(direct, "b")


def test_an_unsettled_filter_hides_nothing_from_a_claim_and_loses_to_it(proxy, flaky, direct):
    answers = []
    proxy.on(SETTLE, [lambda: answers.append(deliver(direct, "a"))])
    assert (flaky.filter(["a", "b"]), answers) == (["b"], ["handled"])


def test_concurrent_async_claims_handle_each_message_once(url):
    async def scenario(seen):
        answers = await asyncio.gather(*[deliver_async(seen, number % 20) for number in range(60)])
        assert sorted(at % 20 for at, answer in enumerate(answers) if answer == "handled") == list(range(20))
        assert await seen.filter(range(21)) == [20]

    run(scenario, redis=url)


def test_a_cancelled_block_frees_its_message_at_once(url):
    async def scenario(seen):
        handling = asyncio.Event()

        async def hang():
            async with seen.claim("a"):
                handling.set()
                await asyncio.sleep(120)

        first = asyncio.create_task(hang())
        await handling.wait()
        assert await deliver_async(seen, "a") == "try again"
        first.cancel()
        await asyncio.wait([first])
        assert [await deliver_async(seen, "a") for _ in range(2)] == ["handled", "duplicate"]

    run(scenario, redis=url)


def hold_up(proxy, step):
    reached, resume = threading.Event(), threading.Event()
    proxy.on(step, [lambda: (reached.set(), resume.wait(60))])
    return reached, resume


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize(("step", "then"), [(TAKE, "handled"), (MARK, "duplicate")], ids=["take", "mark"])
def test_cancelling_again_and_again_in_flight_leaves_no_lease(server, proxy, direct, step, then, own_client):
    reached, resume = hold_up(proxy, step)

    async def main():
        async with (
            redis.asyncio.Redis.from_url(proxy.url) as client,
            AsyncContentDeduplicator("1h", "default", client if own_client else proxy.url) as seen,
        ):
            call = asyncio.create_task(deliver_async(seen, "a"))
            await asyncio.to_thread(reached.wait)
            while call.cancel():
                await asyncio.sleep(0)
            asyncio.get_running_loop().call_later(0.05, resume.set)

    asyncio.run(main())
    assert server.client.info("commandstats")["cmdstat_eval"]["calls"] == 2
    assert deliver(direct, "a") == then


def test_a_cancelled_is_new_s_mark_makes_no_claim_a_duplicate(proxy):
    async def scenario(seen):
        reached, resume = hold_up(proxy, RESERVE)
        call = asyncio.create_task(seen.is_new("a"))
        await asyncio.to_thread(reached.wait)
        call.cancel()
        giving_back, go_on = hold_up(proxy, b"DEL")
        resume.set()
        await asyncio.to_thread(giving_back.wait)
        assert await deliver_async(seen, "a") == "try again"
        go_on.set()

    run(scenario, redis=proxy.url)
