"""The connection to Redis: one server, a master that sentinels name, or a cluster.

Every wait is bounded, and no command is retried. In a cluster, a script may touch only the keys of
one slot, and a pipeline is not a transaction.

redis-py has no URL for several servers, so these two are capneg's own:

    redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],…/MASTER[/DB][?OPTIONS]
    redis[s]+cluster://[USER:PASSWORD@]HOST[:PORT],…[?OPTIONS]
"""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import AsyncIterator
from typing import Any, Final, Literal, NamedTuple, cast
from urllib.parse import parse_qsl, unquote

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.crc import key_slot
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
_MOST_LINGERING: Final = 64
"""In one round trip. They are answered together, and all else waits meanwhile."""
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
Call = tuple[tuple[str, ...], tuple[str | float, ...]]
"""A script's keys and arguments."""

_ENCODE: Final = msgspec.json.Encoder().encode
# A call that fails, as on a key of the wrong type, fails alone.
_FOR_EACH_CALL: Final = """#!lua flags={flags}
local function run(KEYS, ARGV)
{body}
end
local results, taken = {{}}, 0
for i, call in ipairs(cjson.decode(ARGV[1])) do
    local ok, result = pcall(run, {{unpack(KEYS, taken + 1, taken + call[1])}}, call[2])
    if not ok then result = redis.error_reply(tostring(result.err or result)) end
    results[i], taken = result or false, taken + call[1]
end
return results
"""


class Script:
    """Lua that reads its own KEYS and ARGV, as any script does. ARGV keeps its JSON types.

    One EVAL runs it for all its callers. Equal calls of one that only reads are run once. With
    `linger`, a call waits up to so many seconds for others to share its round trip.
    """

    def __init__(
        self, body: str, *flags: Literal["allow-oom", "no-writes"], linger: float = 0
    ) -> None:
        self.linger = linger
        self.source = _FOR_EACH_CALL.format(flags=",".join(flags), body=body).encode()
        self.only_reads = "no-writes" in flags


class _Batch:
    """What one round trip carries. Each result is given to a future, a failure as its value."""

    def __init__(self) -> None:
        self._commands: list[tuple[Command, asyncio.Future[Any]]] = []
        self._calls: dict[Script, dict[object, tuple[Call, list[asyncio.Future[Any]]]]] = {}

    def add(self, command: Command, result: asyncio.Future[Any]) -> None:
        self._commands.append((command, result))

    def add_call(self, script: Script, call: Call, result: asyncio.Future[Any]) -> None:
        calls = self._calls.setdefault(script, {})
        calls.setdefault(call if script.only_reads else result, (call, []))[1].append(result)

    def commands(self) -> list[Command]:
        commands = [command for command, _ in self._commands]
        for script, calls in self._calls.items():
            keys = [key for (own, _), _ in calls.values() for key in own]
            arguments = [(len(own), values) for (own, values), _ in calls.values()]
            commands.append(("EVAL", script.source, len(keys), *keys, _ENCODE(arguments)))
        return commands

    def settle(self, replies: list[Any]) -> None:
        pairs = [([each], reply) for (_, each), reply in zip(self._commands, replies, strict=False)]
        for calls, reply in zip(self._calls.values(), replies[len(pairs) :], strict=True):
            results = [reply] * len(calls) if isinstance(reply, Exception) else reply
            pairs += zip((waiting for _, waiting in calls.values()), results, strict=True)
        for waiting, result in pairs:
            for future in waiting:
                if not future.done():
                    future.set_result(result)


class RedisStore:
    """Sends commands behind a circuit breaker, each in a span. Any failure is `Unavailable`.

    A round trip through redis-py costs far more than a command in it, and a command more than a
    call in a script. So all that is asked in one pass of the event loop shares a pipeline, with one
    EVAL for each script. A lone command waits for no other.
    """

    def __init__(self, client: Redis, tracing: Tracing) -> None:
        self._client = client
        self._tracing = tracing
        self.breaker = CircuitBreaker("Redis", "redis_unavailable", _is_outage)
        self.is_cluster = isinstance(client, RedisCluster)
        self._gathering: dict[object, _Batch] = {}
        self._lingerers = itertools.count()
        self._sending: set[asyncio.Task[None]] = set()

    async def call(self, *command: str | bytes | float) -> Any:
        return (await self.call_all([command]))[0]

    async def call_all(self, commands: list[Command]) -> list[Any]:
        """Run the commands in order, and return their results."""
        self.breaker.check()
        with self._tracing.redis_span(str(commands[0][0])):
            batch = self._batch(object() if self.is_cluster else None)
            results: list[asyncio.Future[Any]] = [asyncio.Future() for _ in commands]
            for command, result in zip(commands, results, strict=True):
                batch.add(command, result)
            return [_checked(await result) for result in results]

    async def run(self, script: Script, keys: tuple[str, ...], *arguments: str | float) -> Any:
        """In a cluster, the keys must be of one slot."""
        with self._tracing.redis_span("EVAL"):
            return _checked(await self.start(script, keys, *arguments))

    def start(
        self, script: Script, keys: tuple[str, ...], *arguments: str | float
    ) -> asyncio.Future[Any]:
        """Like `run`, for a caller that need not wait for the result, nor know of a failure."""
        self.breaker.check()
        result: asyncio.Future[Any] = asyncio.Future()
        slot = key_slot(keys[0].encode()) if self.is_cluster else None
        group = (slot, next(self._lingerers) // _MOST_LINGERING) if script.linger else slot
        batch = self._batch(group, script.linger)
        batch.add_call(script, (keys, arguments), result)
        return result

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

    def _batch(self, group: object, linger: float = 0) -> _Batch:
        """A cluster has several groups, so that one node's failure fails only its own keys."""
        if (batch := self._gathering.get(group)) is None:
            batch = self._gathering[group] = _Batch()
            self._sending.add(task := asyncio.create_task(self._send(group, linger)))
            task.add_done_callback(self._sending.discard)
        return batch

    async def _send(self, group: object, linger: float) -> None:
        if linger:
            await asyncio.sleep(linger)
        batch = self._gathering.pop(group)
        commands = batch.commands()
        try:
            with self.breaker.observing():
                batch.settle(await self._execute(commands))
        except Exception as error:  # noqa: BLE001 - each caller raises it
            batch.settle([error] * len(commands))

    async def _execute(self, commands: list[Command]) -> list[Any]:
        if self.is_cluster and len(commands) == 1:
            # The cluster's client follows a failover for single commands.
            return [await self._client.execute_command(*commands[0])]  # type: ignore[no-untyped-call]
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(raise_on_error=False)


def _checked(result: Any) -> Any:
    if isinstance(result, Exception):
        # The cause names addresses, which agents must not learn.
        raise Unavailable("the broker cannot use Redis", code="redis_unavailable") from result
    return result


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
