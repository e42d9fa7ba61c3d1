"""Change a running broker: its policy, grants, suspensions and approvals.

Each change is stored first and the workers follow it up, so it takes effect even if the command is
cut short. Workers cache what is stored for a moment, so a change waits that long before it returns.
"""

import asyncio
import contextlib
import copy
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from capneg import engine
from capneg._client import check_grant_id, check_reason
from capneg._clock import now_millis
from capneg._token_bucket import TokenBucket
from capneg_ops.admin.census import Census
from capneg_ops.admin.changes import Change, change
from capneg_ops.admin.instance_ends import Bar, bar_subject, find_instance
from capneg_ops.admin.operator_credentials import signer_of
from capneg_ops.admin.orders import Signer, find_operator, send_order, who_am_i
from capneg_ops.audit.changes import add_details, recording, redacted
from capneg_ops.jetstream import readable_values
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.decision import pin_of
from capneg_schemas.documents import AgentName, Policy, Tool, convert
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied, Error, InvalidInput
from capneg_schemas.operators import ROOT, Operator
from capneg_schemas.records import (
    Confirmation,
    DecisionRecord,
    Enrolment,
    Hold,
    Holds,
    Revocation,
    Roster,
)
from capneg_schemas.wire import MAX_REASON_LENGTH
from capneg_workers import (
    AGENTS,
    ANY,
    CONFIG,
    MAX_STALE_SECONDS,
    REVOCATIONS,
    ROSTERS,
    SWEEPERS,
    Approvals,
    Confirmations,
    Ledger,
    Offers,
    Registry,
    Store,
    as_revocation,
    latest_values,
    open_store,
    read_instances,
    resume_budgets,
    revocations_of,
    stream_of,
)

_ToolChange = Literal["new", "changed", "unpinned"]

_LONGEST_WAIT: Final = 60
_WAIT_FOR_A_WORKER: Final = 2

_is_inside_a_change: Final = ContextVar("is_inside_a_change", default=False)


class _Refusals(NamedTuple):
    """The log of changes drops nothing, so one operator's refused orders may add only so much."""

    forbidden: TokenBucket
    """Past it, an order that the role forbids is refused with no entry."""
    others: TokenBucket
    """Past it, a refusal is answered late. A controller takes only a few orders at once."""


@lru_cache(maxsize=2048)
def _refusals_of(_operator: str) -> _Refusals:
    return _Refusals(TokenBucket(1 / 3600, burst=20), TokenBucket(1, burst=100))


class Effect(NamedTuple):
    """What a change has revoked."""

    revoked: list[Revocation]
    is_settled: bool
    """False if the workers have not yet revalidated the live grants. They will."""


class PendingApproval(NamedTuple):
    """A definition that policy withholds until it is approved. `digest` is empty if it has none."""

    provider: str
    tool: str
    change: _ToolChange
    approved: str | None
    digest: str


@contextlib.asynccontextmanager
async def controlling(operator: OperatorCredentials) -> AsyncIterator["Control"]:
    async with open_store(operator.store, "capneg-operator") as store:
        yield Control(store, operator, await who_am_i(store.bus) if operator.named else ROOT)


class Control:
    """The operator's connection to the store.

    With root's credentials it makes changes itself, as `operator`. With a named operator's it sends
    them to the controller, which goes by the stored role and not by `operator`.
    """

    def __init__(
        self, store: Store, credentials: OperatorCredentials, operator: Operator = ROOT
    ) -> None:
        self.store = store
        self.credentials = credentials
        self.operator = operator
        self._signer = signer_of(credentials) if credentials.named else None
        self.registry = Registry(store)
        self.ledger = Ledger(store)
        self.census = Census(store)
        self.confirmations = Confirmations(store, self.registry)
        self._offers = Offers(store)
        self._approvals = Approvals(store)

    async def perform(self, change: Change, arguments: dict[str, Any]) -> Any:
        if self._signer:
            order = self._signer.order(self.credentials.broker.issuer, change.action, arguments)
            return await send_order(self.store.bus, change, order)
        if _is_inside_a_change.get():
            return await change.function(self, **arguments)
        await self.authorize(change, lambda: arguments)
        if isinstance(reason := arguments.get("reason"), str):  # Viewers and agents will read it.
            longest = max(len(reason), MAX_REASON_LENGTH)
            arguments = arguments | {"reason": redacted(reason)[:longest]}
        outside = _is_inside_a_change.set(True)
        try:
            async with self._recording(change, arguments):
                return await change.function(self, **arguments)
        except (InvalidInput, Denied):
            (refusals := _refusals_of(self.operator.name).others).spend(1)
            await asyncio.sleep(refusals.wait(0))
            raise
        finally:
            _is_inside_a_change.reset(outside)

    async def authorize(self, change: Change, arguments: Callable[[], dict[str, Any]]) -> None:
        """Raises Denied if the role forbids it. `arguments` is called only for the log's entry."""
        try:
            change.check_author(self.operator)
        except Denied as denial:
            if _refusals_of(self.operator.name).forbidden.take():
                given: dict[str, Any] = {}
                with contextlib.suppress(InvalidInput):
                    given = arguments()
                # The log would keep a policy whole.
                policies = {n: digest(encode(v)) for n, v in given.items() if isinstance(v, Policy)}
                with contextlib.suppress(Error):
                    async with self._recording(change, given | policies):
                        raise denial
            raise

    def _recording(
        self, change: Change, arguments: dict[str, Any]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return recording(self.store, self.credentials, self.operator, change.action, arguments)

    async def visitor(self, token: str) -> "Control | None":
        """As the operator whose dashboard token that is. The token itself signs its orders."""
        signer = Signer.of_token(token)
        record = await find_operator(self.store, signer.operator) if signer else None
        if not (signer and record and record.token_key == signer.key.public.text):
            return None
        visitor = copy.copy(self)
        visitor.operator = Operator(record.name, record.role, "dashboard")
        visitor._signer = signer if self._signer else None
        return visitor

    @change("grant.revoke", "responder")
    async def revoke(self, grant_id: str, reason: str, *, block: bool = False) -> Effect:
        check_reason(reason)
        record = await self.ledger.find_grant(check_grant_id(grant_id), (ANY, ANY))
        if record is None:
            raise InvalidInput(f"no live grant has the id {grant_id}", code="not_found")
        add_details(requester=record.requester, provider=record.provider)
        if block:
            return await self.hold(record.requester, record.provider, reason)
        before = await self.ledger.revocations.last_sequence()
        holder = await find_instance(self.store, record.requester, record.instance)
        if holder and holder.only_provider:
            await bar_subject(self.store, holder, Bar(time=now_millis(), reason=reason))
        await self.ledger.revoke([record], "operator", reason)
        return _for_provider(await self.effect(before, waits_for_caches=False), record.provider)

    @change("agent.hold", "responder")
    async def hold(self, agent: AgentName, provider: AgentName | None, reason: str) -> Effect:
        """Suspend the agent, or block it from one provider, and revoke the grants concerned."""
        check_reason(reason)
        await self.enrolment(agent)
        before = await self.ledger.revocations.last_sequence()
        hold = Hold(agent, provider, reason, now_millis())
        await self.registry.edit_holds(lambda held: Holds((*_without(held, agent, provider), hold)))
        if provider is None:
            await self._offers.end_standing(agent)
        # The workers would find these too, but only among all the other grants.
        for pair in [(agent, provider)] if provider else [(agent, ANY), (ANY, agent)]:
            records: list[DecisionRecord] = [r async for _, r in self.ledger.live_grants(*pair)]
            await self.ledger.revoke(records, "operator", reason)
        effect = await self.effect(before, waits_for_caches=True)
        return _for_provider(effect, provider) if provider else effect

    @change("agent.lift", "responder")
    async def lift(self, agent: AgentName, provider: AgentName | None) -> None:
        if (await self.enrolment(agent)).removed_at is not None:
            raise InvalidInput(f"{agent} was removed", code="not_found")
        held = await self.registry.holds(fresh=True)
        if _without(held, agent, provider) == held.holds:
            state = f"blocked from {provider}" if provider else "suspended"
            raise InvalidInput(f"{agent} is not {state}", code="not_found")
        if provider is None:
            await self._offers.end_standing(agent)  # One that it left while it was suspended.
        await self.registry.edit_holds(lambda held: Holds(_without(held, agent, provider)))
        await asyncio.sleep(MAX_STALE_SECONDS)

    async def pending_approvals(self, provider: str | None = None) -> list[PendingApproval]:
        """Of one provider or of all, each by its latest offer, whether or not it is present."""
        if provider:
            await self.enrolment(provider)
        providers = [provider] if provider else await latest_values(self.store, ROSTERS, Roster)
        return [each for name in sorted(providers) for each in await self._pending_of(name)]

    @change("tool.approve", "responder")
    async def approve(self, provider: AgentName, chosen: Sequence[PendingApproval]) -> None:
        """Approve exactly these digests, even if the provider has advertised others since."""
        await self.enrolment(provider)
        for each in chosen:
            convert(each.tool, Tool, "the tool")
            convert(each.digest or "none", str, "the digest")
        if chosen:
            offer = await self._offers.latest(provider, await self.registry.policy())
            await self._approvals.approve(provider, pins_of(chosen), offer)
            await asyncio.sleep(MAX_STALE_SECONDS)

    @change("call.answer", "responder")
    async def answer(self, request_id: str, *, confirms: bool) -> Confirmation:
        """Confirm or refuse a waiting call."""
        by = " through ".join(filter(None, (self.operator.name, self.operator.through)))
        step = await self.confirmations.answer(request_id, confirms=confirms, by=by)
        add_details(holder=step.holder, provider=step.provider, tool=step.tool)
        return step

    @change("budgets.resume", "admin")
    async def resume_budgets(self) -> bool:
        return await resume_budgets(self.store)

    async def enrolment(self, agent: str) -> Enrolment:
        if found := await self.registry.enrolment(agent):
            return found
        raise InvalidInput(f"{agent} is not enrolled", code="not_found")

    async def _pending_of(self, provider: str) -> list[PendingApproval]:
        member, policy = await self.registry.member(provider), await self.registry.policy()
        if not (member and (offer := await self._offers.latest(provider, policy))):
            return []
        approved = await self._approvals.of(offer, fresh=True)
        old, new = approved.pins, engine.awaiting(offer, approved.trusted)
        party = engine.Party(provider, member.labels)
        return [
            PendingApproval(provider, tool, _change(old.get(tool), digest), old.get(tool), digest)
            for tool in engine.subject_to_approval(policy.value, party, offer, new)
            for digest in sorted(engine.definitions_in(new[tool]))
        ]

    async def effect(self, before: int, *, waits_for_caches: bool, bucket: str = CONFIG) -> Effect:
        """Wait for the workers to follow a change up, and list the revocations after `before`."""
        is_settled = True
        if waits_for_caches:
            swept = self._queue_drains(stream_of(bucket))
            is_settled, _ = await asyncio.gather(swept, asyncio.sleep(MAX_STALE_SECONDS))
        is_settled = is_settled and await self._queue_drains(REVOCATIONS)
        entries = self.ledger.revocations.read(revocations_of(ANY, ANY), before)
        return Effect([as_revocation(entry) async for entry in entries], is_settled)

    async def _queue_drains(self, stream: str) -> bool:
        """Wait for the workers to process what the stream holds now. False if they do not."""
        jetstream = self.store.jetstream
        last_seen = started = time.monotonic()
        with self.store.reaching():
            last = (await jetstream.stream_info(stream)).state.last_seq
            while time.monotonic() < min(started + _LONGEST_WAIT, last_seen + _WAIT_FOR_A_WORKER):
                queue = await jetstream.consumer_info(stream, SWEEPERS)
                done = queue.ack_floor.stream_seq if queue.ack_floor else 0
                if done >= last or not (queue.num_pending or queue.num_ack_pending):
                    return True
                if queue.num_waiting:
                    last_seen = time.monotonic()
                await asyncio.sleep(0.02)
        return False


def pins_of(chosen: Sequence[PendingApproval]) -> dict[str, str]:
    digests: dict[str, list[str]] = {}
    for each in chosen:
        digests.setdefault(each.tool, []).append(each.digest)
    return {tool: pin_of(each) for tool, each in digests.items()}


def _change(approved: str | None, digest: str) -> _ToolChange:
    return "new" if approved is None else "changed" if digest else "unpinned"


def _without(held: Holds, agent: str, provider: str | None) -> tuple[Hold, ...]:
    return tuple(hold for hold in held.holds if (hold.agent, hold.provider) != (agent, provider))


def _for_provider(effect: Effect, provider: str) -> Effect:
    """The provider's grants, and those that it had got in exchange for them."""
    revoked = [
        each
        for each in effect.revoked
        if each.provider == provider or (each.requester, each.cause) == (provider, "ancestor")
    ]
    return effect._replace(revoked=revoked)


async def list_agents(control: Control) -> list[dict[str, Any]]:
    holds = await control.registry.holds(fresh=True)
    rosters = await readable_values(control.store, ROSTERS, ">", Roster)
    enrolments = await latest_values(control.store, AGENTS, Enrolment)
    instances = Counter(each.agent for each in await read_instances(control.store, live=True))
    return [
        _agent_row(enrolments[name], rosters.get(name, Roster()), holds)
        | {"instances": instances[name]}
        for name in sorted(enrolments)
    ]


def shown_state(agent: dict[str, Any]) -> str:
    """For people, who would take "active" to mean that a provider is there."""
    return "absent" if agent["absent"] and agent["state"] == "active" else str(agent["state"])


def _agent_row(enrolment: Enrolment, roster: Roster, holds: Holds) -> dict[str, Any]:
    own = [hold for hold in holds.holds if hold.agent == enrolment.name]
    suspension = next((hold for hold in own if hold.provider is None), None)
    standing = None if suspension else roster.standing
    replicas = len(roster.replicas) - len(roster.silent)
    return {
        "name": enrolment.name,
        "state": "removed" if enrolment.removed_at else "suspended" if suspension else "active",
        "absent": bool(roster.offered and not replicas),
        "reason": suspension.reason if suspension else None,
        "labels": enrolment.labels,
        "public_key": enrolment.public_key,
        "enrolled_at": enrolment.enrolled_at,
        "replicas": 0 if enrolment.removed_at else replicas,
        "standing_until": standing.since // 1000 + standing.seconds if standing else None,
        "blocked_from": [hold.provider for hold in own if hold.provider],
    }
