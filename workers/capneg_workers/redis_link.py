"""The connection to Redis, with every wait bounded and no hidden retry.

Redis may be a cluster, where a script touches the keys of one slot, and a pipeline is no
transaction.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any, Final, cast

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ClusterDownError, RedisClusterException, RedisError, ResponseError

from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.breaker import Breaker
from capneg_workers.redis_url import Group, for_display, read_group

KEY_PREFIX: Final = "capneg:v1"

PATIENCE_SECONDS: Final = 1.5
_CONNECTIONS: Final = 32
# A cluster's client fails instead of waiting for a connection, so the work in hand is its bound.
_CONNECTIONS_TO_A_NODE: Final = 8192
_FAILURES: Final = (OSError, RedisError, RedisClusterException)


@contextlib.contextmanager
def reaching_redis() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        # The cause names addresses, which are the operator's business and not an agent's.
        raise Unavailable("the broker cannot use Redis", code="redis_unavailable") from error


def protect(redis: Redis) -> Breaker:
    """Put this client's commands behind a breaker. A pipeline is not covered."""
    breaker = Breaker("Redis", "redis_unavailable", _is_silence)
    execute: Any = redis.execute_command

    async def guarded(*arguments: Any, **options: Any) -> Any:
        # The breaker's trial and the readiness route need a real round trip.
        if arguments[0] == "PING":
            return await execute(*arguments, **options)
        breaker.check()
        with breaker.observing():
            return await execute(*arguments, **options)

    redis.execute_command = guarded  # type: ignore[method-assign]
    return breaker


def _is_silence(error: Exception) -> bool:
    is_reply = isinstance(error, ResponseError) and not isinstance(error, ClusterDownError)
    return isinstance(error, _FAILURES) and not is_reply


def check_redis_url(url: str) -> None:
    if read_group(url) is None:
        _single_pool(url)


@contextlib.asynccontextmanager
async def open_redis(url: str) -> AsyncIterator[Redis]:
    """One server, the master that sentinels name, or a cluster."""
    group = read_group(url)
    async with contextlib.AsyncExitStack() as stack:
        if group is None:
            redis = Redis.from_pool(_single_pool(url))
        elif group.master is None:
            redis = _cluster(group)
        else:
            options = group.sentinel_options | _bounds()
            sentinels = await stack.enter_async_context(
                Sentinel(group.hosts, sentinel_kwargs=options)
            )
            redis = Redis.from_pool(_master_pool(group, sentinels))
        stack.push_async_callback(redis.aclose)
        try:
            await redis.ping()
        except _FAILURES as error:
            # For each sentinel that failed, redis-py spells out all the settings of its client.
            cause = re.sub(r"<redis\..*?\)>\)>\)> - ", "", str(error))
            message = f"cannot use Redis at {for_display(url)}: {cause}"
            raise Unavailable(message, code="redis_unavailable") from None
        yield redis


def _bounds() -> dict[str, Any]:
    return {
        "socket_timeout": PATIENCE_SECONDS,
        "socket_connect_timeout": PATIENCE_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }


def _single_pool(url: str) -> BlockingConnectionPool:
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=_CONNECTIONS, timeout=PATIENCE_SECONDS, **_bounds()
        )
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, RedisError):
        problem = (
            "is not a URL such as redis://host:6379, redis+sentinel://host:26379/MASTER "
            "or redis+cluster://host:6379"
        )
        raise InvalidInput(problem, field="redis_url") from None
    return pool


class _MasterPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """In a burst it waits for a connection, where redis-py's own would fail."""


def _master_pool(group: Group, sentinels: Sentinel) -> _MasterPool:
    return _MasterPool(  # type: ignore[no-untyped-call]
        group.master,
        sentinels,
        max_connections=_CONNECTIONS,
        timeout=PATIENCE_SECONDS,
        **group.options | _bounds(),
    )


def _cluster(group: Group) -> Redis:
    cluster = RedisCluster(
        startup_nodes=[ClusterNode(host, port) for host, port in group.hosts],
        # The names in the URL outlast the addresses that the nodes announce.
        dynamic_startup_nodes=False,
        max_connections=_CONNECTIONS_TO_A_NODE,
        **group.options | _bounds(),
    )
    # The two share no type, but do share every command on one key.
    return cast("Redis", cluster)
