"""NATS users and what each may touch.

A user is a JWT signed by the deployment's account key and carries its own permissions, so a new
agent can connect at once, with no change to the server. The subjects leave the protocol's version
open, because credentials outlive releases.
"""

import base64
import hashlib
import re
import secrets
import time
from typing import Any, Final, Literal

import nkeys

from capneg_schemas.credentials import BusAccess, OperatorCredentials
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import to_base64
from capneg_workers import AGENTS, ARCHIVE_SUBJECT, INBOX, SEGMENT_SUBJECT

Permissions = dict[str, dict[str, list[str]]]

_PREFIXES: Final = {
    "operator": nkeys.PREFIX_BYTE_OPERATOR,
    "account": nkeys.PREFIX_BYTE_ACCOUNT,
    "user": nkeys.PREFIX_BYTE_USER,
}
_UNLIMITED: Final = {"subs": -1, "data": -1, "payload": -1}
_REWRITING_HISTORY: Final = [
    f"$JS.API.STREAM.{action}.>" for action in ("DELETE", "PURGE", "UPDATE", "MSG.DELETE")
]

ANSWERING: Final[Permissions] = {
    "pub": {"allow": ["capneg.*.to.>", "capneg.*.all.>"]},
    "sub": {"allow": ["capneg.*.from.>"]},
}
WORKER_STORE: Final[Permissions] = {
    "pub": {
        "allow": ["$JS.>", "$KV.>", "capneg-store.>"],
        "deny": [*_REWRITING_HISTORY, f"$KV.{AGENTS}.>", f"{SEGMENT_SUBJECT}.>"],
    },
    "sub": {"allow": [f"{INBOX}.>"]},
}
ARCHIVER: Final[Permissions] = {
    "pub": {"allow": ["$JS.>", "$KV.>", "capneg-store.>"], "deny": [f"$KV.{AGENTS}.>"]},
    "sub": {"allow": [f"{INBOX}.>", ARCHIVE_SUBJECT]},
}
OPERATOR: Final[Permissions] = {
    "pub": {"allow": ["$JS.>", "$KV.>", "capneg-store.>"]},
    "sub": {"allow": [f"{INBOX}.>", "capneg.*.all.>"]},
}
CONTROLLER: Final[Permissions] = {
    "pub": {"allow": ["capneg.*.to.>", "capneg.*.to-operator.>"]},
    "sub": {"allow": ["capneg.*.from.*.admit", "capneg.*.from-operator.>"]},
}
"""For answering. It cannot reach JetStream, whatever reply subject a sender names."""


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


def public_key(seed: str) -> str:
    return str(_key_pair(seed).public_key.decode())


def is_account(key: str) -> bool:
    """Whether it is an account's public key, with a checksum that holds."""
    if not re.fullmatch(r"A[A-D][A-Z2-7]{54}", key):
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
) -> BusAccess:
    """With `account`, its seed is one of that account's signing keys. With `seed`, that of an
    existing user, only the JWT is new."""
    seed, issuer = seed or new_seed("user"), {"issuer_account": account} if account else {}
    nats = {"type": "user", **permissions, **_UNLIMITED, **issuer}
    jwt = _jwt(account_seed, public_key(seed), name, nats)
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


def accounts_config(operator_seed: str, system_seed: str, account_seed: str) -> str:
    """The part of a NATS server's configuration that makes it trust this deployment's users."""
    limits = _UNLIMITED | {"conn": -1, "imports": -1, "exports": -1, "wildcards": True}
    jetstream = {"disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1}
    accounts = [(system_seed, "SYS", limits), (account_seed, "capneg", limits | jetstream)]
    lines = [
        f'operator: "{_jwt(operator_seed, public_key(operator_seed), "capneg", {"type": "operator"})}"',
        f"system_account: {public_key(system_seed)}",
        "resolver: MEMORY",
        "resolver_preload: {",
    ]
    for seed, name, allowed in accounts:
        jwt = _jwt(operator_seed, public_key(seed), name, {"type": "account", "limits": allowed})
        lines.append(f'  {public_key(seed)}: "{jwt}"')
    return "\n".join([*lines, "}", ""])


def _key_pair(seed: str) -> Any:
    try:
        return nkeys.from_seed(bytearray(seed.encode()))
    except (nkeys.NkeysError, ValueError, LookupError):
        raise InvalidInput("a NATS key in the credentials is damaged") from None


def _jwt(
    issuer_seed: str, subject: str, name: str, nats: dict[str, Any], expires_at: int | None = None
) -> str:
    claims = {
        "iat": int(time.time()),
        "iss": public_key(issuer_seed),
        "name": name,
        "nats": nats | {"version": 2},
        "sub": subject,
    } | ({"exp": expires_at} if expires_at else {})
    claims["jti"] = base64.b32encode(hashlib.sha256(encode(claims)).digest()).decode().rstrip("=")
    header = {"alg": "ed25519-nkey", "typ": "JWT"}
    signed = f"{to_base64(encode(header))}.{to_base64(encode(claims))}"
    return f"{signed}.{to_base64(_key_pair(issuer_seed).sign(signed.encode()))}"
