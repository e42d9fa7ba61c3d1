"""The keys that the audit is verified with.

No key is trusted for being in the store, since whoever could rewrite the records could add a key
too. The operator's seal, a key that workers do not have, vouches for the broker's former keys, for
each change and for each export.
"""

import hmac
import os
import time
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from capneg._readers import parse_json_file, read_text
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import PrivateKey, PublicKey, body_of, to_base64
from capneg_workers import CONFIG, Store

_HISTORY: Final = "key-history"
_HANDOVER_SECONDS: Final = 120
"""The change that replaces a seal is itself ended under the old one, and clocks differ."""


class KnownKey(Struct, frozen=True):
    key: str
    retired_at: int | None = None

    def __post_init__(self) -> None:
        PublicKey(self.key)


class AuditKeys(Stored, frozen=True):
    """The public keys that verification needs, as `capneg audit keys` prints them."""

    broker: tuple[KnownKey, ...]
    seals: tuple[str, ...] = ()
    archivers: tuple[str, ...] = ()
    """These seal segments, and vouch for nothing else."""
    former_seals: tuple[KnownKey, ...] = ()
    """They may have been stolen, so they vouch for no key, and for nothing after their time."""

    def __post_init__(self) -> None:
        for key in (*self.seals, *self.archivers):
            PublicKey(key)

    def __or__(self, other: "AuditKeys") -> "AuditKeys":
        former = _earliest_ends((*self.former_seals, *other.former_seals))
        replaced = {each.key for each in former}
        return AuditKeys(
            _earliest_ends((*self.broker, *other.broker)),
            tuple(key for key in dict.fromkeys((*self.seals, *other.seals)) if key not in replaced),
            tuple(dict.fromkeys((*self.archivers, *other.archivers))),
            former,
        )

    def seals_at(self, second: float) -> tuple[str, ...]:
        """Those that were the operator's at that time, or became it later."""
        ends = (
            (each.key, (each.retired_at or 0) + _HANDOVER_SECONDS) for each in self.former_seals
        )
        return (*self.seals, *(key for key, end in ends if second <= end))

    def with_history(self, frame: str | None) -> "AuditKeys":
        """Add the keys of a stored history, if one of these seals has signed it."""
        data = (frame or "").encode()
        if any(PublicKey(seal).has_signed("keys", data) for seal in self.seals):
            return self | decode_stored(body_of(data), AuditKeys, "the history of keys")
        return self


def _earliest_ends(keys: Iterable[KnownKey]) -> tuple[KnownKey, ...]:
    ends: dict[str, int | None] = {}
    for each in keys:
        ends[each.key] = min(filter(None, (each.retired_at, ends.get(each.key))), default=None)
    return tuple(KnownKey(*pair) for pair in ends.items())


class _SealedHistory(Stored, frozen=True):
    frame: str


def seal_of(operator: OperatorCredentials) -> PrivateKey:
    operator.require_root("the audit's seal")
    seed = hmac.digest(operator.account_key.encode(), b"capneg.v1.audit-seal", "sha256")
    return PrivateKey(to_base64(seed))


def archiver_seal_of(operator: OperatorCredentials) -> PrivateKey:
    return PrivateKey(
        to_base64(seal_of(operator).derive_secret(f"archiver{operator.archiver_salt}"))
    )


def keys_of(operator: OperatorCredentials) -> AuditKeys:
    if named := operator.named:
        return AuditKeys(tuple(map(KnownKey, operator.broker.keys)), named.seals, named.archivers)
    seal, archiver = seal_of(operator).public.text, archiver_seal_of(operator).public.text
    return AuditKeys(tuple(map(KnownKey, operator.broker.keys)), (seal,), (archiver,))


async def read_history(store: Store) -> str | None:
    sealed, _ = await store.load(CONFIG, _HISTORY, _SealedHistory)
    return sealed.frame if sealed else None


async def known_keys(store: Store, operator: OperatorCredentials) -> AuditKeys:
    """The keys in the credentials, and the earlier ones that their seal vouches for."""
    return keys_of(operator).with_history(await read_history(store))


async def extend_history(
    store: Store, operator: OperatorCredentials, keys: Iterable[KnownKey]
) -> None:
    added = keys_of(operator) | AuditKeys(tuple(keys))

    def extended(held: _SealedHistory | None) -> _SealedHistory:
        known = added.with_history(held.frame if held else None)
        return _SealedHistory(seal_of(operator).frame("keys", known).decode())

    await store.edit(CONFIG, _HISTORY, _SealedHistory, extended)


async def replace_seal(store: Store, old: AuditKeys, new: OperatorCredentials) -> None:
    """Put the history under the new seal. The old one goes on verifying what it has signed.

    Only `new` can read the history afterwards, so it must be on disk first. It can be repeated.
    """
    own, now = keys_of(new), int(time.time())

    def handed_over(held: _SealedHistory | None) -> _SealedHistory:
        known = (old | own).with_history(held.frame if held else None)
        # A thief could have added keys under the old seal: none that `new` lacks stays in use.
        retired = AuditKeys(
            tuple(KnownKey(k.key, now) for k in known.broker if k.key not in new.broker.keys),
            former_seals=tuple(KnownKey(key, now) for key in known.seals if key not in own.seals),
        )
        return _SealedHistory(seal_of(new).frame("keys", known | retired).decode())

    await store.edit(CONFIG, _HISTORY, _SealedHistory, handed_over)


def read_keys(path: str | os.PathLike[str]) -> AuditKeys:
    """From `capneg audit keys`, or a JWKS, which has no seal."""
    text, source = read_text(path)
    data = parse_json_file(text, source)
    if isinstance(data, dict) and "format" in data:
        return decode_stored(text, AuditKeys, source)
    try:
        keys = tuple(KnownKey(key["x"]) for key in data["keys"] if key.get("crv") == "Ed25519")
    except (AttributeError, LookupError, TypeError, ValueError):
        keys = ()
    if not keys:
        problem = "is neither from `capneg audit keys` nor a JWKS with an Ed25519 key"
        raise InvalidInput(problem, source=source)
    return AuditKeys(keys)
