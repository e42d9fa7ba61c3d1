"""Make a named operator's credentials, and the record that the store keeps of them."""

import contextlib
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.orders import Signer
from capneg_ops.audit.keys import keys_of
from capneg_schemas.credentials import BusAccess, NamedOperator, OperatorCredentials, RelayedUser
from capneg_schemas.errors import InvalidInput
from capneg_schemas.operators import OperatorRecord, Role
from capneg_schemas.signing import PrivateKey, from_base64


def new_operator(root: OperatorCredentials, name: str, url: str) -> OperatorCredentials:
    """They hold no role, and are good for nothing until the store has their record."""
    seed, audit = nats_auth.new_seed("user"), keys_of(root)
    user = nats_auth.public_key(seed)
    # NATS checks no reply or deliver subject, so any part of JetStream's API would let it write.
    permissions = {
        "pub": {"allow": [f"capneg.*.from-operator.{name}.{user}.>"]},
        "sub": {"allow": [f"capneg.*.to-operator.{name}.{user}.>"]},
    }
    jwt = nats_auth.user_jwt(root, f"operator {name}", user, permissions)
    key = PrivateKey.generate()
    named = NamedOperator(name, key.seed, int(time.time()), audit.seals, audit.archivers)
    access = BusAccess(url, jwt, seed, root.store.ca, RelayedUser(name, user))
    return OperatorCredentials("", access, root.broker, agent_url=root.agent_url, named=named)


def write_dashboard_operator(
    root: OperatorCredentials, path: Path, rotated: Path
) -> OperatorRecord:
    """A responder is the least that the dashboard's own token needs. Good credentials are kept,
    or give way to those that `operator rotate` has left at `rotated`."""

    def settings(each: OperatorCredentials) -> tuple[object, ...]:
        signer = msgspec.json.decode(from_base64(each.store.jwt.split(".")[1]))["iss"]
        return each.named and each.named.name, each.store.url, each.store.ca, each.broker, signer

    credentials = new_operator(root, "dashboard", root.store.url)
    with contextlib.suppress(InvalidInput):
        held = read_credentials(rotated if rotated.exists() else path, OperatorCredentials)
        # A rotation names NATS as agents reach it.
        held = replace(held, store=replace(held.store, url=root.store.url))
        if settings(held) == settings(credentials):
            credentials = held
    write_json(path, credentials)
    rotated.unlink(missing_ok=True)
    return record_of(credentials, "responder")


def signer_of(credentials: OperatorCredentials) -> Signer:
    named = _named(credentials)
    return Signer(named.name, PrivateKey(named.private_key))


def record_of(credentials: OperatorCredentials, role: Role) -> OperatorRecord:
    signer = signer_of(credentials)
    return OperatorRecord(
        name=signer.operator,
        role=role,
        key=signer.key.public.text,
        token_key=signer.token_key.public.text,
        nats_user=nats_auth.public_key(credentials.store.seed),
        issued_at=_named(credentials).issued_at,
    )


def _named(credentials: OperatorCredentials) -> NamedOperator:
    if credentials.named is None:
        raise InvalidInput("these are root's credentials; give a named operator's with --creds")
    return credentials.named
