"""The connection to Redis, with every wait bounded and no hidden retry."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Final

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from capneg._bus import without_password
from capneg_schemas.errors import InvalidInput, Unavailable

KEY_PREFIX: Final = "capneg:v1"

_PATIENCE_SECONDS: Final = 1.5
_CONNECTIONS: Final = 32


@contextlib.contextmanager
def reaching_redis() -> Iterator[None]:
    try:
        yield
    except (OSError, RedisError) as error:
        # The cause names addresses, which are the operator's business and not an agent's.
        raise Unavailable("the broker cannot use Redis", code="redis_unavailable") from error


def pool_for(url: str) -> BlockingConnectionPool:
    """Checks the URL, and connects to nothing yet."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=_CONNECTIONS,
            timeout=_PATIENCE_SECONDS,
            socket_timeout=_PATIENCE_SECONDS,
            socket_connect_timeout=_PATIENCE_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, RedisError):
        raise InvalidInput("is not a URL such as redis://host:6379", field="redis_url") from None
    return pool


@contextlib.asynccontextmanager
async def open_redis(url: str) -> AsyncIterator[Redis]:
    async with Redis.from_pool(pool_for(url)) as redis:
        try:
            await redis.ping()
        except (OSError, RedisError) as error:
            message = f"cannot use Redis at {without_password(url)}: {error}"
            raise Unavailable(message, code="redis_unavailable") from None
        yield redis
