"""The trust entries: whose tokens make a workload an instance of which agent."""

import logging
import re
import time
from typing import Final

from msgspec.structs import replace

from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.admin.enrolment import ensure_enrolled
from capneg_ops.admin.instances import end_instances
from capneg_ops.admin.issuer_keys import KeySource, check_source, read_keys
from capneg_schemas.bearers import gateway_named, is_gateway_url
from capneg_schemas.documents import Labels, agent_name, convert, matches
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.instances import LONGEST_CREDENTIALS
from capneg_schemas.operators import ROOT
from capneg_workers import ACCESS, Store, StreamReader, stream_of

MAX_CLAIM_LENGTH: Final = 1024
OWN_AUDIENCE: Final = "capneg"
"""It names the whole deployment: the join route, and each gateway under its own URL."""

_SHORTEST_CREDENTIALS: Final = 10
_MOST_ENTRIES: Final = 5000
_OWNER: Final = r"[^*:/]+([:/@]|$)"
_TENANT_AFTER: Final = {
    "repo:": _OWNER,
    "project_path:": _OWNER,
    "system:serviceaccount:": "[^*]",
    "spiffe://": "[^*/]+(/|$)",
}
"""How platforms begin a subject, and how much of the tenant's name a pattern must then spell."""
_PLATFORM_WORDS: Final = re.compile(
    r"(repo|project_path|serviceaccount):|:(ref(s|_type)?|environment|pull_request|default)\b(?!-)"
)
_SHARED_ISSUERS: Final = {
    "https://token.actions.githubusercontent.com": (
        "repo|repository(_owner)?(_id)?|(job_)?workflow_ref"
    ),
    "https://gitlab.com": "project_path|project_id",
    "https://app.terraform.io": "organization",
    "https://agent.buildkite.com": "organization",
    **dict.fromkeys(("https://accounts.google.com", "accounts.google.com"), "(?!)"),
}
"""Those that give a token to anyone, and the fields of their subjects that name a tenant."""

_log = logging.getLogger("capneg")


class Trust(Stored, frozen=True, kw_only=True):
    """In `subject`, `*` stands for any text. `lifetime` is that of credentials, in seconds."""

    name: str
    issuer: str
    audience: str
    subject: str
    agent: str
    keys: KeySource
    lifetime: int = LONGEST_CREDENTIALS
    removed_at: int | None = None
    join_only: bool = False

    @property
    def gateway(self) -> str | None:
        """The URL of the one gateway that it is for. Nothing joins by such an entry."""
        return None if self.join_only else gateway_named(self.audience)

    @property
    def is_for_all_gateways(self) -> bool:
        return self.audience == OWN_AUDIENCE and not self.join_only

    def admits(self, subject: str) -> bool:
        """No `*` stands for a platform's prefix, as it would for every tenant's name too."""
        prefix = next(filter(subject.startswith, _TENANT_AFTER), "")
        return self.subject.startswith(prefix) and matches(self.subject, subject)


def trust_domain(subject: str) -> str | None:
    """Of a SPIFFE ID."""
    return subject.split("/")[2] if subject.startswith("spiffe://") else None


async def list_trust(store: Store) -> list[Trust]:
    stored = StreamReader(store, stream_of(ACCESS)).read(f"$KV.{ACCESS}.{_key('*')}")
    latest = {entry.subject: entry.data async for entry in stored}
    found = []
    for key, data in sorted(latest.items()):
        try:
            found += [decode_stored(data, Trust, key)] if data else []
        except InvalidInput as error:
            _log.warning("a trust entry admits nobody: %s", error)
    return [each for each in found if each.removed_at is None]


async def find_trust(store: Store, name: str) -> Trust | None:
    found, _ = await store.load(ACCESS, _key(name), Trust)
    return found if found and found.removed_at is None else None


@change("trust.add", "admin")
async def add_trust(control: Control, entry: Trust, labels: dict[str, str]) -> None:
    """It enrols the agent, with no key, if the name is new."""
    entry = replace(entry, removed_at=None)
    _check(entry, others := await list_trust(control.store))
    _check_author(control, entry.keys)
    if len(others) >= _MOST_ENTRIES:
        raise InvalidInput(f"there are {_MOST_ENTRIES:,} trust entries already", code="too_large")

    def create(held: Trust | None) -> Trust:
        if held and held.removed_at is None and held != entry:
            problem = f"{entry.name} exists already; see `capneg trust update` and `trust remove`"
            raise InvalidInput(problem, code="already_trusted")
        return entry

    create(await find_trust(control.store, entry.name))
    await ensure_enrolled(control, entry.agent, convert(labels, Labels, "--label"))
    await control.store.edit(ACCESS, _key(entry.name), Trust, create)


@change("trust.update", "admin")
async def update_trust(
    control: Control, name: str, keys: KeySource | None, lifetime: int | None
) -> Trust:
    """Its instances go on, and meet the change when they renew."""
    others = await list_trust(control.store)

    def update(held: Trust | None) -> Trust:
        if held is None or held.removed_at is not None:
            raise _unknown(name)
        seconds = held.lifetime if lifetime is None else lifetime
        source = _updated(held, keys) if keys else held.keys
        if keys:
            _check_author(control, source)
        _check(entry := replace(held, keys=source, lifetime=seconds), others)
        return entry

    entry, _ = await control.store.edit(ACCESS, _key(agent_name(name, "NAME")), Trust, update)
    assert entry
    return entry


@change("trust.remove", "admin")
async def remove_trust(control: Control, name: str) -> None:
    """It ends the instances that the entry admitted. If that fails, it can be run again."""

    def remove(held: Trust | None) -> Trust | None:
        return held and replace(held, removed_at=held.removed_at or int(time.time()))

    entry, _ = await control.store.edit(ACCESS, _key(agent_name(name, "NAME")), Trust, remove)
    if entry is None:
        raise _unknown(name)
    await end_instances(control, entry.agent, trust=name)


def _check(entry: Trust, others: list[Trust]) -> None:
    agent_name(entry.name, "NAME")
    agent_name(entry.agent, "--agent")
    for claim in ("issuer", "audience", "subject"):
        text = getattr(entry, claim)
        if not (0 < len(text) <= MAX_CLAIM_LENGTH and text.isprintable() and text == text.strip()):
            problem = f"must be 1 to {MAX_CLAIM_LENGTH} printable characters, with no space around"
            raise InvalidInput(problem, field=f"--{claim}")
    if not _SHORTEST_CREDENTIALS <= entry.lifetime <= LONGEST_CREDENTIALS:
        raise InvalidInput(f"must be from {_SHORTEST_CREDENTIALS}s to 1h", field="--lifetime")
    if _admits_strangers(entry.issuer, entry.subject):
        problem = (
            "admits everybody that the issuer knows, or other tenants; before any *, name the "
            "owner, namespace or trust domain in full, as in repo:acme/*"
        )
        raise InvalidInput(problem, field="--subject")
    if entry.join_only and is_gateway_url(entry.audience):
        raise InvalidInput("is a gateway's URL, and its tokens never join", field="--audience")
    check_source(entry.keys, entry.issuer)
    url = gateway_named(entry.audience)
    for other in others:
        if url and other.join_only != entry.join_only and gateway_named(other.audience) == url:
            problem = f"cannot be both for a gateway and for joining; see the entry {other.name}"
            raise InvalidInput(problem, field="--audience", code="ambiguous_trust")
        if other.name != entry.name and _could_share_a_token(entry, other):
            problem = (
                f"a token could match both this entry and {other.name}, whose subject is "
                f"{other.subject!r}; make the patterns disjoint"
            )
            raise InvalidInput(problem, field="--subject", code="ambiguous_trust")


def _admits_strangers(issuer: str, pattern: str) -> bool:
    start, wildcard, _ = pattern.partition("*")
    if (fields := _SHARED_ISSUERS.get(issuer.rstrip("/"))) and (wildcard or ":" in pattern):
        return not re.match(f"([^*]*:)?({fields}):{_OWNER}", pattern)
    for prefix, tenant in _TENANT_AFTER.items():
        if start.startswith(prefix):
            return not re.match(tenant, pattern.removeprefix(prefix))
        # The * stands for a part of the prefix. Only a * can match a NUL.
        is_cut_short = wildcard and prefix.startswith(start)
        if is_cut_short and (
            start
            or _PLATFORM_WORDS.search(pattern)
            or matches(pattern, f"{prefix}\0/ns/\0/sa/\0:\0")
        ):
            return True
    return not any(map(str.isalnum, pattern))


def _updated(entry: Trust, given: KeySource) -> KeySource:
    """What is not given is kept, but an authority and a token are only for their own server."""
    held = entry.keys
    was, now = ((url or entry.issuer).split("/")[:3] for url in (held.url, given.url))
    if given.jwks or (given.url and (held.jwks or was != now)):
        return given
    bearer_file = given.bearer_file or held.bearer_file
    return KeySource(held.jwks, given.url or held.url, given.ca or held.ca, bearer_file)


def _check_author(control: Control, keys: KeySource) -> None:
    if keys.bearer_file and control.operator.name != ROOT.name:
        problem = "only root can set keys with a --jwks-token-file, as that file is sent to a URL"
        raise Denied(problem, code="forbidden")


def _could_share_a_token(one: Trust, other: Trust) -> bool:
    # A JWT-SVID need not name its issuer.
    are_svids = trust_domain(one.subject) and trust_domain(other.subject)
    return (
        (one.issuer == other.issuer or bool(are_svids))
        and (one.gateway or one.audience) == (other.gateway or other.audience)
        and _overlap(one.subject, other.subject)
        and not _are_apart(one.keys, other.keys)
    )


def _overlap(one: str, other: str) -> bool:
    if "*" not in one or "*" not in other:
        return matches(one, other) or matches(other, one)
    # Whatever stands between a pattern's wildcards fits into a wildcard of the other.
    (start, *_, end), (other_start, *_, other_end) = one.split("*"), other.split("*")
    return (start.startswith(other_start) or other_start.startswith(start)) and (
        end.endswith(other_end) or other_end.endswith(end)
    )


def _are_apart(one: KeySource, other: KeySource) -> bool:
    """Kubernetes clusters often have the same issuer, and differ only in their keys."""
    if one.jwks and other.jwks:
        ours, theirs = (read_keys(jwks, "--jwks") for jwks in (one.jwks, other.jwks))
        return not any(a.key == b.key for a in ours for b in theirs)
    return bool(one.url and other.url and one.url != other.url)


def _key(name: str) -> str:
    return f"trust.{name}"


def _unknown(name: str) -> InvalidInput:
    return InvalidInput(f"no trust entry is named {name}", code="unknown_trust")
