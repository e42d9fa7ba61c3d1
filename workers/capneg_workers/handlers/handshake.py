"""Coordinate a handshake, in which the provider answers or approves, or the requester binds.

The requester's message carries the whole negotiation, and the requester repeats it until it has an
answer. Each repeat takes the handshake as far as it can go, and asks the provider again if it is
the provider's turn. So no worker waits for a party, and any worker can take the next step.
"""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from capneg import engine
from capneg._clock import now_millis
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import Canonical, digest, encode, plain
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.instances import split_address
from capneg_schemas.wire import (
    AWAITED,
    Answer,
    Approve,
    Bind,
    Consult,
    Decline,
    Done,
    HandshakeMessage,
    Negotiate,
    Proposed,
    Query,
    Step,
)
from capneg_workers.services import verdicts
from capneg_workers.services.context import RequestContext
from capneg_workers.services.decisions import DecisionResult, DecisionService
from capneg_workers.services.documents import DocumentReader
from capneg_workers.services.notifier import Notifier
from capneg_workers.store.handshakes import Handshake, HandshakeStore, ProviderBreaker
from capneg_workers.store.registry import Registry


def already_bound() -> InvalidInput:
    return InvalidInput("it is bound already: revoke the grant", code="out_of_order")


def changed(what: str) -> Unavailable:
    """This negotiation is over, though a new one may well succeed."""
    return Unavailable(f"{what} changed during the negotiation", code="changed", retry_after=0.01)


def needs_handshake(message: Negotiate, context: RequestContext) -> bool:
    if context.offer is None:
        return False
    return type(message) is not Negotiate or any(_callbacks(context))


def _callbacks(context: RequestContext) -> tuple[bool, bool]:
    """Whether any replica of the provider answers queries, and whether any approves proposals."""
    replicas = context.listing.roster.replicas.values() if context.listing else ()
    return any(each.answers for each in replicas), any(each.approves for each in replicas)


@dataclass(frozen=True)
class HandshakeCoordinator:
    registry: Registry
    documents: DocumentReader
    handshakes: HandshakeStore
    decisions: DecisionService
    notifier: Notifier
    provider_breaker: ProviderBreaker

    async def advance(
        self, message: Negotiate, context: RequestContext, id_: str
    ) -> DecisionResult | Proposed:
        """Take the requester's step. Raises Unavailable while it is the provider's turn."""
        return await _RequesterStep(self, message, context, id_).take()

    async def take_provider_step(self, message: HandshakeMessage) -> Done:
        await self.provider_breaker.close(message.agent)
        held = await self.handshakes.get(message.id)
        if held is None or held.provider != message.agent:
            return Done()
        if isinstance(message, Answer):
            answer = await self.documents.read(message.descriptor, Descriptor, message.agent)
            engine.expand(answer.value, (await self.registry.policy()).value, "descriptor")
            await self.handshakes.keep_answer(answer, split_address(held.asker)[0])
            await self.handshakes.take(message.id, "advertise", held, answer_digest=answer.digest)
        elif not isinstance(message, Approve):
            refusal = "provider", message.reason
            await self.handshakes.take(message.id, "reject", held, refusal=refusal)
        elif message.proposal == held.proposal:
            await self.handshakes.take(message.id, "approve", held)
        await self.notifier.notify("bell.handshake", held.asker, about=held.key)
        return Done()


class _RequesterStep:
    """Handles one message of the requester's."""

    def __init__(
        self,
        coordinator: HandshakeCoordinator,
        message: Negotiate,
        context: RequestContext,
        id_: str,
    ) -> None:
        self._coordinator = coordinator
        self._message = message
        self._context = context
        self._id = id_
        self._answers, self._approves = _callbacks(context)
        # By this worker's clock, whatever the requester's says.
        deadline = now_millis() + message.started + message.within - message.sent
        self._state = Handshake(message.address, message.key, context.provider.name, deadline)

    async def take(self) -> DecisionResult | Proposed:
        await self._open()
        if self._state.phase == "queried":
            if self._answers:
                await self._ask_provider("query")
            await self._step("advertise")
        if self._state.refusal:
            return self._refusal()
        stated, answer = await self._answer()
        result = await self._coordinator.decisions.decide(self._context, answer)
        result = result._replace(answer=stated)
        verdict = result.verdict
        if verdict.decision.agreed is None:
            return result
        proposal = digest(encode([verdict.decision.agreed, verdict.ends_at]))
        shown = verdict.at(now_millis() // 1000).for_requester(None)
        if isinstance(self._message, Query):
            return Proposed(self._id, shown, proposal)
        await self._bind(proposal, shown)
        return self._refusal() if self._state.refusal else result

    async def _open(self) -> None:
        message = self._message
        if held := await self._coordinator.handshakes.get(self._id):
            self._state = held
        elif not isinstance(message, Bind):
            if (self._answers or self._approves) and not isinstance(message, Decline):
                await self._coordinator.provider_breaker.check(self._message, self._id)
            await self._step("query")
        if isinstance(message, Decline):
            await self._step("reject", refusal=("requester", message.reason))
        phase = self._state.phase
        if phase in AWAITED and now_millis() > self._state.deadline:
            is_ours = AWAITED[phase] == "requester" or (held is None and isinstance(message, Bind))
            silent = self._state.asker if is_ours else self._state.provider
            raise Unavailable(f"{silent} did not answer in time", code="handshake_timeout")
        if isinstance(message, Bind) and phase == "queried":
            raise InvalidInput("nothing has been proposed: send the query", code="out_of_order")
        if isinstance(message, Decline) and phase == "bound":
            raise already_bound()

    async def _bind(self, proposal: str, shown: Decision) -> None:
        if isinstance(self._message, Bind) and self._message.proposal != proposal:
            raise changed("what is proposed")
        await self._step("bind", proposal=proposal)
        if self._state.proposal not in (None, proposal):
            raise changed("what is proposed")
        if self._state.phase == "binding":
            if self._approves:
                await self._ask_provider("approval", shown, proposal)
            await self._step("approve")
        await self._step("issue")
        if self._state.phase in AWAITED:
            raise Unavailable("the handshake was interrupted", code="timeout")

    async def _answer(self) -> tuple[Canonical[Descriptor], Descriptor] | tuple[None, None]:
        """The provider's answer as it was given, and with its profile expanded."""
        state, documents = self._state, self._coordinator.documents
        if state.answer_digest is None:
            if self._answers:
                raise changed("how the provider advertises")
            return None, None
        if (stored := await self._coordinator.handshakes.answer(state.answer_digest)) is None:
            raise changed("the provider's answer")
        answer = await documents.read(stored, Descriptor, state.provider)
        try:
            return answer, engine.expand(answer.value, self._context.policy.value, "descriptor")
        except InvalidInput:
            raise changed("the policy") from None

    async def _step(self, step: Step, **fields: Any) -> None:
        self._state = await self._coordinator.handshakes.take(self._id, step, self._state, **fields)

    async def _ask_provider(
        self,
        topic: Literal["query", "approval"],
        decision: Decision | None = None,
        proposal: str | None = None,
    ) -> NoReturn:
        context, provider = self._context, self._state.provider
        question = Consult(
            deadline=self._state.deadline,
            id=self._id,
            provider=provider,
            requester=context.requester.name,
            delegator=context.delegated.requester if context.delegated else None,
            request=plain(context.expanded),
            decision=decision,
            proposal=proposal,
        )
        await self._coordinator.provider_breaker.note_question(
            self._message, self._id, self._state.deadline - now_millis()
        )
        await self._coordinator.notifier.push(provider, topic, question)
        message = f"{provider} has not answered the {'proposal' if proposal else 'query'}"
        raise Unavailable(message, code="awaiting_provider", retry_after=0.5)

    def _refusal(self) -> DecisionResult:
        side, words = self._state.refusal or ("provider", "")
        name = self._state.provider if side == "provider" else self._message.agent
        return DecisionResult(verdicts.refused_by(side, name, words), refusal=(side, words))
