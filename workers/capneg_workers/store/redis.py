"""The connection to Redis: one server, a master that sentinels name, or a cluster.

Every wait is bounded, and no command is retried. In a cluster, a script may touch only the keys of
one slot, and a pipeline is not a transaction.

redis-py has no URL for several servers, so these two are capneg's own:

    redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],…/MASTER[/DB][?OPTIONS]
    redis[s]+cluster://[USER:PASSWORD@]HOST[:PORT],…[?OPTIONS]
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator
from typing import Any, Final, NamedTuple, cast
from urllib.parse import parse_qsl, unquote

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ClusterDownError, RedisClusterException, RedisError, ResponseError

from capneg._tasks import end
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.store.breaker import CircuitBreaker
from capneg_workers.telemetry.tracing import Tracing

KEY_PREFIX: Final = "capneg:v1"

_TIMEOUT_SECONDS: Final = 1.5
_CONNECTIONS: Final = 32
# A cluster's client fails instead of waiting for a connection. The lanes bound how many it opens.
_CONNECTIONS_TO_A_NODE: Final = 8192
_FAILURES: Final = (OSError, RedisError, RedisClusterException)

_URL: Final = re.compile(
    r"redis(?P<tls>s?)\+(?P<kind>sentinel|cluster)://"
    r"((?P<username>[^:@/?]*)(:(?P<password>[^/?]*))?@)?"
    r"(?P<hosts>[^/?@]+)(/((?P<master>[^/?@]+)(/(?P<db>[0-9]{1,4}))?)?)?(\?(?P<query>.*))?"
)
_HOST: Final = re.compile(r"([\w.-]+|\[[\da-fA-F:]+])(?::([0-9]{1,5}))?")
_FORMS: Final = {
    "sentinel": "redis+sentinel://host:26379,host:26379/MASTER",
    "cluster": "redis+cluster://host:6379,host:6379",
}
_PORTS: Final = {"sentinel": 26379, "cluster": 6379}
_TLS_OPTIONS: Final = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS: Final = ("sentinel_username", "sentinel_password")

_log = logging.getLogger("capneg.worker")

Options = dict[str, Any]
Command = tuple[str | bytes | float, ...]


class RedisStore:
    """Sends commands behind a circuit breaker, each in a span. Any failure is `Unavailable`.

    A round trip through redis-py costs far more than a command in it. So the commands of one pass
    of the event loop share a pipeline; a lone command waits for no other.
    """

    def __init__(self, client: Redis, tracing: Tracing) -> None:
        self._client = client
        self._tracing = tracing
        self.breaker = CircuitBreaker("Redis", "redis_unavailable", _is_outage)
        self.is_cluster = isinstance(client, RedisCluster)
        self._next: tuple[list[Command], asyncio.Task[list[Any]]] | None = None

    async def call(self, *command: str | bytes | float) -> Any:
        return (await self.call_all([command]))[0]

    async def call_all(self, commands: list[Command]) -> list[Any]:
        """Run the commands in order, and return their results."""
        self.breaker.check()
        with self._tracing.redis_span(str(commands[0][0])):
            # In a cluster each caller has its own, so that one node's failure fails only its keys.
            if self._next is None or self.is_cluster:
                batch: list[Command] = []
                self._next = batch, asyncio.create_task(self._execute(batch))
            batch, execution = self._next
            start = len(batch)
            batch += commands
            results = (await asyncio.shield(execution))[start : start + len(commands)]
            if error := next((each for each in results if isinstance(each, Exception)), None):
                # The cause names addresses, which agents must not learn.
                problem = "the broker cannot use Redis"
                raise Unavailable(problem, code="redis_unavailable") from error
            return results

    async def watch(self, url: str) -> None:
        """Run the breaker, and log why Redis cannot be used, from the start and in any outage.

        Nothing about Redis stops a worker, not even a wrong password: it must go on revoking.
        """
        logged = None

        async def ping() -> Exception | None:
            nonlocal logged
            try:
                await self._client.ping()
            except _FAILURES as error:
                # For each sentinel that failed, redis-py spells out all the settings of its client.
                cause = re.sub(r"<redis\..*?\)>\)>\)> - ", "", str(error))
                if cause != logged:
                    _log.error("cannot use Redis at %s: %s", for_display(url), cause)
                logged = cause
                return error
            logged = None
            return None

        pinging = asyncio.create_task(ping())

        async def trial() -> None:
            nonlocal pinging
            if pinging.done():
                pinging = asyncio.create_task(ping())
            # It outlives a trial, as getting past a sentinel or a node that is silent takes longer.
            if error := await asyncio.shield(pinging):
                raise error

        try:
            await self.breaker.run(trial)
        finally:
            await end(pinging)

    async def _execute(self, batch: list[Command]) -> list[Any]:
        """A result for each command, which is an exception if the command failed."""
        self._next = None
        try:
            with self.breaker.observing():
                if self.is_cluster and len(batch) == 1:
                    # The cluster's client follows a failover for single commands.
                    return [await self._client.execute_command(*batch[0])]  # type: ignore[no-untyped-call]
                pipeline = self._client.pipeline(transaction=False)
                for command in batch:
                    pipeline.execute_command(*command)
                return await pipeline.execute(raise_on_error=False)
        except _FAILURES as error:
            return [error] * len(batch)


def as_number(reply: object) -> int:
    """A count or a time from Redis. It is 0 if the value is missing, or is anything else."""
    return int(reply) if isinstance(reply, bytes) and reply.isdigit() and len(reply) < 19 else 0


def _is_outage(error: Exception) -> bool:
    is_reply = isinstance(error, ResponseError) and not isinstance(error, ClusterDownError)
    return isinstance(error, _FAILURES) and not is_reply


class RedisTopology(NamedTuple):
    hosts: list[tuple[str, int]]
    master: str | None
    """The name that the sentinels know it by. None for a cluster."""
    options: Options
    sentinel_options: Options


def read_topology(url: str) -> RedisTopology | None:
    """None for any other kind of URL."""
    kind = url.partition("://")[0].partition("+")[2]
    if kind not in _FORMS:
        return None
    found = _URL.fullmatch(url)
    hosts = [_HOST.fullmatch(host) for host in found["hosts"].split(",")] if found else []
    addresses = [(host[1].strip("[]"), int(host[2] or _PORTS[kind])) for host in hosts if host]
    if (
        not found
        or len(addresses) < len(hosts)
        or not all(0 < port < 65536 for _, port in addresses)
        or bool(found["master"]) != (kind == "sentinel")
    ):
        raise InvalidInput(f"is not a URL such as {_FORMS[kind]}", field="redis_url")
    # A plus sign in a password is no space.
    query = dict(parse_qsl((found["query"] or "").replace("+", "%2B"), keep_blank_values=True))
    known = _TLS_OPTIONS * bool(found["tls"]) + _SENTINEL_OPTIONS * (kind == "sentinel")
    if not query.keys() <= set(known):
        # The option is not quoted, as it may be the tail of a password.
        problem = f"has an unknown option; this kind of URL takes {', '.join(known) or 'none'}"
        raise InvalidInput(problem, field="redis_url")
    tls: Options = {name: query[name] for name in _TLS_OPTIONS if name in query}
    tls["ssl"] = bool(found["tls"])
    login: Options = {name: unquote(found[name] or "") or None for name in ("username", "password")}
    return RedisTopology(
        addresses,
        found["master"] and unquote(found["master"]),
        tls | login | {"db": int(found["db"] or 0)},
        tls | {name: query.get(f"sentinel_{name}") for name in login},
    )


def for_display(url: str) -> str:
    """Without its passwords."""
    place, _, query = url.partition("?")
    # With an "@" after the "?", either could be part of a password.
    return re.sub(r"//.*", "//…", place) if "@" in query else re.sub(r"//.*@", "//", place)


def check_redis_url(url: str) -> None:
    if read_topology(url) is None:
        _single_pool(url)


@contextlib.asynccontextmanager
async def open_redis(url: str) -> AsyncIterator[Redis]:
    """One server, the master that sentinels name, or a cluster. It connects on first use."""
    topology = read_topology(url)
    async with contextlib.AsyncExitStack() as stack:
        if topology is None:
            redis = Redis.from_pool(_single_pool(url))
        elif topology.master is None:
            redis = _cluster(topology)
        else:
            options = topology.sentinel_options | _bounds()
            sentinels = await stack.enter_async_context(
                Sentinel(topology.hosts, sentinel_kwargs=options)
            )
            redis = Redis.from_pool(_master_pool(topology, sentinels))
        stack.push_async_callback(redis.aclose)
        yield redis


def _bounds() -> dict[str, Any]:
    return {
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }


def _single_pool(url: str) -> BlockingConnectionPool:
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=_CONNECTIONS, timeout=_TIMEOUT_SECONDS, **_bounds()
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


def _master_pool(topology: RedisTopology, sentinels: Sentinel) -> _MasterPool:
    return _MasterPool(  # type: ignore[no-untyped-call]
        topology.master,
        sentinels,
        max_connections=_CONNECTIONS,
        timeout=_TIMEOUT_SECONDS,
        **topology.options | _bounds(),
    )


def _cluster(topology: RedisTopology) -> Redis:
    cluster = RedisCluster(
        startup_nodes=[ClusterNode(host, port) for host, port in topology.hosts],
        # The names in the URL outlast the addresses that the nodes announce.
        dynamic_startup_nodes=False,
        max_connections=_CONNECTIONS_TO_A_NODE,
        **topology.options | _bounds(),
    )
    # The two share no type, but do share every command on one key.
    return cast("Redis", cluster)
