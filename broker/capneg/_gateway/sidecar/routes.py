"""The routes: each is a method of the Python interface, under its own name.

A method's signature gives the types of its body and its answer, and its docstring is its
description in OpenAPI.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, Final, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from capneg._client import Agent, Grant, Guard
from capneg._gateway.sidecar import bodies
from capneg._gateway.sidecar.call_queue import CallQueue
from capneg._gateway.sidecar.holdings import Holdings
from capneg_schemas.errors import InvalidInput
from capneg_schemas.wire import Event

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Route(NamedTuple):
    """A GET has its `body` in the query. With `streams`, `answer` is the type of each event.

    One that `polls` only waits for news, so a sidecar that is stopping does not wait for it.
    """

    method: str
    run: Callable[..., Any]
    body: type[bodies.Body]
    answer: Any
    streams: bool
    polls: bool


ROUTES: Final[dict[str, Route]] = {}
_NOTHING: Final = object()


def _route(method: str = "POST", *, polls: bool = False) -> Callable[[_Method], _Method]:
    def add(run: _Method) -> _Method:
        body, answer = get_type_hints(run).values()
        streams = get_origin(answer) is AsyncGenerator
        answer = get_args(answer)[0] if streams else answer
        ROUTES[f"v1/{run.__name__.rstrip('_')}"] = Route(method, run, body, answer, streams, polls)
        return run

    return add


class Sidecar:
    def __init__(self, agent: Agent, guard: Guard, queue: CallQueue) -> None:
        self._queue = queue
        self._is_serving = False
        self._agent = agent
        self._guard = guard
        self._held = Holdings()

    async def aclose(self) -> None:
        await self._held.close()

    @_route()
    async def find(self, body: bodies.Find) -> bodies.Matches:
        """List the providers that could meet a request. Nothing is granted."""
        found = await self._agent.find(body.request, limit=body.limit, timeout=body.timeout)
        return bodies.Matches(list(found), found.why)

    @_route()
    async def negotiate(self, body: bodies.Negotiate) -> bodies.Granted:
        """Get a new grant. A refusal has its `decision` in the error."""
        grant = await self._agent.negotiate(body.provider, body.request, timeout=body.timeout)
        return self._hold(grant)

    @_route()
    async def lease(self, body: bodies.Lease) -> bodies.Granted:
        """Keep a current grant. The lease's `id` serves wherever a grant's does."""
        key = await self._held.open(self._agent.lease(body.provider, body.request), body.idle)
        return _granted(key, await self._held.current(key))

    @_route()
    async def current(self, body: bodies.OfGrant) -> bodies.Granted:
        """Get a lease's current grant."""
        return _granted(body.grant, await self._held.current(body.grant))

    @_route()
    async def release(self, body: bodies.OfGrant) -> bodies.Empty:
        """Stop renewing a lease, or forget a grant. Nothing is revoked."""
        await self._held.release(body.grant)
        return bodies.Empty()

    @_route()
    async def accept(self, body: bodies.Accept) -> bodies.Granted:
        """Hold a grant by its token: one delegated to this agent, or kept from before."""
        return self._hold(await self._agent.accept(body.token))

    @_route()
    async def tools(self, body: bodies.OfGrant) -> bodies.Tools:
        """List the served tools that a grant covers, with their schemas."""
        with self._held.using(body.grant) as held:
            return bodies.Tools(await held.tools())

    @_route()
    async def call(self, body: bodies.Call) -> bodies.Result:
        """Call a tool. Closing the connection cancels the call."""
        with self._held.using(body.grant) as held:
            result = await held.call(
                body.tool, body.arguments, timeout=body.timeout, wait=body.wait
            )
        return bodies.Result(result)

    @_route()
    async def stream(self, body: bodies.Call) -> AsyncGenerator[bodies.Item | bodies.End, None]:
        """Call a tool that streams. The last event is `done`, or an `error`."""

        async def events() -> AsyncGenerator[Any, None]:
            with self._held.using(body.grant) as held:
                items = held.stream(body.tool, body.arguments, timeout=body.timeout, wait=body.wait)
                async with contextlib.aclosing(items):
                    first = await anext(items, _NOTHING)
                    yield None
                    if first is not _NOTHING:
                        yield bodies.Item(first)
                    async for item in items:
                        yield bodies.Item(item)
            yield bodies.End(done=True)

        # Run up to the first item here, so that a denial has a status of its own.
        started = events()
        await anext(started)
        return started

    @_route()
    async def budgets(self, body: bodies.OfGrant) -> bodies.Balances:
        """Show what is left of a grant's budgets."""
        return bodies.Balances(await (await self._held.current(body.grant)).budgets())

    @_route()
    async def proof(self, body: bodies.Prove) -> bodies.Proof:
        """Make a DPoP proof that one HTTP request comes from the grant's holder."""
        headers = (await self._held.current(body.grant)).headers(body.method, body.url)
        return bodies.Proof(headers["DPoP"], headers)

    @_route()
    async def delegate(self, body: bodies.Delegate) -> bodies.Granted:
        """Get another agent a part of a grant. Send that agent the `token`."""
        parent = await self._held.current(body.grant)
        child = await self._agent.delegate(parent, body.agent, body.request, timeout=body.timeout)
        return self._hold(child)

    @_route()
    async def exchange(self, body: bodies.Exchange) -> bodies.Granted:
        """Get a grant to use a provider while serving a skill of a caller's grant."""
        grant = await self._agent.exchange(
            body.token, body.provider, body.request, skill=body.skill, timeout=body.timeout
        )
        return self._hold(grant)

    @_route()
    async def revoke(self, body: bodies.Revoke) -> bodies.Empty:
        """End a grant or a lease, with all that was delegated from it."""
        key = body.grant
        grant = await self._held.current(key) if self._held.is_lease(key) else key
        await self._agent.revoke(grant, body.reason, timeout=body.timeout)
        return bodies.Empty()

    @_route("GET", polls=True)
    async def events(self, body: bodies.Follow) -> AsyncGenerator[Event, None]:
        """Follow what happens to this agent's grants."""
        return self._agent.events(after=body.after or None)

    @_route()
    async def advertise(self, body: bodies.Advertise) -> bodies.Empty:
        """Offer a descriptor in place of any earlier one, for as long as the sidecar runs."""
        await self._agent.advertise(body.descriptor, timeout=body.timeout)
        return bodies.Empty()

    @_route()
    async def authorize(self, body: bodies.Authorize) -> bodies.Clearance:
        """Check a call that came over a transport of your own, and spend its budgets."""
        cleared = await self._guard.authorize(**msgspec.structs.asdict(body))
        return bodies.Clearance(
            cleared.grant_id, cleared.holder, cleared.expires_at, cleared.agreed
        )

    @_route()
    async def serve(self, body: bodies.Serve) -> bodies.Empty:
        """Advertise tools in place of any earlier ones. Their calls wait for `v1/take`."""
        # Only here, as the validator takes a while to import.
        from capneg._gateway.sidecar.declared import DeclaredTool

        tools = [DeclaredTool(each, self._queue) for each in body.tools]
        self._queue.hear()
        # The sidecar drains while it still listens, as nobody can reply after that.
        await self._agent.serve(
            tools,
            descriptor=body.descriptor,
            no_files=body.no_files,
            concurrency=body.concurrency,
            drain=0,
        )
        self._is_serving = True
        return bodies.Empty()

    @_route(polls=True)
    async def take(self, body: bodies.Take) -> bodies.Taken:
        """Wait for the next call of a served tool. Any number of workers may wait at once."""
        if not self._is_serving:
            raise InvalidInput("no tool is served: post to v1/serve first", code="not_serving")
        return bodies.Taken(await self._queue.take(body.wait))

    @_route()
    async def yield_(self, body: bodies.Yield) -> bodies.Empty:
        """Send one item of a stream. It waits while the caller is behind."""
        await self._queue.answer(body)
        return bodies.Empty()

    @_route()
    async def reply(self, body: bodies.Reply) -> bodies.Empty:
        """End a call or a stream. For one that is over already, the code is `call_ended`."""
        await self._queue.answer(body)
        return bodies.Empty()

    @_route(polls=True)
    async def watch(self, body: bodies.Watch) -> bodies.Watched:
        """Wait until a taken call has ended, to stop its work if it is cancelled or revoked."""
        return bodies.Watched(await self._queue.has_ended(body.call, body.wait))

    def _hold(self, grant: Grant) -> bodies.Granted:
        if grant.holder == self._agent.name:
            self._held.add(grant)
        return _granted(grant.id, grant)


def _granted(key: str, grant: Grant) -> bodies.Granted:
    return bodies.Granted(
        key,
        grant.id,
        grant.provider,
        grant.holder,
        grant.token,
        grant.decision,
        grant.expires_at,
        grant.address,
    )
