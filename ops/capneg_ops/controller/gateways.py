"""Admit the bearer of a token to one gateway.

Any agent can say that it is the gateway at some URL. So all that it gets for a token is an instance
that can hold grants of that very agent's, and only so many of those.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Final

import msgspec
import nats.errors
from msgspec.structs import replace
from nats.aio.msg import Msg

from capneg._clock import now_millis
from capneg._nats import Bus
from capneg._tasks import end
from capneg_ops.admin.control import Control
from capneg_ops.admin.instance_ends import (
    Bar,
    Bearer,
    bar_subject,
    bearer_of,
    find_bar,
    find_instance,
)
from capneg_ops.controller.join import Rates, admit_verified, check_proofs
from capneg_ops.controller.tokens import LEEWAY_SECONDS, TokenVerifier, Verified, entries_for
from capneg_schemas import wire
from capneg_schemas.bearers import (
    KIND,
    Admit,
    Admitted,
    GatewayMessage,
    GatewayReply,
    Issuers,
    ListIssuers,
    PublishedKey,
    is_gateway_url,
    presence_of,
)
from capneg_schemas.encoding import UNREADABLE, digest, encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.instances import (
    Instance,
    instance_id,
    split_address,
)
from capneg_schemas.joining import MAX_JOIN_BYTES
from capneg_schemas.records import Revocation
from capneg_schemas.signing import body_of
from capneg_workers import (
    ANY,
    INSTANCES,
    MAX_STALE_SECONDS,
    as_revocation,
    failure,
    instance_key,
    revocations_of,
)

BARRED_SECONDS: Final = 300
"""How long a subject stays out after a revocation. A stock client gets a new token unasked."""

_QUEUE: Final = "capneg-controllers"
_MOST_UNDER_WAY: Final = 64
_MOST_OF_AN_AGENT: Final = 900
_MOST_OF_A_PROVIDER: Final = 500
_MOST_OF_A_SUBJECT: Final = 256
"""One for each replica that a provider may have."""
_DAY: Final = 86400
_CONNECTING_SECONDS: Final = 5
_PING_SECONDS: Final = 0.5
_WATCH_SECONDS: Final = 1
_DECODER: Final = msgspec.json.Decoder(GatewayMessage)

_log = logging.getLogger("capneg.controller")


@contextlib.asynccontextmanager
async def serving_gateways(control: Control, bus: Bus) -> AsyncIterator[None]:
    async with contextlib.aclosing(TokenVerifier(control.store)) as verifier:
        service = _Service(control, bus, verifier)
        after = await control.ledger.revocations.last_sequence()
        subscription = await bus.subscribe(wire.from_agent("*", KIND), _QUEUE, service.accept)
        await bus.flush()
        watching = asyncio.create_task(service.watch_revocations(after))
        try:
            yield
        finally:
            with contextlib.suppress(OSError, nats.errors.Error):
                await subscription.unsubscribe()
            await end(watching, *(task for tasks in service.tasks.values() for task in tasks))


class _Service:
    def __init__(self, control: Control, bus: Bus, verifier: TokenVerifier) -> None:
        self._control = control
        self._bus = bus
        self._verifier = verifier
        self._admissions = Rates(200, 1000)
        self._reclaims = Rates(0.5, 1)
        self._reclaiming: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.tasks: dict[str, set[asyncio.Task[None]]] = defaultdict(set)
        """By agent, so that none can starve another."""

    async def accept(self, message: Msg) -> None:
        address, _ = wire.sender(message.subject) or ("", "")
        # NATS lets a sender name any reply subject.
        if not (address and wire.is_in_inbox(address, message.reply)):
            return
        own = self.tasks[split_address(address)[0]]
        if len(own) >= _MOST_UNDER_WAY:
            await self._reply(message, failure(_too_often()))
            return
        own.add(task := asyncio.create_task(self._serve(message, address)))
        task.add_done_callback(own.discard)

    async def watch_revocations(self, after: int) -> None:
        """A provider's are written by workers, which cannot bar anyone."""
        stream = self._control.ledger.revocations
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(Error):
                if (last := await stream.last_sequence()) > after:
                    async for entry in stream.read(revocations_of(ANY, ANY), after):
                        await self._bar_for(as_revocation(entry))
                after = last

    async def _serve(self, message: Msg, address: str) -> None:
        reply: GatewayReply
        try:
            asked = await self._authenticate(message.data, address)
            reply = await (self._admit(asked) if isinstance(asked, Admit) else self._list(asked))
        except (InvalidInput, Denied, Unavailable) as error:
            reply = failure(error)
        except Exception:  # noqa: BLE001 - the gateway must hear of it
            _log.exception("a request of the gateway %s failed", address)
            reply = failure(Unavailable("the controller failed; its log says how"))
        await self._reply(message, reply)

    async def _reply(self, message: Msg, reply: GatewayReply) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self._bus.publish(message.reply, encode(reply))

    async def _authenticate(self, frame: bytes, address: str) -> GatewayMessage:
        if len(frame) > MAX_JOIN_BYTES:
            raise InvalidInput(f"is larger than {MAX_JOIN_BYTES >> 10} KiB", code="too_large")
        (agent, id_), registry = split_address(address), self._control.registry
        sender = await (registry.live_instance(agent, id_) if id_ else registry.member(agent))
        if sender is None or sender.only_provider or not sender.key_that_signed(frame):
            problem = f"the message is not signed by {address}, or that is no provider"
            raise InvalidInput(problem, code="unauthenticated")
        try:
            asked: GatewayMessage = _DECODER.decode(body_of(frame))
        except UNREADABLE as error:
            raise InvalidInput(str(error)[:200], source="message", code="malformed") from None
        if (asked.address, asked.broker) != (address, self._control.credentials.broker.issuer):
            raise InvalidInput("names another sender or broker", code="wrong_agent")
        if now_millis() > asked.deadline + wire.CLOCK_SKEW_SECONDS * 1000:
            raise InvalidInput("the message arrived late: check the clocks", code="clock_skew")
        # Or a token for any other service would do, by naming that as the resource.
        if not is_gateway_url(asked.resource):
            raise InvalidInput("is not the URL of an MCP gateway", field="resource")
        return asked

    async def _list(self, asked: ListIssuers) -> Issuers:
        entries = entries_for(await self._verifier.entries(), asked.resource)
        entries.sort(key=lambda each: not each.gateway)
        found, is_incomplete = await self._verifier.keys_of(
            [each for each in entries if each.issuer == asked.keys_of]
        )
        keys = tuple(
            PublishedKey(digest(encode(issuer)), key.jwk, key.algorithms)
            for issuer, own in found.items()
            for key in own
        )
        return Issuers(tuple(dict.fromkeys(each.issuer for each in entries)), keys, is_incomplete)

    async def _admit(self, asked: Admit) -> Admitted:
        control, join, provider = self._control, asked.join, asked.agent
        check_proofs(join)
        token = await self._verifier.verify(join.token, gateway=asked.resource)
        # Only now, so that refused tokens use up nothing.
        if not self._admissions.take(provider):
            raise _too_often()
        entry = token.trust
        # Those that no controller was there to see.
        for each in await control.ledger.revoked_since(entry.agent, provider, time.time() - _DAY):
            await self._bar_for(each)
        await self._check_not_barred(token, provider)
        await self._check_room(token, provider, instance_id(join.public_key))
        credentials = await admit_verified(control, join, token, provider)
        # A bar that came meanwhile may have ended the subject's instances without this one.
        await self._check_not_barred(token, provider)
        return Admitted(credentials, entry.name)

    async def _bar_for(self, revocation: Revocation) -> None:
        # An agent that uses itself gives its grants back as their provider.
        if revocation.cause != "provider" or revocation.requester == revocation.provider:
            return
        store = self._control.store
        holder = await find_instance(store, revocation.requester, revocation.instance)
        if holder and holder.only_provider:
            bar = await find_bar(store, bearer_of(holder))
            if bar is None or bar.time < revocation.time:
                await bar_subject(
                    store, holder, Bar(time=revocation.time, reason=revocation.reason)
                )

    async def _check_not_barred(self, token: Verified, provider: str) -> None:
        """A hold is left out, since the broker refuses for as long as that lasts."""
        if (bar := await find_bar(self._control.store, _bearer(token, provider))) is None:
            return
        if (left := bar.time / 1000 + BARRED_SECONDS - time.time()) > 0:
            problem = f"the grant is revoked: {bar.reason}; come back with a new token"
            raise Denied(f"{problem} in {left:.0f} s", code="revoked", retry_after=left)
        claim, then = (
            ("iat", bar.time / 1000) if "iat" in token.claims else ("exp", bar.token_expires_at)
        )
        if float(token.claims[claim]) <= then + LEEWAY_SECONDS:
            problem = "the token is from before a revocation"
            raise Denied(problem, code="token_revoked")

    async def _check_room(self, token: Verified, provider: str, id_: str) -> None:
        """So that a gateway cannot use up the instances that the agent's workloads need."""
        agent = token.trust.agent
        held = await find_instance(self._control.store, agent, id_)
        if held and held.is_live(time.time()):
            return

        def is_full(live: list[Instance]) -> bool:
            return (
                len(live) >= _MOST_OF_AN_AGENT
                or sum(each.only_provider == provider for each in live) >= _MOST_OF_A_PROVIDER
                or sum(bearer_of(each) == _bearer(token, provider) for each in live)
                >= _MOST_OF_A_SUBJECT
            )

        if not is_full(live := await self._held_by_gateways(agent)):
            return
        async with self._reclaiming[agent]:
            if self._reclaims.take(agent):
                await asyncio.gather(*map(self._lapse_if_gone, live))
                await asyncio.sleep(MAX_STALE_SECONDS)
        if is_full(await self._held_by_gateways(agent)):
            problem = f"gateways hold as many instances of {agent} as they may, until one leaves"
            raise Unavailable(problem, code="too_many_instances", retry_after=10)

    async def _held_by_gateways(self, agent: str) -> list[Instance]:
        return [each for each in await self._control.census.live(agent) if each.only_provider]

    async def _lapse_if_gone(self, instance: Instance) -> None:
        """A gateway that was killed cannot say so, but NATS knows that nobody listens for it.

        This is no order: one that was only reconnecting is admitted again. Its NATS user is not
        ended, as that list is short, and the user reaches no more than the gateway's own does.
        """
        now = int(time.time())
        if now < instance.joined_at + _CONNECTING_SECONDS:
            return
        try:
            await self._bus.request(presence_of(instance.address), b"", _PING_SECONDS)
        except nats.errors.NoRespondersError:
            await self._control.store.edit(
                INSTANCES,
                instance_key(instance.agent, instance.id),
                Instance,
                lambda held: replace(instance, expires_at=now) if held == instance else held,
            )
        except (OSError, nats.errors.Error):
            return


def _bearer(token: Verified, provider: str) -> Bearer:
    return token.issuer, token.subject, provider


def _too_often() -> Unavailable:
    return Unavailable("this gateway asks the controller too often", code="rate_limited")
