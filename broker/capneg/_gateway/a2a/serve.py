"""`capneg a2a serve`: advertise what an agent's card offers, and let only granted calls through."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Agent
from capneg._gateway.a2a import checks, protocol
from capneg._gateway.a2a.calls import A2aCall, read_call
from capneg._gateway.a2a.cards import card_in
from capneg._gateway.a2a.checks import OutputFilter
from capneg._gateway.a2a.owners import Context, Named, TaskOwners
from capneg._gateway.a2a.relay import (
    CARD_SECONDS,
    Replies,
    card_response,
    not_served,
    while_granted,
)
from capneg._gateway.a2a.results import Event, context_ids
from capneg._gateway.a2a.tasks import LateReplies, once_settled, own_tasks, unblock
from capneg._gateway.a2a.upstream import A2aUpstream, AgentOffer, AgentRelay
from capneg._gateway.a2a.work import WorkWatcher
from capneg._gateway.advertiser import keep_advertised, keep_trying
from capneg._gateway.gate import Gate, GrantPermit, not_admitted
from capneg._gateway.ownership import owner_route
from capneg._gateway.permit import Item
from capneg._gateway.renewals import Renewals
from capneg._gateway.web import Listener, json_response, read_body
from capneg._tasks import end
from capneg._upstream import CARD_PATHS, Fault, HttpClient, Id, Message, Unreachable, read_message
from capneg_schemas.documents import ProbeCall
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error, Unavailable


@contextlib.asynccontextmanager
async def serve_a2a(
    agent: Agent,
    listener: Listener,
    upstream_url: str,
    headers: Mapping[str, str] | None = None,
    *,
    observe: bool = False,
    agent_checks_skills: bool = False,
    output_types: Sequence[str] = (),
    refresh_seconds: float = CARD_SECONDS,
    standing: int | None = None,
    probes: Sequence[ProbeCall] = (),
) -> AsyncIterator[str]:
    """Yields the URL to call, once it is advertised."""
    url = f"{listener.url}/"
    more = {"probes": list(map(plain, probes)), **({"standing": standing} if standing else {})}
    async with contextlib.AsyncExitStack() as stack:
        upstream = A2aUpstream(
            HttpClient(upstream_url, headers),
            output_types=output_types,
            agent_checks_skills=agent_checks_skills,
        )
        stack.push_async_callback(upstream.http.aclose)
        # Every call that is forwarded carries its grant.
        upstream.http.check_way_for_credentials()
        descriptor = (await upstream.refresh()).descriptor(agent.name, url) | more
        guard = await agent.guard()
        stack.push_async_callback(guard.close)
        owners = TaskOwners(agent)
        await owners.check_broker()
        renewals = await stack.enter_async_context(Renewals(agent))
        gate = Gate(guard, renewals, listener.url, observe=observe)
        work = await stack.enter_async_context(WorkWatcher(agent, gate, upstream))
        parts = gate, upstream, owners, work
        proxy = A2aProxy(*parts, listener, agent_checks_skills=agent_checks_skills)
        stack.push_async_callback(proxy.aclose)
        routes = [*proxy.routes, owner_route(agent, "/")]
        await stack.enter_async_context(listener.routing(routes, not_served()))

        async def describe() -> Message:
            return (await upstream.poll()).descriptor(agent.name, url) | more

        await agent.advertise(descriptor)
        keeping = keep_advertised(agent, descriptor, describe, refresh_seconds, upstream.changed)
        stack.push_async_callback(end, asyncio.create_task(keeping))
        yield url


class A2aProxy:
    """Admits each request, checks it, and only then forwards it."""

    def __init__(
        self,
        gate: Gate,
        upstream: A2aUpstream,
        owners: TaskOwners,
        work: WorkWatcher,
        listener: Listener,
        *,
        agent_checks_skills: bool,
    ) -> None:
        self._gate = gate
        self._upstream = upstream
        self._work = work
        self._listener = listener
        self._url = f"{listener.url}/"
        self._agent_checks_skills = agent_checks_skills
        self._owners = owners
        self._late_replies = LateReplies()
        self.routes = [
            Route("/", self._post, methods=["POST"]),
            *(Route(path, self._get_card) for path in CARD_PATHS),
        ]

    async def aclose(self) -> None:
        await self._late_replies.aclose()

    async def _get_card(self, request: Request) -> Response:
        try:
            offer = await self._upstream.current()
        except Error as error:
            return not_admitted(error)
        card = offer.public.shown(self._url, list(offer.interfaces), lambda *_: True, guarded=True)
        return card_response(request, card)

    async def _post(self, request: Request) -> Response:
        try:
            permit = await self._gate.admit(request)
        except Error as error:
            return _refusal(request, error, None, is_forwarded=False)
        request_id: Id | None = None
        used: list[Item] = [("http", "POST")]
        try:
            try:
                body = await read_body(request)
                message = read_message(body)
                request_id, used = message.get("id"), [("method", message.get("method"))]
                version = protocol.read_version(request)
                call = read_call(message, version, protocol.read_extensions(request.headers))
                self._check_not_stopping(request, call)
                offer = await self._upstream.current()
                if version not in offer.interfaces:
                    raise protocol.wrong_version(f"the agent does not speak A2A {version}")
                own = await self._owners.own_tasks(permit.address, call.tasks)
                name = call.context
                context = await self._owners.context(permit.address, name) if name else None
                # The body, the card and the owners may have been long in coming.
                await permit.confirm()
            except Denied as denial:
                permit.record(used, denial)
                raise
            self._check(call, len(body), offer, permit, own, context)
            await self._prepare(call, permit, context)
        except Error as error:
            return _refusal(request, error, request_id, is_forwarded=False)
        try:
            return await self._forward(call, offer, permit)
        except Error as error:
            # A message with a webhook may be polled for, so the agent may have it all the same.
            is_held_back = isinstance(error, Unreachable) and call.webhook is None
            return _refusal(request, error, request_id, is_forwarded=not is_held_back)

    def _check_not_stopping(self, request: Request, call: A2aCall) -> None:
        """A new task might outlast the drain."""
        is_new = call.method.action == "send" and not call.targets
        if is_new and self._listener.is_draining and protocol.CAN_MOVE_HEADER in request.headers:
            raise Unavailable("this replica is stopping", code="closed")

    def _check(
        self,
        call: A2aCall,
        size: int,
        offer: AgentOffer,
        permit: GrantPermit,
        own: set[str],
        context: Context | None,
    ) -> None:
        tenant = offer.interfaces[call.version].tenant
        with permit.checking(
            ("method", call.name),
            *(("feature", feature) for feature in call.features),
            *(("task", task) for task in call.tasks),
        ) as used:
            checks.check_version(call, permit)
            checks.check_skills(offer.whole, permit, agent_checks_skills=self._agent_checks_skills)
            permit.require_size(size)
            if call.method.action == "send":
                permit.require_limits(used)
            checks.check_features(call, offer.public, permit)
            checks.check_tenant(call, tenant)
            checks.check_ownership(call, own, context)
            checks.check_webhook(call, offer.whole, permit)
            modes = checks.output_modes(call, permit) if call.method.action == "send" else []
            if modes and not permit.observe:
                call.params.setdefault("configuration", {})["acceptedOutputModes"] = modes
        if tenant and not call.params.get("tenant"):
            call.params["tenant"] = tenant

    async def _prepare(self, call: A2aCall, permit: GrantPermit, context: Context | None) -> None:
        """Tell the broker what every replica must know of by the time that the agent does."""
        # Under `--observe`, conversations from before the proxy must go on.
        if context and (context.standing == "own" or not permit.observe):
            if context.standing == "new" and call.method.action == "send":
                await self._owners.claim(permit.address, [("context", context.id)], call.context)
            call.set_context(context.id)
        if call.webhook is not None and not permit.observe:
            for task in dict.fromkeys(call.targets):
                await self._work.add_webhook(permit, task, call.webhook)
        # A blocking message has no reply while its task runs.
        for task in call.targets if call.method.action == "send" else ():
            await self._work.add_task(permit, task)

    async def _forward(self, call: A2aCall, offer: AgentOffer, permit: GrantPermit) -> Response:
        streams, interface = (
            call.method.feature == protocol.STREAMING,
            offer.interfaces[call.version],
        )
        headers = {"capneg-grant": permit.token, "capneg-caller": permit.holder_address}
        relay = AgentRelay(self._upstream, call.version, interface, call.activated, headers)
        if call.method.action == "list" and not permit.observe:
            replies = own_tasks(call, relay, self._owners, permit.address)
        elif call.method.action in ("send", "hook"):
            is_unblocked = not permit.observe and unblock(call)
            claimed = self._claimed(relay.replies(call.body(), streams=streams), call, permit)
            replies = self._late_replies.outlasting(permit.holder, claimed)
            if is_unblocked:
                replies = once_settled(replies, call, relay)
        else:
            replies = relay.replies(call.body(), streams=streams)
        granted = while_granted(permit, self._with_aliases(replies, permit.address))
        screened = self._screened(granted, call, offer, permit)
        response = await relay.respond(screened, call.id, streams=streams)
        if relay.status == 403:
            response.status_code = 403
        return response

    async def _screened(
        self, replies: Replies, call: A2aCall, offer: AgentOffer, permit: GrantPermit
    ) -> Replies:
        outputs = OutputFilter(call, offer.whole, permit)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    event = Event.of(reply)
                    # An agent may answer a repeated messageId with another holder's task.
                    tasks = filter(None, (*call.tasks, event.task))
                    is_lost = any(self._owners.is_lost(permit.address, task) for task in tasks)
                    if is_lost and not permit.observe:
                        raise checks.unknown_task()
                    await self._work.note(permit, event)
                    if call.method.action == "card" and "result" in reply:
                        card = card_in(reply, self._upstream.hosts)
                        reply["result"] = card.shown(
                            self._url, list(offer.interfaces), permit.shows, guarded=True
                        )
                    outputs.apply(reply)
                    yield reply
        except Denied as denial:
            permit.record([("reply", call.name)], denial)
            raise

    async def _with_aliases(self, replies: Replies, holder: str) -> Replies:
        """Show each context under the id that the holder chose for it, if it did."""
        shown: dict[str, str] = {}
        async with contextlib.aclosing(replies):
            async for reply in replies:
                places = context_ids(reply)
                if new := {each[key]: each[key] for each, key in places if each[key] not in shown}:
                    shown |= new | await self._owners.aliases(holder, list(new))
                for each, key in places:
                    each[key] = shown[each[key]]
                yield reply

    async def _claimed(self, replies: Replies, call: A2aCall, permit: GrantPermit) -> Replies:
        """Make the holder the owner of the task and the context that each reply names.

        A reply waits for that, so no id is shown that another replica would not know.
        """
        # What the call names is the holder's already, or under `--observe` may be another's.
        done = {("context", call.context), *(("task", task) for task in call.tasks)}
        hooked: set[str] = set()
        async with contextlib.aclosing(replies):
            async for reply in replies:
                event = Event.of(reply)
                named: list[Named] = [("task", event.task or ""), ("context", event.context or "")]
                if new := [each for each in named if each[1] and each not in done]:
                    await keep_trying(partial(self._owners.claim, permit.address, new), Error)
                    done.update(new)
                running = event.task if event.is_under_way else None
                if running and not self._owners.is_lost(permit.address, running):
                    await self._work.add_task(permit, running)
                if call.webhook is not None and not permit.observe:
                    # Only now is it sure to be set, though its grant may have ended meanwhile.
                    for task in {*call.targets, *filter(None, [event.task])} - hooked:
                        adding = partial(self._work.add_webhook, permit, task, call.webhook)
                        await keep_trying(adding, Unavailable)
                        hooked.add(task)
                yield reply


def _refusal(
    request: Request, error: Error, request_id: Id | None, *, is_forwarded: bool
) -> Response:
    """A2A has no error for what is forbidden, and sends those that it has with HTTP 200."""
    headers = {} if is_forwarded else {protocol.FORWARDED_HEADER: "no"}
    if error.code in ("not_granted", "skills_unchecked", "over_limit", "unenforceable"):
        status = 403
    elif isinstance(error, Fault):
        status = 200
    else:
        usual = not_admitted(error)
        status = usual.status_code
        headers |= {key: v for key, v in usual.headers.items() if not key.startswith("content-")}
    reply = protocol.error_reply(request_id, error, protocol.version_for_errors(request))
    return json_response(reply, status, headers)
