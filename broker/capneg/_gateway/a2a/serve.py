"""`capneg a2a serve`: advertise what an agent's card offers, and let only granted calls through."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Final

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Agent
from capneg._gateway.a2a import checks, protocol
from capneg._gateway.a2a.calls import A2aCall, read_call
from capneg._gateway.a2a.cards import card_in
from capneg._gateway.a2a.checks import OutputFilter
from capneg._gateway.a2a.relay import Relay, Replies, not_served, while_granted
from capneg._gateway.a2a.tasks import (
    LateReplies,
    TaskOwners,
    named_in,
    once_settled,
    own_tasks,
    unblock,
)
from capneg._gateway.a2a.upstream import A2aUpstream, AgentOffer
from capneg._gateway.a2a.webhooks import Webhooks
from capneg._gateway.advertiser import keep_advertised
from capneg._gateway.gate import Gate, GrantPermit, not_admitted
from capneg._gateway.permit import Item
from capneg._gateway.renewals import Renewals
from capneg._gateway.web import Listener, json_response, read_body
from capneg._tasks import end
from capneg._upstream import CARD_PATHS, Fault, HttpClient, Id, Message, failure, read_message
from capneg_schemas.errors import Denied, Error, Unavailable

REFRESH_SECONDS: Final = 30.0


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
    refresh_seconds: float = REFRESH_SECONDS,
) -> AsyncIterator[str]:
    """Yields the URL to call, once it is advertised."""
    url = f"{listener.url}/"
    async with contextlib.AsyncExitStack() as stack:
        upstream = A2aUpstream(
            HttpClient(upstream_url, headers),
            output_types=output_types,
            agent_checks_skills=agent_checks_skills,
        )
        stack.push_async_callback(upstream.http.aclose)
        # Every call that is forwarded carries its grant.
        upstream.http.check_way_for_credentials()
        descriptor = (await upstream.refresh()).descriptor(agent.name, url)
        guard = await agent.guard()
        stack.push_async_callback(guard.close)
        renewals = await stack.enter_async_context(Renewals(agent))
        gate = Gate(guard, renewals, listener.url, observe=observe)
        webhooks = await stack.enter_async_context(Webhooks(agent, upstream))
        proxy = A2aProxy(gate, upstream, webhooks, url, agent_checks_skills=agent_checks_skills)
        stack.push_async_callback(proxy.aclose)
        await stack.enter_async_context(listener.routing(proxy.routes, not_served()))

        async def describe() -> Message:
            return (await upstream.poll()).descriptor(agent.name, url)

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
        webhooks: Webhooks,
        url: str,
        *,
        agent_checks_skills: bool,
    ) -> None:
        self._gate = gate
        self._upstream = upstream
        self._webhooks = webhooks
        self._url = url
        self._agent_checks_skills = agent_checks_skills
        self._owners = TaskOwners()
        self._late_replies = LateReplies()
        self.routes = [
            Route("/", self._post, methods=["POST"]),
            *(Route(path, self._get_card) for path in CARD_PATHS),
        ]

    async def aclose(self) -> None:
        await self._late_replies.aclose()

    async def _get_card(self, _request: Request) -> Response:
        try:
            offer = await self._upstream.current()
        except Error as error:
            return not_admitted(error)
        versions = list(offer.interfaces)
        return json_response(offer.public.shown(self._url, versions, lambda *_: True, guarded=True))

    async def _post(self, request: Request) -> Response:
        try:
            permit = await self._gate.admit(request)
        except Error as error:
            return not_admitted(error)
        return await self._answer(request, permit)

    async def _answer(self, request: Request, permit: GrantPermit) -> Response:
        request_id: Id | None = None
        used: list[Item] = [("http", "POST")]
        try:
            try:
                body = await read_body(request)
                message = read_message(body)
                request_id, used = message.get("id"), [("method", message.get("method"))]
                version = protocol.read_version(request)
                call = read_call(message, version, protocol.read_extensions(request.headers))
                offer = await self._upstream.current()
                if version not in offer.interfaces:
                    raise protocol.wrong_version(f"the agent does not speak A2A {version}")
                # The body and the card may have been long in coming.
                await permit.confirm()
            except Denied as denial:
                permit.record(used, denial)
                raise
            self._check(call, len(body), offer, permit)
            return await self._forward(call, offer, permit)
        except Error as error:
            return _refusal(error, request_id)

    def _check(self, call: A2aCall, size: int, offer: AgentOffer, permit: GrantPermit) -> None:
        tenant = offer.interfaces[call.version].tenant
        with permit.checking(
            ("method", call.name),
            *(("feature", feature) for feature in call.features),
            *(("task", task) for task in call.tasks),
        ):
            checks.check_version(call, permit)
            checks.check_skills(offer.whole, permit, agent_checks_skills=self._agent_checks_skills)
            permit.require_size(size)
            checks.check_features(call, offer.public, permit)
            checks.check_tenant(call, tenant)
            checks.check_ownership(call, self._owners, permit.holder)
            checks.check_webhook(call, offer.whole, permit)
            modes = checks.output_modes(call, permit) if call.method.action == "send" else []
            if modes and not permit.observe:
                call.params.setdefault("configuration", {})["acceptedOutputModes"] = modes
        if tenant and not call.params.get("tenant"):
            call.params["tenant"] = tenant

    async def _forward(self, call: A2aCall, offer: AgentOffer, permit: GrantPermit) -> Response:
        streams = call.method.feature == protocol.STREAMING
        headers = protocol.headers_for(call.version, call.activated, streams=streams)
        headers |= {"capneg-grant": permit.token, "capneg-caller": permit.holder}
        relay = Relay(self._upstream.http, offer.interfaces[call.version].url, headers)
        self._note_webhooks(call, permit, call.targets)
        if call.method.action == "list" and not permit.observe:
            replies = own_tasks(call, relay, self._owners, permit.holder)
        elif call.method.action in ("send", "hook"):
            is_unblocked = not permit.observe and unblock(call)
            claimed = self._claimed(relay.replies(call.body()), call, permit)
            replies = self._late_replies.outlasting(permit.holder, claimed)
            if is_unblocked:
                replies = once_settled(replies, call, relay)
        else:
            replies = relay.replies(call.body())
        screened = self._screened(while_granted(permit, replies), call, offer, permit)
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
                    if not permit.observe:
                        # An id may have become nobody's while the agent was answering.
                        checks.check_ownership(call, self._owners, permit.holder)
                    if call.method.action == "card" and "result" in reply:
                        card, versions = (
                            card_in(reply, self._upstream.hosts),
                            list(offer.interfaces),
                        )
                        reply["result"] = card.shown(
                            self._url, versions, permit.shows, guarded=True
                        )
                    outputs.apply(reply)
                    yield reply
        except Unavailable:
            self._upstream.invalidate()
            raise
        except Denied as denial:
            permit.record([("reply", call.name)], denial)
            raise

    async def _claimed(self, replies: Replies, call: A2aCall, permit: GrantPermit) -> Replies:
        """Record the holder as the owner of the task and the context that each reply names."""
        # Under `--observe` a caller may name another holder's ids, and must not claim them.
        borrowed = (*call.tasks, *call.contexts) if permit.observe else ()
        async with contextlib.aclosing(replies):
            async for reply in replies:
                named = named_in(reply.get("result"))
                is_own = {
                    kind: self._owners.claim(permit.holder, kind, name)
                    for kind, name in named
                    if name not in borrowed
                }
                # An agent may answer a repeated messageId with the task that it began for another.
                if not (is_own.get("task", True) or permit.observe):
                    raise checks.unknown("task")
                # Only now is a webhook sure to be set, and a new task's id known.
                tasks = [name for kind, name in named if kind == "task"]
                self._note_webhooks(call, permit, [*call.targets, *tasks])
                yield reply

    def _note_webhooks(self, call: A2aCall, permit: GrantPermit, tasks: list[str]) -> None:
        if call.webhook is not None and not permit.observe:
            self._webhooks.add(permit, tasks, call.webhook)


def _refusal(error: Error, request_id: Id | None) -> Response:
    """A2A has no error for what is forbidden, and sends those that it has with HTTP 200."""
    if error.code in ("not_granted", "skills_unchecked", "over_limit"):
        return json_response(failure(request_id, error), 403)
    if isinstance(error, Fault):
        return json_response(failure(request_id, error))
    return not_admitted(error, request_id)
