"""Combine documents before a decision.

- `expand` writes a profile out: the profile, less the document's removals, plus its own keys.
- `meet` intersects two offers: a provider's and its answer to one requester, its overlay, or the
  grant that is being delegated.
- `pool` gives the offer of a provider's replicas together.
- `inheriting` and `following` fill the gaps of a request.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Final, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from capneg.engine._findings import listing
from capneg.engine._names import Offering
from capneg.engine._protocols import accepted_values, spoken
from capneg.engine._rules import Kind, name_set
from capneg_schemas.arguments import conjoin
from capneg_schemas.decision import Agreement, digests_in, pin_of
from capneg_schemas.documents import (
    ACCESSES,
    MAX_BUDGETS,
    MAX_PROBES,
    Arguments,
    Descriptor,
    Fallback,
    OfferedScope,
    Options,
    PinnedTools,
    Policy,
    Profile,
    Protocol,
    Removals,
    Request,
    Requirements,
    Scope,
    rank,
)
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.memo import Memo, fingerprint
from capneg_schemas.scopes import Algebra, Budget, Patterns, TooComplex

_STEPS_FOR_REMOVALS: Final = 20_000
_PROFILES: Final[Memo[bytes, Profile]] = Memo(1 << 20)
"""Profiles less a document's removals."""

T = TypeVar("T")
_Document = TypeVar("_Document", Descriptor, Request)

_Tier = TypeVar("_Tier", Request, Fallback)

_MOST_COMPARISONS: Final = 100_000
"""Bounds the work on versions, where each entry is compared with each of the other offer's."""


def expand(document: _Document, policy: Policy | None, source: str) -> _Document:
    """Raises InvalidInput if the policy lacks the profile, or the profile lacks a removal."""
    if document.profile is None:
        return document
    profile: Profile = _less(_find(document.profile, policy, source), document, source)
    keys = sorted({*profile.options, *document.options})
    # The document's own come first, as these lists are best first.
    spoken = replace(
        document,
        profile=None,
        remove=Removals(),
        protocols=_joined(document.protocols, profile.protocols),
        options={
            key: _joined(document.options.get(key, ()), profile.options.get(key, ()))
            for key in keys
        },
        limits=dict(sorted((profile.limits | document.limits).items())),
        constraints=_joined(document.constraints, profile.constraints),
    )
    if isinstance(spoken, Request):
        require = replace(spoken.require, **_capabilities(spoken.require, profile))
        return replace(spoken, require=require, forbid=_joined(spoken.forbid, profile.scope.forbid))
    scope = replace(spoken.scope, forbid=_joined(spoken.scope.forbid, profile.scope.forbid))
    return replace(spoken, **_capabilities(replace(spoken, scope=scope), profile))


def _less(profile: Profile, document: Descriptor | Request, source: str) -> Profile:
    key = fingerprint((profile, document.remove))
    if (left := _PROFILES.get(key)) is None:
        left = _ProfileRemovals(str(document.profile), source).apply(profile, document.remove)
        _PROFILES.keep(key, left, 1000 + 12 * len(encode(left)))
    return left


def _capabilities(own: Descriptor | Requirements, profile: Profile) -> dict[str, object]:
    paths = {access: _joined(own.scope.of(access), profile.scope.of(access)) for access in ACCESSES}
    return {
        "features": _joined(own.features, profile.features),
        "tools": _joined(own.tools, profile.tools),
        "skills": _joined(own.skills, profile.skills),
        "scope": replace(own.scope, **paths),
    }


def _find(name: str, policy: Policy | None, source: str) -> Profile:
    if policy is None:
        problem = f"{name} can only be defined in a policy, and none is given"
    elif name in policy.profiles:
        return policy.profiles[name]
    else:
        stem = name.partition("@")[0]
        others = [other for other in policy.profiles if other.partition("@")[0] == stem]
        problem = f"the policy does not define {name}"
        problem += f"; it has {listing(others)}" if others else ""
    raise InvalidInput(problem, source=source, field="profile", code="unknown_profile")


class _ProfileRemovals:
    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._source = source

    def apply(self, profile: Profile, gone: Removals) -> Profile:
        names = [entry.name for entry in profile.protocols]
        spoken = set(self._less("protocols", names, gone.protocols))
        options = {
            key: self._less(f"options.{key}", profile.options.get(key, ()), values)
            for key, values in gone.options.items()
        }
        paths = {
            access: self._less(f"scope.{access}", profile.scope.of(access), gone.scope.of(access))
            for access in ACCESSES
        }
        tools = self._less("tools", profile.tools, gone.tools)
        features = self._less("features", profile.features, gone.features)
        for kind, kept, removed in (
            ("tool", tools, gone.tools),
            ("feature", features, gone.features),
        ):
            if covered := next(filter(name_set(kind, kept).covers, removed), None):
                problem = f"still has a {kind} that covers {covered!r}; remove that too"
                raise self._error(f"{kind}s", problem)
        for access in ACCESSES:
            self._check_gone(access, paths[access], gone.scope.of(access))
        return replace(
            profile,
            protocols=tuple(entry for entry in profile.protocols if entry.name in spoken),
            options={key: values for key, values in (profile.options | options).items() if values},
            features=features,
            tools=tools,
            skills=self._less("skills", profile.skills, gone.skills),
            scope=replace(profile.scope, **paths),
        )

    def _less(self, key: str, values: Collection[str], gone: Iterable[str]) -> tuple[str, ...]:
        removed = set(gone)
        if strays := removed.difference(values):
            problem = f"does not list {min(strays)!r}; it has {listing(values)}"
            if key.startswith("scope"):
                problem += ". To leave out a part of a pattern, use forbid"
            raise self._error(key, problem)
        return tuple(value for value in values if value not in removed)

    def _check_gone(self, access: str, kept: Patterns, gone: Patterns) -> None:
        """A pattern that stays may lie within what is removed, but may not take it in."""
        find = Algebra(Budget(_STEPS_FOR_REMOVALS)).find_path
        try:
            wider = tuple(p for p in kept if gone and find((p,), outside=gone))
            path = find(wider, gone) if wider else None
        except TooComplex:
            problem = f"takes more than {_STEPS_FOR_REMOVALS:,} steps to compare; use forbid"
            raise self._error(f"scope.{access}", problem) from None
        if path:
            raise self._error(
                f"scope.{access}", f"still has {path!r} by another pattern; use forbid"
            )

    def _error(self, key: str, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._name} {problem}", source=self._source, field=f"remove.{key}")


def _joined(first: Iterable[T], second: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys((*first, *second)))


def meet(first: Descriptor, second: Descriptor) -> Descriptor | None:
    """What both offer, in the first one's order. None if a protocol or an option has no match,
    or if they have more budgets together than a descriptor may."""
    if first == second:
        return first
    protocols = tuple(dict.fromkeys(_common_protocols(first.protocols, second.protocols)))
    options = {}
    for key in sorted({*first.options, *second.options}):
        theirs = set(accepted_values(second, key))
        options[key] = tuple(value for value in accepted_values(first, key) if value in theirs)
    if ((first.protocols or second.protocols) and not protocols) or not all(options.values()):
        return None
    if len(budgets := _joined(first.budgets, second.budgets)) > MAX_BUDGETS:
        return None
    own_endpoints = set(map(encode, first.endpoints))
    more_endpoints = (each for each in second.endpoints if encode(each) not in own_endpoints)
    pins, disputed = _common_pins(first.tool_digests, second.tool_digests)
    sides = [replace(side, tool_digests=pins) for side in (first, second)]
    defining = PinnedTools(pins).definition_of
    probes = {encode(each): each for each in (*first.probes, *second.probes)}
    limits = {k: min(v, first.limits.get(k, v)) for k, v in (first.limits | second.limits).items()}
    tools = tuple(t for t in _common_names("tool", sides) if defining(t) not in disputed)
    session_tools = None
    if first.session_tools is not None and second.session_tools is not None:
        marked = {*first.session_tools, *second.session_tools}
        session_tools = tuple(tool for tool in tools if tool in marked)
    return replace(
        first,
        version=first.version if first.version == second.version else None,
        model=first.model if first.model == second.model else None,
        ttl=min(first.ttl, second.ttl),
        expires_at=min(filter(None, (first.expires_at, second.expires_at)), default=None),
        protocols=protocols,
        options=options,
        features=_common_names("feature", sides),
        skills=_common_names("skill", sides),
        tools=tools,
        session_tools=session_tools,
        tool_digests=pins,
        probes=tuple(probes.values())[:MAX_PROBES],
        exact_tools=_joined(first.exact_tools, second.exact_tools),
        limits=dict(sorted(limits.items())),
        constraints=_joined(first.constraints, second.constraints),
        deprecated=_joined(first.deprecated, second.deprecated),
        endpoints=(*first.endpoints, *more_endpoints),
        scope=_common_scope(first.scope, second.scope),
        arguments=_common_arguments(first.arguments, second.arguments),
        budgets=budgets,
        confirm=_joined(first.confirm, second.confirm),
    )


def pool(replicas: Sequence[Descriptor]) -> Descriptor | None:
    """What all the replicas offer, with the session tools, definitions and model of any of them.

    Each endpoint notes which definitions it serves, where that is not all. None as for `meet`.
    """
    digests: defaultdict[str, set[str]] = defaultdict(set)
    for replica in replicas:
        for tool, pin in replica.tool_digests.items():
            digests[tool] |= digests_in(pin)
    pins = {tool: pin_of(digests[tool]) for tool in sorted(digests)}
    models = {name for each in replicas for name in (each.model or "").split("\n")}
    model = None if "" in models else "\n".join(sorted(models))
    in_sessions = _session_tools(replicas)

    def widened(replica: Descriptor) -> Descriptor:
        own = {tool: pin for tool, pin in replica.tool_digests.items() if pin != pins[tool]}
        endpoints = tuple(
            replace(each, tool_digests=dict(sorted((own | each.tool_digests).items())))
            for each in replica.endpoints
        )
        tools = _joined(replica.tools, in_sessions)
        return replace(replica, model=model, tools=tools, tool_digests=pins, endpoints=endpoints)

    common, *others = map(widened, replicas)
    for other in others:
        if (both := meet(common, other)) is None:
            return None
        common = both
    return common


def _session_tools(replicas: Sequence[Descriptor]) -> list[str]:
    """None at all beside a replica that would serve whatever a grant has."""
    names: set[str] = set()
    for replica in replicas:
        if replica.session_tools is None:
            return []
        names |= set(replica.session_tools) & set(replica.tools)
    return sorted(names)


def as_offer(agreed: Agreement, like: Descriptor, expires_at: int) -> Descriptor:
    """The offer of exactly what was agreed with the provider that `like` describes.

    It leaves out the restrictions on calls, which a child inherits through `Rules.parent`.
    """
    read, write = agreed.scope.read, agreed.scope.write
    further = zip_longest(read.within[1:], write.within[1:], fillvalue=("/**",))
    return Descriptor(
        agent=like.agent,
        version=like.version,
        model=like.model,
        ttl=agreed.ttl_seconds,
        expires_at=expires_at,
        protocols=_agreed_protocol(agreed),
        options={key: (value,) for key, value in agreed.options.items()},
        features=agreed.features,
        limits=agreed.limits,
        tools=agreed.tools,
        skills=agreed.skills,
        tool_digests=agreed.tool_digests,
        exact_tools=agreed.exact_tools,
        scope=OfferedScope(
            read=read.within[0] if read.within else (),
            write=write.within[0] if write.within else (),
            forbid_read=read.except_,
            forbid_write=write.except_,
            within=tuple(Scope(*lists) for lists in further),
        ),
    )


def inheriting(request: Request, agreed: Agreement) -> Request:
    """The request, with the agreed protocol and options wherever it is silent on them."""
    options: Options = {key: (value,) for key, value in agreed.options.items()}
    return _with_defaults(request, _agreed_protocol(agreed), options)


def following(request: Request, offer: Descriptor) -> Request:
    """The request, with the offer's protocols and transports wherever it is silent on them."""
    names = dict.fromkeys(entry.name for entry in offer.protocols)
    options = {key: values for key, values in offer.options.items() if key == "transport"}
    return _with_defaults(request, tuple(map(Protocol, names)), options)


def _with_defaults(request: Request, protocols: tuple[Protocol, ...], options: Options) -> Request:
    def filled(tier: _Tier) -> _Tier:
        if tier.protocols == ():
            tier = replace(tier, protocols=protocols)
        if tier.options is UNSET:
            return tier
        return replace(tier, options=dict(sorted((options | tier.options).items())))

    return replace(filled(request), fallback=tuple(map(filled, request.fallback)))


def _agreed_protocol(agreed: Agreement) -> tuple[Protocol, ...]:
    protocol = agreed.protocol
    return (Protocol(protocol.name, (protocol.version,)),) if protocol else ()


def _common_protocols(
    first: tuple[Protocol, ...], second: tuple[Protocol, ...]
) -> Iterator[Protocol]:
    """The versions that both speak; none if there are too many to compare."""
    by_name, versions = defaultdict(list), Counter[str]()
    for entry in second:
        by_name[entry.name].append(entry)
        versions[entry.name] += len(entry.named_versions)
    sizes = (len(e.named_versions) * len(by_name[e.name]) + versions[e.name] for e in first)
    if sum(sizes) > _MOST_COMPARISONS:
        return
    for ours in first:
        for theirs in by_name[ours.name]:
            listed, other = (ours, theirs) if ours.versions else (theirs, ours)
            if listed.versions:
                if both := spoken(other, listed.versions):
                    yield Protocol(ours.name, both)
                continue
            lowest = max(filter(None, (ours.min, theirs.min)), key=rank, default=None)
            highest = min(filter(None, (ours.max, theirs.max)), key=rank, default=None)
            if not (lowest and highest and rank(lowest) > rank(highest)):
                yield Protocol(ours.name, min=lowest, max=highest)


def _common_names(kind: Kind, sides: Sequence[Descriptor]) -> tuple[str, ...]:
    first, second = (Offering(side, kind) for side in sides)
    return tuple(n for n in first.names | second.names if first.offers(n) and second.offers(n))


def _common_pins(first: dict[str, str], second: dict[str, str]) -> tuple[dict[str, str], set[str]]:
    """The digests that both admit, and the tools of which there are none, whose pin is the first's.

    An offer that states no digest for a tool goes by the other's.
    """
    pins, disputed = dict(sorted((second | first).items())), set()
    for tool in first.keys() & second.keys():
        if both := digests_in(first[tool]) & digests_in(second[tool]):
            pins[tool] = pin_of(both)
        else:
            disputed.add(tool)
    return pins, disputed


def _common_arguments(first: Arguments, second: Arguments) -> Arguments:
    both = {key: conjoin([first[key], second[key]]) for key in first.keys() & second.keys()}
    return dict(sorted((first | second | both).items()))


def _common_scope(first: OfferedScope, second: OfferedScope) -> OfferedScope:
    lists = (Scope(second.read, second.write), *second.within)
    own = Scope(first.read, first.write)
    return replace(
        first,
        within=tuple(scope for scope in _joined(first.within, lists) if scope != own),
        forbid=_joined(first.forbid, second.forbid),
        forbid_read=_joined(first.forbid_read, second.forbid_read),
        forbid_write=_joined(first.forbid_write, second.forbid_write),
    )
