"""Answer one HTTP request in front of an agent: admit it, check it, and only then forward it."""

import contextlib

from starlette.requests import Request
from starlette.responses import Response

from capneg._gateway.a2a import blocking, checks, dialects
from capneg._gateway.a2a.calls import Call, read_call
from capneg._gateway.a2a.cards import CARD_PATHS, card_in
from capneg._gateway.a2a.latecomers import Latecomers
from capneg._gateway.a2a.listing import own_tasks
from capneg._gateway.a2a.outputs import OutputFilter
from capneg._gateway.a2a.owners import Owners, named_in
from capneg._gateway.a2a.relay import Relay, Replies, while_standing
from capneg._gateway.a2a.upstream import Offer, Upstream
from capneg._gateway.a2a.webhooks import Webhooks
from capneg._gateway.gate import Gate, GrantPermit, turned_away
from capneg._gateway.jsonrpc import Fault, Id, failure, read_message
from capneg._gateway.permit import Item
from capneg._gateway.web import json_response, read_body
from capneg_schemas.errors import Denied, Error, Unavailable


class Proxy:
    def __init__(
        self,
        gate: Gate,
        upstream: Upstream,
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
        self._owners = Owners()
        self._latecomers = Latecomers()

    async def aclose(self) -> None:
        await self._latecomers.aclose()

    async def handle(self, request: Request) -> Response:
        path = request.scope["path"]
        try:
            if request.method in ("GET", "HEAD") and path in CARD_PATHS:
                offer = await self._upstream.current()
                versions = list(offer.routes)
                card = offer.public.shown(self._url, versions, lambda *_: True, guarded=True)
                return json_response(card)
            if (request.method, path) != ("POST", "/"):
                return not_served()
            permit = await self._gate.admit(request)
        except Error as error:
            return turned_away(error)
        return await self._answer(request, permit)

    async def _answer(self, request: Request, permit: GrantPermit) -> Response:
        request_id: Id | None = None
        used: list[Item] = [("http", "POST")]
        try:
            try:
                body = await read_body(request)
                message = read_message(body)
                request_id, used = message.get("id"), [("method", message.get("method"))]
                version = dialects.read_version(request)
                call = read_call(message, version, dialects.read_extensions(request.headers))
                offer = await self._upstream.current()
                if version not in offer.routes:
                    raise dialects.wrong_version(f"the agent does not speak A2A {version}")
                # The body and the card may have been long in coming.
                permit.confirm()
            except Denied as denial:
                permit.record(used, denial)
                raise
            self._check(call, len(body), offer, permit)
            return await self._forward(call, offer, permit)
        except Error as error:
            return _refusal(error, request_id)

    def _check(self, call: Call, size: int, offer: Offer, permit: GrantPermit) -> None:
        tenant = offer.routes[call.version].tenant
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

    async def _forward(self, call: Call, offer: Offer, permit: GrantPermit) -> Response:
        streams = call.method.feature == dialects.STREAMING
        headers = dialects.headers_for(call.version, call.activated, streams=streams)
        headers |= {"capneg-grant": permit.token, "capneg-caller": permit.holder}
        relay = Relay(self._upstream.remote, offer.routes[call.version].url, headers)
        self._note_webhooks(call, permit, call.targets)
        if call.method.action == "list" and not permit.observe:
            replies = own_tasks(call, relay, self._owners, permit.holder)
        elif call.method.action in ("send", "hook"):
            is_unblocked = not permit.observe and blocking.unblock(call)
            claimed = self._claimed(relay.replies(call.body()), call, permit)
            replies = self._latecomers.outlasting(permit.holder, claimed)
            if is_unblocked:
                replies = blocking.once_settled(replies, call, relay)
        else:
            replies = relay.replies(call.body())
        screened = self._screened(while_standing(permit, replies), call, offer, permit)
        response = await relay.respond(screened, call.id, streams=streams)
        if relay.status == 403:
            response.status_code = 403
        return response

    async def _screened(
        self, replies: Replies, call: Call, offer: Offer, permit: GrantPermit
    ) -> Replies:
        outputs = OutputFilter(call, offer.whole, permit)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if not permit.observe:
                        # An id may have become nobody's while the agent was answering.
                        checks.check_ownership(call, self._owners, permit.holder)
                    if call.method.action == "card" and "result" in reply:
                        card, versions = card_in(reply, self._upstream.hosts), list(offer.routes)
                        reply["result"] = card.shown(
                            self._url, versions, permit.shows, guarded=True
                        )
                    outputs.apply(reply)
                    yield reply
        except Unavailable:
            self._upstream.doubt()
            raise
        except Denied as denial:
            permit.record([("reply", call.name)], denial)
            raise

    async def _claimed(self, replies: Replies, call: Call, permit: GrantPermit) -> Replies:
        # While observing, a caller gets to name another's ids, which is no fault of the agent's.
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

    def _note_webhooks(self, call: Call, permit: GrantPermit, tasks: list[str]) -> None:
        if call.webhook is not None and not permit.observe:
            self._webhooks.add(permit, tasks, call.webhook)


def not_served() -> Response:
    problem = f"only POST / and GET {CARD_PATHS[0]} are served"
    return json_response(failure(None, Denied(problem, code="not_found")), 404)


def _refusal(error: Error, request_id: Id | None) -> Response:
    """A2A has no error for what is forbidden, and sends those that it has with HTTP 200."""
    if error.code in ("not_granted", "skills_unchecked", "over_limit"):
        return json_response(failure(request_id, error), 403)
    if isinstance(error, Fault):
        return json_response(failure(request_id, error))
    return turned_away(error, request_id)
