"""Known ways in which redis-py repeats a command, mixes up replies or runs out of connections."""

import asyncio
import random
import secrets

import pytest
from redis.exceptions import RedisError

from capneg_workers.store.redis import RedisStore, Script, open_redis
from capneg_workers.telemetry.tracing import Tracing
from tests.support.documents import needing
from tests.support.relay import relay_to
from tests.support.sweep import seeds


@pytest.fixture
async def redis(stack):
    async with open_redis(stack.info["redis_url"]) as client:
        yield client


async def echoes(redis, count):
    words = [secrets.token_hex().encode() for _ in range(count)]
    return await asyncio.gather(*map(redis.echo, words)) == words


async def test_a_burst_waits_for_connections(redis):
    """A trap of Redis or redis-py: a burst exhausts the pool, which fails like an outage
    (https://github.com/hopeit-git/hopeit.engine/issues/222). capneg waits for a connection."""
    assert await echoes(redis, 150)


async def test_cancelled_commands_shift_no_reply_and_keep_no_connection(redis):
    """A trap of Redis or redis-py: a cancelled command leaves its reply to the next
    (https://github.com/redis/redis-py/issues/2624), or keeps its connection
    (https://github.com/redis/redis-py/issues/4121). capneg needs a release without the first, and
    uses no `WATCH`, which the second takes."""
    chance, cancelled = random.Random(0), 0
    while cancelled < seeds(150, full=10_000):
        pipeline = redis.pipeline(transaction=False).echo("stale").echo("stale")
        command = asyncio.ensure_future(
            pipeline.execute() if cancelled % 2 else redis.echo("stale")
        )
        # Twice, so that one can land in the clean-up after the other.
        for most in (12, 3):
            for _ in range(chance.randint(1, most)):
                await asyncio.sleep(0)
            command.cancel()
        await asyncio.wait([command])
        cancelled += command.cancelled()
        assert await echoes(redis, 1)
    assert await echoes(redis, 50)


async def test_a_command_whose_reply_is_lost_is_not_run_again(stack, redis):
    """A trap of Redis or redis-py: hidden retries run a command twice, and make a frozen server
    cost a minute. capneg sets no retries, and bounds each wait."""
    key = f"a-test:{secrets.token_hex()}"
    await redis.set(key, 7_000_000, ex=60)

    async def lose_the_count(from_server, to_client):
        while (data := await from_server.read(1 << 16)) and b":70000" not in data:
            to_client.write(data)

    async with relay_to(stack.info["redis_url"], lose_the_count) as url, open_redis(url) as relayed:
        with pytest.raises(RedisError):
            await relayed.incr(key)
    assert await redis.getdel(key) == b"7000001"


async def test_an_idle_connection_that_redis_closed_costs_no_command(stack, redis):
    """A trap of Redis or redis-py: a read that waits for news times out
    (https://github.com/redis/redis-py/issues/4091). capneg makes no such read, and replaces an idle
    connection that was closed."""
    async with open_redis(stack.info["redis_url"]) as idle:
        assert await redis.client_kill_filter(_id=await idle.client_id()) == 1
        assert await echoes(redis, 1)
        assert await echoes(idle, 1)


async def test_scripts_that_redis_forgot_cost_no_attempt(wire, coder, redis):
    """A trap of Redis or redis-py: Redis forgets its scripts. capneg sends them again."""
    await redis.script_flush()
    query = wire.negotiation(coder.name, needing(wire), type="query")
    assert (await wire.send(query))["type"] == "proposed"


async def test_commands_that_share_a_pipeline_get_their_own_results_and_errors(redis):
    store = RedisStore(redis, Tracing(None))
    calls = [store.call("ECHO", "a"), store.call("EVAL", "error", 0), store.call("ECHO", "gone")]
    calls.append(store.call_all([("ECHO", "b"), ("ECHO", "c")]))
    tasks = list(map(asyncio.create_task, calls))
    await asyncio.sleep(0)
    tasks[2].cancel()
    first, failed, _, last = await asyncio.gather(*tasks, return_exceptions=True)
    assert (first, failed.code, last) == (b"a", "redis_unavailable", [b"b", b"c"])
    store.breaker.check()


async def test_one_eval_serves_all_callers_and_a_call_that_fails_fails_alone(redis, monkeypatch):
    store, (first, second, damaged) = (
        RedisStore(redis, Tracing(None)),
        (secrets.token_hex() for _ in range(3)),
    )
    await redis.hset(damaged, "of", "the wrong type")
    add = Script("return redis.call('INCRBY', KEYS[1], ARGV[1])")
    read = Script("return redis.call('GET', KEYS[1])", "no-writes")
    sent, execute = [], store._execute
    monkeypatch.setattr(
        store, "_execute", lambda commands: sent.append(commands) or execute(commands)
    )
    calls = [store.run(add, (key,), 2) for key in (first, damaged, first)]
    calls += [store.run(read, (key,)) for key in (first, second, first)]
    two, failed, four, *read_back = await asyncio.gather(*calls, return_exceptions=True)
    assert (two, failed.code, four, read_back) == (2, "redis_unavailable", 4, [b"4", None, b"4"])
    assert [[command[2] for command in commands] for commands in sent] == [[3, 2]]
