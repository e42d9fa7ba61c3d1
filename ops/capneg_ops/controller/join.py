"""The join route, which trades a platform's token for an instance's credentials.

Behind a proxy, strangers and honest workloads have one address. So an address is slowed only in
its refusals, and a valid token counts only against its own subject and key.
"""

import asyncio
import base64
import contextlib
import logging
import math
import re
from collections.abc import AsyncIterator, Hashable
from typing import Final

import msgspec
import nkeys
from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from capneg._gateway import Listener
from capneg._token_bucket import TokenBucket
from capneg_ops.admin.control import Control
from capneg_ops.admin.instances import admit_instance, end_instances
from capneg_ops.admin.trust import find_trust
from capneg_ops.controller.tokens import TokenVerifier, Verified
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.encoding import UNREADABLE, encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.joining import MAX_JOIN_BYTES, Join, statement
from capneg_schemas.signing import PublicKey, to_base64

_BODY_SECONDS: Final = 10
_PENALTY_SECONDS: Final = 1
_MOST_BUCKETS: Final = 50_000
_STATUS_BY_CODE: Final = {"not_found": 404, "too_large": 413, "rate_limited": 429}

_log = logging.getLogger("capneg.controller")


@contextlib.asynccontextmanager
async def serving_join(control: Control, listener: Listener) -> AsyncIterator[None]:
    async with contextlib.aclosing(TokenVerifier(control.store)) as verifier:
        route = _JoinRoute(control, verifier)
        routes = [
            Route("/", route.join, methods=["POST"]),
            Route("/healthz", PlainTextResponse("ok\n")),
            Route("/readyz", route.ready),
        ]
        elsewhere = InvalidInput("to join, POST to the join URL itself", code="not_found")
        listener.error_body = _error_body
        async with listener.routing(routes, _refusal(elsewhere)):
            yield


class Rates:
    """A token bucket for each of the keys that were used last."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._rate = per_second, burst
        self.buckets: LRUCache[Hashable, TokenBucket] = LRUCache(_MOST_BUCKETS)

    def take(self, key: Hashable) -> bool:
        return self.buckets.setdefault(key, TokenBucket(*self._rate)).take()


class _JoinRoute:
    def __init__(self, control: Control, verifier: TokenVerifier) -> None:
        self._control = control
        self._verifier = verifier
        self._refusals = Rates(10, 100)
        self._new_keys = Rates(20, 1000)
        self._renewals = Rates(2, 20)
        self._log_lines = TokenBucket(10, 200)

    async def join(self, request: Request) -> Response:
        address = request.client.host if request.client else ""
        try:
            asked = await _read(request)
            credentials = await self._admit(asked, await self._verifier.verify(asked.token))
        except Error as error:
            if not self._refusals.take(address):
                await asyncio.sleep(_PENALTY_SECONDS)
            elif self._log_lines.take():
                _log.warning("refused a join from %s (%s): %s", address, error.code, error)
            return _refusal(error)
        return Response(encode(credentials), 200, {"cache-control": "no-store"}, "application/json")

    async def ready(self, _: Request) -> Response:
        try:
            await self._verifier.entries()
        except Unavailable as error:
            return PlainTextResponse(f"{error}\n", 503)
        return PlainTextResponse("ok\n")

    async def _admit(self, asked: Join, token: Verified) -> AgentCredentials:
        entry = token.trust
        workload = entry.name, token.subject
        instance = *workload, asked.public_key
        # A pod that keeps restarting must not use up the renewals of those beside it.
        is_known = instance in self._renewals.buckets
        if not ((is_known or self._new_keys.take(workload)) and self._renewals.take(instance)):
            raise Unavailable("this workload joins too often", code="rate_limited")
        credentials = await admit_verified(self._control, asked, token)
        if not is_known:
            who = f"{entry.agent}'s instance {credentials.instance}"
            _log.info("%s is %r, by the trust entry %s", who, token.subject, entry.name)
        return credentials


async def admit_verified(
    control: Control, asked: Join, token: Verified, only_provider: str | None = None
) -> AgentCredentials:
    """Admit the instance under the token's trust entry, unless that is removed meanwhile."""
    entry = token.trust
    credentials = await admit_instance(
        control,
        entry.agent,
        asked.public_key,
        asked.nats_user,
        trust=entry.name,
        issuer=token.issuer,
        subject=token.subject,
        expires_at=token.expires_at,
        only_provider=only_provider,
        token_expires_at=int(token.claims["exp"]) if only_provider else 0,
    )
    # The removal may have ended the entry's instances without this one.
    if await find_trust(control.store, entry.name) is None:
        await end_instances(control, entry.agent, trust=entry.name)
        raise Denied("the token's issuer is not trusted", code="untrusted_issuer")
    return credentials


async def _read(request: Request) -> Join:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_JOIN_BYTES:
                    problem = f"the body is larger than {MAX_JOIN_BYTES >> 10} KiB"
                    raise InvalidInput(problem, code="too_large")
        asked = msgspec.json.decode(body, type=Join)
    except TimeoutError:
        raise InvalidInput(f"the body did not arrive within {_BODY_SECONDS} s") from None
    except UNREADABLE as error:
        raise InvalidInput(f"the body is not a request to join: {error}") from None
    check_proofs(asked)
    return asked


def check_proofs(asked: Join) -> None:
    try:
        key = PublicKey(asked.public_key)
    except ValueError:
        raise InvalidInput("is not an Ed25519 key in base64url", field="public_key") from None
    user = _user_key(asked.nats_user)
    if user.text == key.text:
        # A NATS user's key signs whatever a server asks it to.
        raise InvalidInput("must be another key than public_key", field="nats_user")
    signed = statement(asked.token, asked.public_key, asked.nats_user)
    for field, holder in (("key_proof", key), ("nats_proof", user)):
        if not holder.verifies(signed, getattr(asked, field).encode()):
            raise Denied(f"{field} is not that key's signature", code="bad_proof")


def _user_key(text: str) -> PublicKey:
    """An NKey is a prefix, an Ed25519 key and a checksum, in base32."""
    if re.fullmatch(r"U[A-D][A-Z2-7]{54}", text):
        raw = base64.b32decode(text)
        if nkeys.crc16_checksum(raw[:-2]) == raw[-2:]:
            return PublicKey(to_base64(raw[1:-2]))
    raise InvalidInput("is not the public key of a NATS user", field="nats_user")


def _error_body(error: Error) -> object:
    return {"error": {"code": error.code, "message": str(error)}}


def _refusal(error: Error) -> Response:
    status, headers = 403 if isinstance(error, Denied) else 400, {}
    if isinstance(error, Unavailable):
        status, headers = 503, {"retry-after": str(math.ceil(error.retry_after))}
    status = _STATUS_BY_CODE.get(error.code, status)
    return Response(encode(_error_body(error)), status, headers, "application/json")
