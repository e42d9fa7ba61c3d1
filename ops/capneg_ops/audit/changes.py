"""The log of operators' changes: write it, and read it.

A change has two entries. The first is on disk before anything is changed, and the second says how
it ended. Each is signed with the operator's seal, and names the entry before it. A policy that an
entry names is kept once in the same stream, under its digest.
"""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Final, Literal
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from nats.js import api
from nats.js.errors import APIError

from capneg._clock import now_millis
from capneg._readers import read_document
from capneg_ops.audit.keys import AuditKeys, seal_of
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import Stored, decode_stored, digest, encode
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.operators import Operator
from capneg_schemas.signing import PrivateKey, PublicKey, body_of
from capneg_workers import (
    CHANGE_SUBJECT,
    CHANGES,
    CONFIG,
    KEYS,
    RecordDecoder,
    Store,
    StreamEntry,
    StreamReader,
)

ENTRY_SUBJECT: Final = f"{CHANGE_SUBJECT}.entry"

Outcome = Literal["done", "refused", "failed", "unfinished"]
"""One that failed or is unfinished may have taken effect, wholly or in part."""

_LARGEST_DETAIL: Final = 256 << 10
_LARGEST_UNCHECKED: Final = 1 << 10
"""In the first entry. The second has a larger argument, unless the change was refused."""
_LONGEST_ERROR: Final = 1000
_APPEND_SECONDS: Final = 10
_WRONG_LAST_SEQUENCE: Final = (10071, 10164)
_WITHHELD: Final = "(withheld)"
_SECRET_NAME: Final = re.compile(
    r"(.*_)?(seed|secret|password|token|jwt|seal|credentials)"
    r"|(private|signing|account|secret|later|earlier)_keys?"
)
_SECRET_TEXT: Final = re.compile(
    r"(?<=://)[^/\s]+(?=@)|\bS[AOU][A-Z2-7]{56}\b"
    r"|(?i:([?&#][\w.-]{0,32}(?:token|secret|password|key|sig|signature|credential|code|jwt|auth)=)"
    r"[^&#\s]+)"
)
"""A URL's user and password, a NATS seed, or a secret among a URL's parameters."""
_SECRET_OF_A_JWK: Final = frozenset({"d", "p", "q", "dp", "dq", "qi", "oth", "k"})

_log = logging.getLogger("capneg")
_turns: Final[WeakKeyDictionary[Store, asyncio.Lock]] = WeakKeyDictionary()
_found: Final[ContextVar[dict[str, str]]] = ContextVar("found")
_public_key: Final = lru_cache(maxsize=64)(PublicKey)


class ChangeEntry(Stored, frozen=True, kw_only=True):
    """`time` is in Unix milliseconds. `previous` is the digest of the entry before."""

    time: int
    operator: str
    role: str
    through: str
    action: str
    details: dict[str, Any] = {}
    previous: str = ""
    ends: str = ""
    """In the second entry, the digest of the first."""
    outcome: Outcome = "unfinished"
    error: str | None = None
    policy: str | None = None
    """The digest of the policy that it is to put in force."""
    keys: str | None = None
    """The digest of the broker's list of keys, after a change of keys or if that has changed."""


class RecordedChange(Struct, frozen=True):
    """A change's two entries as one, with the first's time. `ended_at` is the second's sequence."""

    sequence: int
    ended_at: int | None
    entry: ChangeEntry

    def summary(self) -> dict[str, Any]:
        shown = ("time", "operator", "role", "through", "action", "outcome", "error", "details")
        return {"sequence": self.sequence} | {name: getattr(self.entry, name) for name in shown}

    def names(self, text: str) -> bool:
        return encode(text) in encode(list(self.entry.details.values()))


@contextlib.asynccontextmanager
async def recording(
    store: Store,
    root: OperatorCredentials,
    author: Operator,
    action: str,
    arguments: Mapping[str, object],
) -> AsyncIterator[None]:
    """The change is made inside. An argument that is a `Policy` is one that it puts in force."""
    seal, named, policy = seal_of(root), dict(arguments), None
    for name, value in arguments.items():
        if isinstance(value, Policy):
            named[name] = policy = await _keep_policy(store, value)
    shown = _without_secrets(named)
    details = {name: _bounded(value, _LARGEST_UNCHECKED) for name, value in shown.items()}
    large = {n: _bounded(v, _LARGEST_DETAIL) for n, v in shown.items() if details[n] is not v}
    entry = ChangeEntry(
        time=0, operator=author.name, role=author.role, through=author.through, action=action
    )
    keys_before = await keys_digest(store)
    first = await _append(store, seal, replace(entry, details=details, policy=policy))

    found: dict[str, str] = {}

    async def end(outcome: Outcome, error: str | None = None) -> None:
        more: dict[str, Any] = {n: value for n, value in found.items() if n not in details}
        more |= {} if outcome == "refused" else large
        second = replace(entry, ends=first, outcome=outcome, error=error, details=more)
        try:
            keys = await keys_digest(store)
            is_its_own = keys != keys_before or (action.startswith("key.") and outcome == "done")
            await _append(store, seal, replace(second, keys=keys if is_its_own else None))
        except Error as failure:
            _log.warning("the audit may show %s as unfinished: %s", action, failure)

    outside = _found.set(found)
    try:
        with store.noting_writes() as written:
            yield
    except Error as error:
        # A later step may be refused, when the earlier ones have been made.
        is_failure = written or isinstance(error, Unavailable) or error.code == "store_refused"
        await end("failed" if is_failure else "refused", _shown(str(error))[:_LONGEST_ERROR])
        raise
    except Exception as error:
        await end("failed", type(error).__name__)
        raise
    finally:
        _found.reset(outside)
    await end("done")


def add_details(**names: str) -> None:
    """Inside a change: what its arguments do not say, such as the agents of a grant."""
    _found.get().update(names)


async def keys_digest(store: Store) -> str:
    return digest(await store.get(CONFIG, KEYS) or b"")


def policy_subject(name: str) -> str:
    return f"{CHANGE_SUBJECT}.policy.{name.removeprefix('sha256:')}"


async def kept_policy(store: Store, name: str) -> bytes | None:
    async for entry in StreamReader(store, CHANGES).read(policy_subject(name)):
        if digest(entry.data) == name:
            return entry.data
    return None


async def _keep_policy(store: Store, policy: Policy) -> str:
    document = read_document(encode(policy), Policy, "policy")
    if await kept_policy(store, document.digest) is None:
        store.bus.check_size(document.json, "the policy")
        with store.reaching():
            await store.jetstream.publish(policy_subject(document.digest), document.json)
    return document.digest


async def _append(store: Store, seal: PrivateKey, entry: ChangeEntry) -> str:
    """Returns its digest once it is on disk. Of two that name one entry, NATS takes the first."""
    stream, deadline = StreamReader(store, CHANGES), time.monotonic() + _APPEND_SECONDS
    async with _turns.setdefault(store, asyncio.Lock()):
        while True:
            last = await stream.latest(ENTRY_SUBJECT)
            linked = replace(entry, time=now_millis(), previous=digest(last.data) if last else "")
            frame = seal.frame("change", linked)
            store.bus.check_size(frame, "the change's entry in the audit")
            if await _publish(store, frame, after=last.sequence if last else 0):
                break
            if time.monotonic() > deadline:
                problem = "too many changes are being made at once; try again"
                raise Unavailable(problem, code="store_unavailable")
            await asyncio.sleep(random.uniform(0, 0.02))
    await store.sync(CHANGES)
    return digest(frame)


async def _publish(store: Store, frame: bytes, *, after: int) -> bool:
    headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(after)}
    with store.reaching():
        try:
            await store.jetstream.publish(ENTRY_SUBJECT, frame, headers=headers)
        except APIError as error:
            if error.err_code not in _WRONG_LAST_SEQUENCE:
                raise
            return False
    return True


def _without_secrets(fields: Mapping[str, object]) -> dict[str, Any]:
    """For the names of arguments and of fields. Those of labels or tools say nothing of secrets."""
    return {
        name: _WITHHELD if value and _SECRET_NAME.fullmatch(name) else _shown(value)
        for name, value in fields.items()
    }


def redacted(text: str) -> str:
    return _SECRET_TEXT.sub(rf"\1{_WITHHELD}", text)


def _shown(value: object) -> Any:
    if isinstance(value, str):
        return _encodable(redacted(value))
    if isinstance(value, Struct):
        return _without_secrets(asdict(value))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _without_secrets(value._asdict())
    if isinstance(value, Mapping):
        hidden = _SECRET_OF_A_JWK if "kty" in value else frozenset()
        return {_shown(k): _WITHHELD if k in hidden else _shown(v) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_shown, value))
    return msgspec.to_builtins(value, enc_hook=lambda other: type(other).__name__)


def _encodable(text: str) -> str:
    """A command line can hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _bounded(value: object, largest: int) -> object:
    data = encode(value)
    return value if len(data) <= largest else {"size": len(data), "digest": digest(data)}


def as_change(entry: StreamEntry) -> ChangeEntry:
    return decode_stored(body_of(entry.data), ChangeEntry, f"change {entry.sequence}")


def is_sealed(entry: StreamEntry, seals: tuple[str, ...]) -> bool:
    return any(_public_key(seal).has_signed("change", entry.data) for seal in seals)


async def recorded_changes(
    store: Store, keys: AuditKeys, decoder: RecordDecoder | None = None
) -> AsyncIterator[RecordedChange]:
    """Oldest first. A copy, or an entry that lacks the seal, is only told to `decoder`."""
    stream, seen = StreamReader(store, CHANGES), set()
    first_entries: dict[int, str] = {}
    ends: dict[str, tuple[int, ChangeEntry]] = {}
    # Twice, so that the details of all changes need not be in memory.
    async for stored in stream.read(ENTRY_SUBJECT):
        name = digest(stored.data)
        if name in seen or not is_sealed(stored, keys.seals_at(stored.time)):
            if decoder:
                decoder.skip(stored.sequence, "is a copied change, or lacks the operator's seal")
        elif (entry := as_change(stored)).ends:
            ends[entry.ends] = stored.sequence, entry
        else:
            first_entries[stored.sequence] = name
        seen.add(name)
    async for stored in stream.read(ENTRY_SUBJECT):
        if first := first_entries.get(stored.sequence):
            entry = as_change(stored)
            at, last = ends.get(first, (None, entry))
            whole = replace(
                last, time=entry.time, policy=entry.policy, details=entry.details | last.details
            )
            yield RecordedChange(stored.sequence, at, whole)
