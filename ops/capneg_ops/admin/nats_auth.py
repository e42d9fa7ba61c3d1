"""NATS users and what each may touch.

A user is a JWT signed by the deployment's account key and carries its own permissions, so a new
agent can connect at once, with no change to the server. The subjects leave the protocol's version
open, because credentials outlive releases.
"""

import base64
import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any, Final, Literal

import nkeys

from capneg_schemas.credentials import AccountAuthority, BusAccess, OperatorCredentials
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import from_base64, to_base64
from capneg_workers import (
    ACCESS,
    AGENTS,
    ARCHIVE_SUBJECT,
    CALLS,
    CHANGE_SUBJECT,
    CHANGES,
    CONFIG,
    DECISIONS,
    DOCUMENTS,
    INBOX,
    INSTANCES,
    NOTICES,
    REVOCATIONS,
    SEGMENT_SUBJECT,
    SEGMENTS,
    STATUS,
    WORKERS_BUCKETS,
    stream_of,
)

Permissions = dict[str, dict[str, list[str]]]

_PREFIXES: Final = {
    "operator": nkeys.PREFIX_BYTE_OPERATOR,
    "account": nkeys.PREFIX_BYTE_ACCOUNT,
    "user": nkeys.PREFIX_BYTE_USER,
}
_UNLIMITED: Final = {"subs": -1, "data": -1, "payload": -1}
_ACCOUNT_LIMITS: Final = _UNLIMITED | {"conn": -1, "imports": -1, "exports": -1, "wildcards": True}
GENERATION: Final = 2**32
"""Of two JWTs of an account, NATS keeps the one with the later date. So that date is no clock's: it
is this times the generation of the signing keys, plus one for each push."""

OPERATORS_BUCKETS: Final = (AGENTS, INSTANCES, ACCESS, CONFIG)

_WITNESSING: Final = [
    *(f"$JS.API.{call}" for call in ("STREAM.NAMES", "STREAM.INFO.*", "STREAM.MSG.GET.*")),
    *("$JS.API.CONSUMER.>", "$JS.ACK.>", f"$KV.{CONFIG}.epochs", f"$KV.{CONFIG}.budget-gaps"),
    # No wildcard matches only the decisions' partitions, and NATS takes no JWT that lists them all.
    "capneg-store.>",
]
"""Nothing here makes or changes a stream, which could republish any message on any subject."""
_AMONG_SERVICES: Final = [f"{INBOX}.{topic}.>" for topic in ("clocks", "vouch")]
"""A service's own inbox comes before these, where `open_store` looks for it."""
_NOT_FOR_SERVICES: Final = [
    f"{CHANGE_SUBJECT}.>",
    *(
        f"$JS.API.CONSUMER.{call}.{stream}{tail}"
        for stream in (stream_of(ACCESS), CHANGES)
        for call, tail in (("*", ""), ("*", ".>"), ("*.*", ".>"))
    ),
]

ANSWERING: Final[Permissions] = {
    "pub": {"allow": ["capneg.*.to.>", "capneg.*.all.>"]},
    "sub": {"allow": ["capneg.*.from.>"]},
}
WORKER_STORE: Final[Permissions] = {
    "pub": {
        "allow": [*_WITNESSING, *(f"$KV.{bucket}.>" for bucket in WORKERS_BUCKETS)],
        "deny": [*_NOT_FOR_SERVICES, f"{SEGMENT_SUBJECT}.>"],
    },
    "sub": {"allow": [f"{INBOX}.worker.>", *_AMONG_SERVICES]},
}
ARCHIVER: Final[Permissions] = {
    "pub": {
        "allow": [
            *_WITNESSING,
            *(f"$KV.{bucket}.>" for bucket in (DOCUMENTS, STATUS)),
            *(f"$JS.API.STREAM.MSG.DELETE.{stream}" for stream in (REVOCATIONS, SEGMENTS)),
            "$JS.API.STREAM.PURGE.*",
        ],
        "deny": [
            *_NOT_FOR_SERVICES,
            *(f"$JS.API.STREAM.PURGE.{stream_of(bucket)}" for bucket in OPERATORS_BUCKETS),
            f"$JS.API.STREAM.PURGE.{CHANGES}",
        ],
    },
    "sub": {"allow": [f"{INBOX}.archiver.>", *_AMONG_SERVICES, ARCHIVE_SUBJECT]},
}
_REMAKING: Final = [
    *(
        f"$JS.API.STREAM.{call}.{log}"
        for log in (DECISIONS, CALLS)
        for call in ("CREATE", "DELETE")
    ),
    *(
        f"$JS.API.STREAM.UPDATE.{stream}"
        for stream in (DECISIONS, CALLS, REVOCATIONS, NOTICES, stream_of(DOCUMENTS))
    ),
]
REMAKING_ARCHIVER: Final[Permissions] = ARCHIVER | {
    "pub": ARCHIVER["pub"] | {"allow": [*ARCHIVER["pub"]["allow"], *_REMAKING]}
}
"""For a store of format 1, whose logs it has to make anew."""
OPERATOR: Final[Permissions] = {
    "pub": {"allow": ["$JS.>", "$KV.>", "capneg-store.>"]},
    "sub": {"allow": [f"{INBOX}.>", "capneg.*.all.>"]},
}
CONTROLLER: Final[Permissions] = {
    "pub": {"allow": ["capneg.*.to.>", "capneg.*.to-operator.>"]},
    "sub": {
        "allow": ["capneg.*.from.*.admit", "capneg.*.from-operator.>", "capneg-controller-inbox.>"]
    },
}
"""For answering. It cannot reach JetStream, whatever reply subject a sender names."""
SYSTEM: Final[Permissions] = {
    "pub": {
        "allow": [
            "$SYS.REQ.SERVER.PING",
            "$SYS.REQ.ACCOUNT.*.INFO",
            "$SYS.REQ.ACCOUNT.*.CLAIMS.UPDATE",
        ]
    },
    "sub": {"allow": [f"{INBOX}.>"]},
}


def agent_permissions(name: str) -> Permissions:
    """Every agent hears `all`, whatever the policy, so only public facts may ever go there.

    The subject of a call names its receiver and then its sender.
    """
    return {
        "pub": {"allow": [f"capneg.*.from.{name}.>", f"capneg.*.call.*.{name}.>"]},
        "sub": {"allow": [f"capneg.*.to.{name}.>", "capneg.*.all.>", f"capneg.*.call.{name}.>"]},
    }


def new_seed(role: Literal["operator", "account", "user"]) -> str:
    return str(nkeys.encode_seed(secrets.token_bytes(32), _PREFIXES[role]).decode())


def derived_seed(role: Literal["operator", "account", "user"], secret: str, purpose: str) -> str:
    raw = hmac.digest(secret.encode(), f"capneg.v1.nats {purpose}".encode(), "sha256")
    return str(nkeys.encode_seed(raw, _PREFIXES[role]).decode())


def public_key(seed: str) -> str:
    return str(_key_pair(seed).public_key.decode())


def is_account(key: str) -> bool:
    """Whether it is an account's public key, with a checksum that holds."""
    return _is_key("A", key)


def is_user(key: str) -> bool:
    return _is_key("U", key)


def _is_key(letter: str, key: str) -> bool:
    if not re.fullmatch(letter + r"[A-D][A-Z2-7]{54}", key):
        return False
    raw = base64.b32decode(key)
    return bool(nkeys.crc16(raw[:-2]) == int.from_bytes(raw[-2:], "little"))


def new_user(
    account_seed: str,
    name: str,
    permissions: Permissions,
    url: str,
    ca: str | None,
    account: str | None = None,
    seed: str | None = None,
    issued_at: int | None = None,
) -> BusAccess:
    """With `account`, its seed is one of that account's signing keys. With `seed`, that of an
    existing user, only the JWT is new."""
    seed, issuer = seed or new_seed("user"), {"issuer_account": account} if account else {}
    nats = {"type": "user", **permissions, **_UNLIMITED, **issuer}
    jwt = _jwt(account_seed, public_key(seed), name, nats, issued_at=issued_at)
    return BusAccess(url, jwt, seed, ca)


def user_jwt(
    operator: OperatorCredentials,
    name: str,
    user: str,
    permissions: Permissions,
    expires_at: int | None = None,
) -> str:
    """For a user of which only the public key is known."""
    issuer = {"issuer_account": operator.account} if operator.account else {}
    nats = {"type": "user", **permissions, **_UNLIMITED, **issuer}
    return _jwt(operator.account_key, user, name, nats, expires_at)


def account_jwt(authority: AccountAuthority, revocations: Mapping[str, int], issued_at: int) -> str:
    """NATS refuses each revoked user's JWTs that were issued up to that Unix second."""
    jetstream = {"disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1}
    nats = {
        "type": "account",
        "limits": _ACCOUNT_LIMITS | jetstream,
        "signing_keys": authority.signing_keys,
        "revocations": dict(revocations),
    }
    return _jwt(authority.key, authority.account, "capneg", nats, issued_at=issued_at)


def accounts_config(
    authority: AccountAuthority, system_seed: str, system_signer: str | None, resolver_dir: str
) -> str:
    """The part of a NATS server's configuration that makes it trust this deployment's users.

    With `system_signer`, NATS trusts signing keys alone, and no account's own key.

    The accounts here are the first of their generation, so those that a controller has pushed to
    the resolver's folder stay in force at a restart. That folder is named after the key that signs
    them, as a thief of that key could leave an account there that is dated far ahead.
    """
    signer, system = public_key(authority.key), public_key(system_seed)
    since = authority.generation * GENERATION
    identity, operator = authority.key, dict[str, Any](type="operator")
    system_claims: dict[str, Any] = {"type": "account", "limits": _ACCOUNT_LIMITS}
    if system_signer:
        identity = derived_seed("operator", system_seed, "identity")
        operator |= {"signing_keys": [signer], "strict_signing_key_usage": True}
        system_claims["signing_keys"] = [public_key(system_signer)]
    folder = json.dumps(f"{resolver_dir}/{signer[:16]}", ensure_ascii=False)
    lines = [
        f'operator: "{_jwt(identity, public_key(identity), "capneg", operator, issued_at=1)}"',
        f"system_account: {system}",
        f"resolver: {{ type: full, dir: {folder} }}",
        "resolver_preload: {",
        f'  {system}: "{_jwt(authority.key, system, "SYS", system_claims, issued_at=since)}"',
        f'  {authority.account}: "{account_jwt(authority, {}, since)}"',
    ]
    return "\n".join([*lines, "}", ""])


def claims_of(jwt: str) -> dict[str, Any]:
    """The signature is not checked."""
    claims: dict[str, Any] = json.loads(from_base64(jwt.split(".")[1]))
    return claims


def _key_pair(seed: str) -> Any:
    try:
        return nkeys.from_seed(bytearray(seed.encode()))
    except (nkeys.NkeysError, ValueError, LookupError):
        raise InvalidInput("a NATS key in the credentials is damaged") from None


def _jwt(
    issuer_seed: str,
    subject: str,
    name: str,
    nats: dict[str, Any],
    expires_at: int | None = None,
    issued_at: int | None = None,
) -> str:
    claims = {
        "iat": issued_at or int(time.time()),
        "iss": public_key(issuer_seed),
        "name": name,
        "nats": nats | {"version": 2},
        "sub": subject,
    } | ({"exp": expires_at} if expires_at else {})
    claims["jti"] = base64.b32encode(hashlib.sha256(encode(claims)).digest()).decode().rstrip("=")
    header = {"alg": "ed25519-nkey", "typ": "JWT"}
    signed = f"{to_base64(encode(header))}.{to_base64(encode(claims))}"
    return f"{signed}.{to_base64(_key_pair(issuer_seed).sign(signed.encode()))}"
