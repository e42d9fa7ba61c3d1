"""The broker's private keys, and which of them the operator has put in use."""

import contextlib
import hmac
import logging
import math
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Final

from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import BrokerKey, BrokerKeys
from capneg_schemas.signing import MacKeys, PrivateKey, PublicKey
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CONFIG

KEYS: Final = "keys"

_MAC_SIZE: Final = 32
_MOST_MAC_KEYS: Final = 1 << 15
"""About 15 MB. One that was dropped is derived again."""

_log = logging.getLogger("capneg.worker")


class Keyring:
    def __init__(
        self, credentials: WorkerCredentials, reread: Callable[[], WorkerCredentials]
    ) -> None:
        self._reread = reread
        self._held: dict[str, PrivateKey] = {}
        self._take(credentials)
        self.identity = next(iter(self._held.values()))
        """Signs replies. It is the oldest key in use, which every agent trusts."""
        self._retired = self.identity, -math.inf
        """The identity before, and when it was replaced."""
        self._in_use: tuple[BrokerKey, ...] = (BrokerKey(self.identity.public.text, 0),)
        self.public = [self.identity.public]
        self._usable = [self.identity]
        """Those in use that it holds, the oldest first."""

    async def refresh(self, store: Store) -> None:
        stored, _ = await store.load(CONFIG, KEYS, BrokerKeys)
        if stored is None:
            return
        if lacking := [entry for entry in stored.keys if entry.key not in self._held]:
            with contextlib.suppress(InvalidInput):
                self._take(self._reread())
        if stored.keys != self._in_use and any(entry.key not in self._held for entry in lacking):
            _log.warning("the broker has a new key: give this worker the new worker.creds")
        self._in_use = stored.keys
        self.public = [PublicKey(entry.key) for entry in stored.keys]
        held = (self._held.get(entry.key) for entry in stored.keys)
        self._usable = list(filter(None, held))
        identity = next(iter(self._usable), self.identity)
        if identity.public.text != self.identity.public.text:
            self._retired = self.identity, time.monotonic()
        self.identity = identity

    def mac_keys_of(self, frame: bytes, agent: PublicKey) -> MacKeys | None:
        """Those that made the message's MAC, if they are of `agent` and a key that is in use."""
        for key in reversed(self._usable):
            if (shared := _mac_keys(key, agent.text)) and shared.message.has_made(frame):
                return shared
        return None

    def signer(self) -> PrivateKey:
        """The newest key that is past its `signs_from`, by when every guard has learnt it."""
        for entry in reversed(self._in_use):
            if entry.signs_from <= time.time() and entry.key in self._held:
                return self._held[entry.key]
        raise Unavailable("this worker holds none of the broker's keys", code="internal")

    def by_kid(self, kid: str) -> PrivateKey | None:
        for key in self.public:
            if key.thumbprint == kid:
                return self._held.get(key.text)
        return None

    def sealer_named(self, kid: str, grace: float) -> PrivateKey | None:
        """A key in use, or the identity that was retired within so many seconds."""
        if kid == self.identity.public.thumbprint:
            return self.identity
        retired, since = self._retired
        is_in_grace = kid == retired.public.thumbprint and time.monotonic() < since + grace
        return retired if is_in_grace else self.by_kid(kid)

    def seal(self, redis_key: str, data: bytes) -> bytes:
        """Prefix a MAC, so that a writer to Redis can neither forge the data nor change its key."""
        return (
            hmac.digest(_secret_of(self.identity), redis_key.encode() + b"\n" + data, "sha256")
            + data
        )

    def unseal(self, redis_key: str, sealed: object) -> bytes | None:
        if not isinstance(sealed, bytes):
            return None
        data = sealed[_MAC_SIZE:]
        return data if hmac.compare_digest(sealed, self.seal(redis_key, data)) else None

    def _take(self, credentials: WorkerCredentials) -> None:
        for key in map(PrivateKey, (credentials.signing_key, *credentials.later_keys)):
            self._held.setdefault(key.public.text, key)


@lru_cache(maxsize=_MOST_MAC_KEYS)
def _mac_keys(broker: PrivateKey, agent: str) -> MacKeys | None:
    return broker.mac_keys("broker", PublicKey(agent))


@lru_cache(maxsize=1)
def _secret_of(key: PrivateKey) -> bytes:
    return key.derive_secret("cache")
