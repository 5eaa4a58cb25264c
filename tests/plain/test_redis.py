import asyncio
import multiprocessing
import re
from pathlib import Path

import pytest
import redis
import redis.asyncio

from dedup_transforms import AsyncContentDeduplicator, ContentDeduplicator, StoreError
from dedup_transforms.core.records.keys import fingerprint
from dedup_transforms.plain.content import redis_store
from tests.plain.proxy import OUTAGE, RESERVE, SETTLE
from tests.plain.servers import running_cluster, running_server, wait_until

shared = pytest.mark.parametrize("url", ["redis", "cluster"], indirect=True)
KEY_OF_A = b"dt1{default}" + fingerprint(b"sa")


def race(url, barrier, results):
    with ContentDeduplicator("1h", "default", url) as seen:
        won = []
        for start in range(0, 2000, 50):
            barrier.wait(60)
            won += seen.filter(range(start, start + 50))
    results.put(won)


@shared
def test_exactly_one_process_wins(url):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(3), context.Queue()
    processes = [context.Process(target=race, args=(url, barrier, results), daemon=True) for _ in range(3)]
    for process in processes:
        process.start()
    assert sorted(each for _ in processes for each in results.get(timeout=120)) == list(range(2000))
    for process in processes:
        process.join()


@shared
def test_namespaces_keep_apart_whatever_their_characters(url):
    for expected in (list(range(20)), []):
        for namespace in ("a", "a:b", "}", "%7D", "{a}", "é *\n", "'); return 1 --"):
            with ContentDeduplicator("1h", namespace, url) as seen:
                assert seen.filter(range(20)) == expected


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, {"protocol": 2}, {"protocol": 3}])
def test_a_client_of_the_users_own(server, cluster, options):
    for client in (
        redis.Redis.from_url(server.url, **options),
        redis.RedisCluster.from_url(cluster[0].url, **options),
    ):
        with ContentDeduplicator("1h", str(options), client) as seen:
            assert len(seen.filter(range(200))) == 200
            assert seen.filter(range(201)) == [200]
        client.close()
    assert all(node.client.dbsize() for node in cluster)


def test_the_blocking_form_refuses_an_asyncio_client(server):
    with pytest.raises(TypeError, match="AsyncContentDeduplicator"):
        ContentDeduplicator("1h", "default", redis.asyncio.Redis.from_url(server.url))


def test_the_stored_layout_is_one_expiring_key_a_message(server, direct):
    assert KEY_OF_A.hex().endswith("1703bbeed5010d09ee81f6598ff06fdd")
    assert direct.is_new("a")
    assert server.client.keys() == [KEY_OF_A]
    assert 3_500_000 < server.client.pttl(KEY_OF_A) <= 3_600_000
    with pytest.raises(ValueError, match="on the server"):
        direct.snapshot()


@pytest.mark.parametrize("url", ["cluster"], indirect=True)
@pytest.mark.parametrize("namespace", ["default", "a", "payments-eu-west"])
def test_a_namespace_is_spread_over_all_nodes(url, cluster, namespace):
    with ContentDeduplicator("1h", namespace, url) as seen:
        seen.filter(range(3000))
    assert min(node.client.dbsize() for node in cluster) > 600


@pytest.mark.parametrize(("expiry", "renewed"), [("fixed", False), ("sliding", True)])
def test_copies_renew_only_a_sliding_lifetime(server, expiry, renewed):
    seen = ContentDeduplicator("1h", "default", server.client, expiry=expiry)
    seen.is_new("a")
    server.client.expire(KEY_OF_A, 600)
    assert not seen.is_new("a")
    assert (server.client.ttl(KEY_OF_A) > 600) == renewed


@shared
def test_a_message_is_new_again_after_its_lifetime(url):
    with ContentDeduplicator("50ms", "default", url) as seen:
        assert seen.is_new("a")
        wait_until(lambda: seen.is_new("a"))


@pytest.mark.parametrize("step", [RESERVE, SETTLE], ids=["reserve", "settle"])
@pytest.mark.parametrize("fate", ["lose the reply", "lose the request"])
def test_a_passing_fault_changes_no_answer(proxy, flaky, direct, step, fate):
    direct.is_new("old")
    proxy.on(step, [fate] * 2)
    assert flaky.filter(["a", "old", "b", "a"]) == ["a", "b"]
    assert proxy.fates == []
    assert direct.filter(["a", "b"]) == []


@pytest.mark.parametrize("retrier", ["flaky", "direct"])
def test_a_call_that_wrote_and_then_failed_hides_nothing_from_anyone(request, server, proxy, flaky, retrier):
    proxy.on(RESERVE, [None, *["lose the reply"] * 3])
    with pytest.raises(StoreError, match="not available") as caught:
        flaky.filter(iter(range(1500)))
    assert server.client.dbsize() > 1500
    assert request.getfixturevalue(retrier).filter(caught.value.messages) == list(range(1500))
    assert flaky.filter(range(1500)) == []


def test_the_first_to_settle_takes_a_contested_message(proxy, flaky, direct):
    theirs = []
    proxy.on(SETTLE, [lambda: theirs.extend(direct.filter(["b", "c"])), "lose the reply"])
    assert flaky.filter(["a", "b"]) == ["a"]
    assert theirs == ["b", "c"]
    assert direct.filter(["a", "b", "c"]) == []


def test_a_message_is_let_through_when_redis_goes_between_the_steps(proxy, flaky, direct, caplog):
    direct.is_new("old")
    proxy.on(SETTLE, ["lose the request"] * 3)
    assert flaky.filter(["a", "old"]) == ["a"]
    assert "unconfirmed" in caplog.text
    assert not flaky.is_new("a")
    assert not direct.is_new("a")


def test_a_message_that_could_not_be_forgotten_is_forgotten_with_no_further_call(proxy, flaky, direct):
    flaky.is_new("a")
    proxy.on(b"DEL", ["lose the request"] * 6)
    with pytest.raises(StoreError):
        flaky.forget("a")
    wait_until(lambda: direct.is_new("a"))


def test_an_outage_from_before_settling_until_after_forgetting_hides_no_retry(proxy, flaky):
    proxy.on(b"ZREM", [None, *OUTAGE])
    assert flaky.is_new("a")
    with pytest.raises(StoreError):
        flaky.forget("a")
    proxy.fates.clear()
    assert flaky.is_new("a")


@pytest.fixture
def fail_over(server, proxy):
    """Demotes the server in favour of a copy, and points the proxy's new connections at that."""
    with running_server() as successor:

        def switch():
            for key in server.client.scan_iter():
                successor.client.restore(key, server.client.pttl(key), server.client.dump(key))
            successor.client.config_set("repl-diskless-sync-delay", 600)  # the old one keeps its stale keys
            server.client.replicaof("127.0.0.1", successor.port)
            proxy.target = successor.port
            return successor

        yield switch


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_calls_follow_the_address_to_a_new_primary(server, flaky, fail_over, serves_stale_data):
    server.client.config_set("replica-serve-stale-data", serves_stale_data)
    flaky.is_new("old")
    fail_over()
    assert flaky.filter(["old", "new"]) == ["new"]


@pytest.mark.parametrize("method", ["is_new", "claim"])
def test_a_demoted_primary_s_stale_key_hides_nothing(flaky, fail_over, method):
    flaky.is_new("a")
    ContentDeduplicator("1h", "default", fail_over().client).forget("a")
    if method == "is_new":
        assert flaky.is_new("a")
    else:
        with flaky.claim("a") as is_new:
            assert is_new


def test_an_asyncio_client_with_many_connections_follows_too(proxy, fail_over):
    async def main():
        async with redis.asyncio.Redis.from_url(proxy.url) as client:
            await asyncio.gather(*[client.ping() for _ in range(8)])
            fail_over()
            async with AsyncContentDeduplicator("1h", "default", client) as seen:
                assert await seen.filter(["a", "b", "a"]) == ["a", "b"]

    asyncio.run(main())


def test_a_lone_valkey_is_not_taken_for_a_cluster(valkey):
    with running_server(program=valkey) as lone, ContentDeduplicator("1h", "default", lone.url) as seen:
        assert int(lone.client.info("server")["valkey_version"].split(".")[0]) >= 9
        with seen.claim("a") as is_new:
            assert is_new
        assert lone.client.keys() == [KEY_OF_A]
        assert seen.filter(["a", "b"]) == ["b"]


def test_a_valkey_cluster_is_one(valkey):
    with running_cluster(valkey) as nodes, ContentDeduplicator("1h", "default", nodes[0].url) as seen:
        assert [len(seen.filter(range(200))) for _ in range(2)] == [200, 0]
        assert all(node.client.dbsize() for node in nodes)


def test_a_cross_slot_error_names_the_hashing_policy(cluster):
    class HashingToTheLastBrace(redis.Redis):
        def execute_command(self, name, script, count, *rest):
            tags = [key[key.index(b"{") + 1 : key.rindex(b"}")].hex() for key in rest[:count]]
            return super().execute_command(name, script, count, *tags, *rest[count:])

    client = HashingToTheLastBrace.from_url(cluster[0].url)
    with pytest.raises(StoreError, match="Redis hashing policy"):
        ContentDeduplicator("1h", "default", client, allow_eviction=True).filter(range(200))


def test_a_server_that_is_down_gives_an_error_and_is_used_again_when_it_is_back(server, direct):
    direct.is_new("before")
    server.stop()
    unconnected = ContentDeduplicator("1h", "default", server.url.replace("//", "//:hunter2@"))
    for call in (direct.is_new, direct.forget, unconnected.is_new):
        with pytest.raises(StoreError, match="not available") as caught:
            call("a")
        assert "hunter2" not in str(caught.value)
    server.start()
    assert direct.is_new("a")


def test_a_full_server_gives_an_error_and_loses_no_message(server, direct):
    direct.is_new("old")
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 1_000_000)
    with pytest.raises(StoreError, match="Redis is full"):
        direct.filter(range(20_000))
    assert server.client.dbsize() > 1000
    assert not direct.is_new("old")
    server.client.config_set("maxmemory", 0)
    assert direct.filter(range(20_000)) == list(range(20_000))


def test_a_reservation_is_settled_on_a_server_that_has_just_filled(server, proxy, flaky, caplog):
    proxy.on(SETTLE, [lambda: server.client.config_set("maxmemory", 1)])
    assert flaky.is_new("a")
    assert not flaky.is_new("a")
    assert "unconfirmed" not in caplog.text


@pytest.mark.parametrize("form", [ContentDeduplicator, AsyncContentDeduplicator])
def test_a_namespace_is_required(server, form):
    with pytest.raises(ValueError, match=r'give a namespace.* namespace="default"'):
        form("1h", redis=server.url)


def limit(server, policy):
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 1_000_000)


def assert_refused(url, client_class, named):
    """By both forms, before anything is marked."""

    async def main():
        async with (
            client_class.from_url(url) as client,
            AsyncContentDeduplicator("1h", "default", client) as seen,
        ):
            with pytest.raises(StoreError, match=named):
                await seen.is_new("a")
        async with AsyncContentDeduplicator("1h", "default", url, allow_eviction=True) as seen:
            assert await seen.is_new("a")

    with ContentDeduplicator("1h", "default", url) as seen:
        for call in (seen.is_new, lambda message: seen.claim(message).__enter__()):
            with pytest.raises(StoreError, match=named) as caught:
                call("a")
            assert caught.value.messages == ["a"]
    asyncio.run(main())


@pytest.fixture(params=["redis", "valkey"])
def program(request, _redis_installed):
    return request.getfixturevalue("valkey") if request.param == "valkey" else "redis-server"


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_a_server_that_evicts_is_refused_though_it_forbids_config(program, policy):
    with running_server(program=program) as server:
        limit(server, policy)
        server.client.execute_command("ACL SETUSER default -config")
        assert_refused(server.url, redis.asyncio.Redis, f"{policy}.*noeviction.*allow_eviction=True")


def test_a_cluster_is_refused_if_any_node_evicts(program):
    with running_cluster(program) as nodes:
        limit(nodes[2], "volatile-lru")
        assert_refused(nodes[0].url, redis.asyncio.RedisCluster, "volatile-lru")


def test_a_server_that_will_not_tell_is_refused(server):
    server.client.execute_command("ACL SETUSER default -info")
    assert_refused(server.url, redis.asyncio.Redis, "refused INFO.*allow_eviction=True")


def test_a_policy_needs_a_limit_to_be_refused_and_is_looked_at_again(server, direct, monkeypatch):
    monkeypatch.setattr(redis_store, "_POLICY_SECONDS", 0)
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    assert direct.is_new("a")
    limit(server, "allkeys-lru")
    with pytest.raises(StoreError, match="allkeys-lru"):
        direct.is_new("b")
    limit(server, "noeviction")
    assert direct.filter(["a", "b"]) == ["b"]


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_eviction_that_is_allowed_lets_copies_through_and_hides_nothing_new(server, policy):
    limit(server, policy)
    with ContentDeduplicator("1h", "default", server.url, allow_eviction=True) as seen:
        for start in range(0, 20_000, 500):
            assert len(seen.filter(range(start, start + 500))) == 500
        assert seen.filter(range(500))


@pytest.mark.usefixtures("_redis_installed")
def test_a_cluster_that_moves_a_slot_or_loses_a_node_loses_no_message():
    with running_cluster() as nodes, ContentDeduplicator("1h", "default", nodes[0].url) as seen:
        seen.filter(range(300))
        source, target = nodes[:2]
        source_id, target_id = source.cluster("MYID"), target.cluster("MYID")
        slot = source.cluster("KEYSLOT", source.client.randomkey())
        keys = source.client.keys()
        first, *rest = [key for key in keys if source.cluster("KEYSLOT", key) == slot]
        target.cluster("SETSLOT", slot, "IMPORTING", source_id)
        source.cluster("SETSLOT", slot, "MIGRATING", target_id)
        source.client.migrate("127.0.0.1", target.port, [first], 0, 5000)
        with pytest.raises(StoreError):
            seen.filter(range(400))
        source.client.migrate("127.0.0.1", target.port, rest, 0, 5000)
        for node in (target, source, nodes[2]):
            node.cluster("SETSLOT", slot, "NODE", target_id)
        assert seen.filter(range(400)) == list(range(300, 400))

        nodes[2].stop()
        with pytest.raises(StoreError, match="not available"):
            seen.filter(range(400, 600))
        nodes[2].start()
        wait_until(lambda: "cluster_state:ok" in str(nodes[2].cluster("INFO")))
        assert seen.filter(range(400, 600)) == list(range(400, 600))


def test_the_examples_in_the_docs(server, monkeypatch):
    monkeypatch.setenv("REDIS_URL", server.url)
    page = (Path(__file__).parents[2] / "docs" / "reference" / "classes.md").read_text(encoding="utf-8")
    blocks = re.findall(r"<!-- needs: redis -->\n+```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})
