"""Lead both parties through a handshake.

The requester's message carries the whole negotiation, and it repeats that message until it has an
answer. Each repeat takes the handshake as far as it can go, and asks the provider again if it is
the provider's turn. So no worker waits for anything, and none is missed when it dies.
"""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from msgspec import Raw

from capneg import engine
from capneg._clock import now_millis
from capneg_schemas.canonical import Canonical, digest, encode, plain
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.handshake import AWAITED, Step
from capneg_schemas.messages import (
    Answer,
    Approve,
    Bind,
    Decline,
    HandshakeMessage,
    Negotiate,
    Query,
)
from capneg_schemas.replies import Consult, Done, Proposed
from capneg_workers.cases import Case
from capneg_workers.documents import DocumentReader
from capneg_workers.handshakes import Handshake, Handshakes
from capneg_workers.herald import Herald
from capneg_workers.judging import Judge, Ruling
from capneg_workers.reasoning import refused_by
from capneg_workers.registry import Registry
from capneg_workers.silences import Silences


def bound_already() -> InvalidInput:
    return InvalidInput("it is bound already: revoke the grant", code="out_of_order")


def changed(what: str) -> Unavailable:
    """This negotiation is over, though a new one may well succeed."""
    return Unavailable(f"{what} changed during the negotiation", code="changed", retry_after=0.01)


@dataclass(frozen=True)
class Mediator:
    registry: Registry
    documents: DocumentReader
    handshakes: Handshakes
    judge: Judge
    herald: Herald
    silences: Silences

    async def hear_requester(self, message: Negotiate, case: Case, id_: str) -> Ruling | Proposed:
        replicas = case.listing.roster.replicas.values() if case.listing else ()
        answers = approves = False
        for replica in replicas:
            answers, approves = answers or replica.answers, approves or replica.approves
        if case.offer is None or (type(message) is Negotiate and not (answers or approves)):
            return await self.judge.rule(case)
        return await _Turn(self, message, case, id_, answers, approves).take()

    async def hear_provider(self, message: HandshakeMessage) -> Done:
        await self.silences.end(message.agent)
        held = await self.handshakes.get(message.id)
        if held is None or held.provider != message.agent:
            return Done()
        if isinstance(message, Answer):
            answer = await self.documents.read(message.descriptor, Descriptor, message.agent)
            engine.expand(answer.value, (await self.registry.policy()).value, "descriptor")
            await self.handshakes.take(message.id, "advertise", held, answer=Raw(answer.json))
        elif not isinstance(message, Approve):
            refusal = "provider", message.reason
            await self.handshakes.take(message.id, "reject", held, refusal=refusal)
        elif message.proposal == held.proposal:
            await self.handshakes.take(message.id, "approve", held)
        self.herald.ring("bell.handshake", held.asker, about=held.key)
        return Done()


class _Turn:
    """What one message of the requester's brings about."""

    def __init__(
        self,
        mediator: Mediator,
        message: Negotiate,
        case: Case,
        id_: str,
        answers: bool,
        approves: bool,
    ) -> None:
        self._mediator = mediator
        self._message = message
        self._case = case
        self._id = id_
        self._answers = answers
        self._approves = approves
        # By this worker's clock, whatever the requester's says.
        deadline = now_millis() + message.started + message.within - message.sent
        self._state = Handshake(message.agent, message.key, case.provider.name, deadline)

    async def take(self) -> Ruling | Proposed:
        await self._open()
        if self._state.phase == "queried":
            if self._answers:
                await self._consult("query")
            await self._step("advertise")
        if self._state.refusal:
            return self._refusal()
        stated, answer = await self._answer()
        ruling = await self._mediator.judge.rule(self._case, answer)
        ruling = ruling._replace(answer=stated, key=None)
        verdict = ruling.verdict
        if verdict.decision.agreed is None:
            return ruling
        proposal = digest(encode([verdict.decision.agreed, verdict.ends_at]))
        shown = verdict.at(now_millis() // 1000).for_requester(None)
        if isinstance(self._message, Query):
            return Proposed(self._id, shown, proposal)
        await self._bind(proposal, shown)
        return self._refusal() if self._state.refusal else ruling

    async def _open(self) -> None:
        message = self._message
        if held := await self._mediator.handshakes.get(self._id):
            self._state = held
        elif not isinstance(message, Bind):
            if (self._answers or self._approves) and not isinstance(message, Decline):
                await self._mediator.silences.admit(self._message, self._id)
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
            raise bound_already()

    async def _bind(self, proposal: str, shown: Decision) -> None:
        if isinstance(self._message, Bind) and self._message.proposal != proposal:
            raise changed("what is proposed")
        await self._step("bind", proposal=proposal)
        if self._state.proposal not in (None, proposal):
            raise changed("what is proposed")
        if self._state.phase == "binding":
            if self._approves:
                await self._consult("approval", shown, proposal)
            await self._step("approve")
        await self._step("issue")
        if self._state.phase in AWAITED:
            raise Unavailable("the handshake was interrupted", code="timeout")

    async def _answer(self) -> tuple[Canonical[Descriptor], Descriptor] | tuple[None, None]:
        """As it was given, and with its profile written out."""
        if not self._state.has_answer:
            if self._answers:
                raise changed("how the provider advertises")
            return None, None
        state, documents = self._state, self._mediator.documents
        answer = await documents.read(state.answer, Descriptor, state.provider)
        try:
            return answer, engine.expand(answer.value, self._case.policy.value, "descriptor")
        except InvalidInput:
            raise changed("the policy") from None

    async def _step(self, step: Step, **fields: Any) -> None:
        self._state = await self._mediator.handshakes.take(self._id, step, self._state, **fields)

    async def _consult(
        self,
        topic: Literal["query", "approval"],
        decision: Decision | None = None,
        proposal: str | None = None,
    ) -> NoReturn:
        case, provider = self._case, self._state.provider
        question = Consult(
            deadline=self._state.deadline,
            id=self._id,
            provider=provider,
            requester=case.requester.name,
            delegator=case.delegated.requester if case.delegated else None,
            request=plain(case.asking),
            decision=decision,
            proposal=proposal,
        )
        await self._mediator.silences.asked(
            self._message, self._id, self._state.deadline - now_millis()
        )
        self._mediator.herald.push(provider, topic, question)
        message = f"{provider} has not answered the {'proposal' if proposal else 'query'}"
        raise Unavailable(message, code="awaiting_provider", retry_after=0.5)

    def _refusal(self) -> Ruling:
        side, words = self._state.refusal or ("provider", "")
        name = self._state.provider if side == "provider" else self._state.asker
        return Ruling(refused_by(side, name, words), refusal=(side, words))
