"""Trade a platform's token for an instance's credentials, and renew them before they expire.

The instance's two keys are made here, are never written down, and stay the same through renewals,
so its grants stay its own.
"""

import asyncio
import contextlib
import logging
import os
import random
import re
import secrets
import ssl
import time
from pathlib import Path
from typing import Final, NamedTuple, Self

import msgspec
import nkeys
from msgspec.structs import replace

from capneg._client.retry import NoAnswer, with_retries
from capneg._client.upkeep import Upkeep
from capneg._messages import printable
from capneg._nats import claims_of
from capneg._readers import VARIABLE, read_text
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.encoding import UNREADABLE, decode_stored, encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.joining import Join, statement
from capneg_schemas.signing import PrivateKey, to_base64

_RENEWAL_POINT: Final = (0.3, 0.5)
"""The share of their life after which credentials are renewed. The rest is for an outage."""
_LOOK_SECONDS: Final = 0.5
_LONGEST_PAUSE: Final = 5.0
_ATTEMPT_SECONDS: Final = 10.0
_FIRST_SECONDS: Final = 7.0
"""Longer than the controller keeps a join waiting for its turn, so that its refusal is heard."""
_DOUBT_SECONDS: Final = 10
"""Between the renewals that replies by an unknown key set off."""

_File = str | os.PathLike[str]

_log = logging.getLogger("capneg")


class _Problem(msgspec.Struct):
    code: str
    message: str


class _Refusal(msgspec.Struct):
    error: _Problem


class JoinSettings(NamedTuple):
    """`ca` is the join route's authority as PEM. `nats_url` replaces the one that it names."""

    url: str
    token_file: Path
    ca: str | None
    nats_url: str | None

    @classmethod
    def of(
        cls, url: str | None, token_file: _File | None, ca: _File | None, nats_url: str | None
    ) -> Self:
        """What is None is taken from the environment."""
        from capneg._urls import check_way_for_credentials, parse_secure_url, proxy_for

        url = os.environ.get("CAPNEG_JOIN") if url is None else url
        token_file = os.environ.get("CAPNEG_TOKEN_FILE") if token_file is None else token_file
        if not (url and token_file):
            problem = "joining needs a URL (--join, CAPNEG_JOIN) and a token's file"
            raise InvalidInput(f"{problem} (--token-file, CAPNEG_TOKEN_FILE)", code="usage")
        parsed = parse_secure_url(url, "join")
        check_way_for_credentials(parsed, proxy_for(parsed))
        if os.fspath(token_file).startswith("eyJ"):
            raise InvalidInput("takes a file's path, and not the token", field="token_file")
        ca = ca or os.environ.get("CAPNEG_JOIN_CA")
        return cls(url, Path(token_file).absolute(), _read_authority(ca) if ca else None, nats_url)


def wants_to_join(credentials: _File | None, *arguments: _File | None) -> bool:
    """By `connect`'s arguments for joining or, if it has none of either kind, the environment."""
    if any(each is not None for each in arguments):
        if credentials:
            raise InvalidInput("give credentials or join with a token, not both", code="usage")
        return True
    if credentials or not os.environ.get("CAPNEG_JOIN"):
        return False
    if os.environ.get(VARIABLE):
        raise InvalidInput(f"both CAPNEG_JOIN and {VARIABLE} are set; unset one", code="usage")
    return True


class InstanceKeys:
    """`key` is for messages and grants, and `seed` is the NATS user's."""

    def __init__(self) -> None:
        self.key = PrivateKey.generate()
        self.seed: str = nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER).decode()

    def request(self, token: str) -> Join:
        user = nkeys.from_seed(bytearray(self.seed.encode()))
        named = token, self.key.public.text, user.public_key.decode()
        proofs = (to_base64(each.sign(statement(*named))) for each in (self.key, user))
        return Join(*named, *proofs)


class Joiner:
    """One instance's side of the join route."""

    def __init__(self, settings: JoinSettings) -> None:
        self.settings = settings
        self._keys = InstanceKeys()
        self.key = self._keys.key
        self._due = self._end = 0.0, 0.0
        """By two clocks: the monotonic one stops while the machine sleeps, and the other is set."""

    @property
    def is_due(self) -> bool:
        return _left(self._due) <= 0

    async def join(self, timeout: float) -> AgentCredentials:
        return await with_retries(self._attempt, timeout, first_seconds=_FIRST_SECONDS)

    async def keep_renewing(self, upkeep: Upkeep) -> None:
        """It goes on after a refusal, as the token may be replaced, or trusted again."""
        identity, failure, pause, doubted_at = upkeep.channel.identity, None, 0.0, float("-inf")
        while True:
            await asyncio.sleep(pause or _LOOK_SECONDS)
            if identity.is_doubted and time.monotonic() > doubted_at + _DOUBT_SECONDS:
                doubted_at = time.monotonic()
            elif not (failure or self.is_due):
                continue
            try:
                identity.renew(await self._attempt(_ATTEMPT_SECONDS))
            except Error as error:
                if error.code != failure:
                    _log.warning("%s cannot renew its credentials: %s", upkeep.channel.name, error)
                # Slowly while there is time, and not so slowly that a last chance is missed.
                longest = min(abs(_left(self._end)) / 10 + _LOOK_SECONDS, _LONGEST_PAUSE)
                failure, pause = error.code, longest * random.uniform(0.5, 1)
            else:
                if failure:
                    _log.info("%s has renewed its credentials", upkeep.channel.name)
                failure, pause = None, 0

    async def _attempt(self, seconds: float) -> AgentCredentials:
        began = time.monotonic(), time.time()
        try:
            async with asyncio.timeout(seconds):
                found = await self._post(self._request())
        except TimeoutError:
            raise NoAnswer("the join route did not answer in time", code="timeout") from None
        # By the controller's clock alone, as this machine's may differ.
        claims = claims_of(found.bus.jwt)
        life = claims["exp"] - claims["iat"]
        wait = life * random.uniform(*_RENEWAL_POINT)
        self._due, self._end = ((began[0] + span, began[1] + span) for span in (wait, life))
        bus = replace(found.bus, seed=self._keys.seed, url=self.settings.nats_url or found.bus.url)
        return replace(found, bus=bus)

    def _request(self) -> Join:
        text, source = read_text(self.settings.token_file)
        if not (token := text.strip()):
            # As it may be for a moment, while it is rewritten.
            raise Unavailable(f"{source} is empty, and should hold a token", code="no_token")
        if not re.fullmatch(r"[\w=-]+\.[\w=-]+\.[\w=-]*", token, re.ASCII):
            problem = "must hold only a JWT, with no quotes, JSON or `Bearer` around it"
            raise InvalidInput(problem, source=source, code="bad_token")
        return self._keys.request(token)

    async def _post(self, request: Join) -> AgentCredentials:
        # Only here, so that an enrolled agent starts without the HTTP client.
        from capneg._upstream import HttpClient, for_operator

        async with contextlib.aclosing(
            HttpClient(self.settings.url, ca=self.settings.ca)
        ) as client:
            with for_operator(source := f"the join route at {client.name}"):
                async with client.open("POST", {}, encode(request), is_repeatable=True) as answer:
                    body = await answer.read()
        if answer.is_success:
            return decode_stored(body, AgentCredentials, source)
        raise _error_of(answer.status, body, source)


def _left(moment: tuple[float, float]) -> float:
    return min(moment[0] - time.monotonic(), moment[1] - time.time())


def _error_of(status: int, body: bytes, source: str) -> Error:
    try:
        said = msgspec.json.decode(body, type=_Refusal).error
        code, problem = said.code, f"{source} refused: {printable(said.message[:500])}"
    except UNREADABLE:
        code, problem = None, f"{source} answered HTTP {status}"
    if status == 429 or status >= 500:
        return Unavailable(problem, code=code)
    return Denied(problem, code=code) if status == 403 else InvalidInput(problem, code=code)


def _read_authority(path: _File) -> str:
    text, source = read_text(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError, TypeError):
        raise InvalidInput("is not a certificate in PEM form", source=source) from None
    return text
