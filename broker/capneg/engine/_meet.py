"""What two offers have in common: of two replicas, of a provider and its answer to one requester,
or of a provider and the grant that is being delegated."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Final, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from capneg.engine._options import accepted_values
from capneg.engine._order import joined
from capneg.engine._protocols import spoken
from capneg_schemas.canonical import encode
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor, Fallback, OfferedScope, Protocol, Request, Scope
from capneg_schemas.fields import Options
from capneg_schemas.names import NameSet
from capneg_schemas.versions import rank

_Tier = TypeVar("_Tier", Request, Fallback)

_MOST_COMPARISONS: Final = 100_000
"""Of versions. Each entry of a protocol meets each of the other offer's, and so they multiply."""


def meet(first: Descriptor, second: Descriptor) -> Descriptor | None:
    """In the first one's order. None if they share no protocol, or no value of some option."""
    if first == second:
        return first
    protocols = tuple(dict.fromkeys(_protocols(first.protocols, second.protocols)))
    options = {}
    for key in sorted({*first.options, *second.options}):
        theirs = set(accepted_values(second, key))
        options[key] = tuple(value for value in accepted_values(first, key) if value in theirs)
    if ((first.protocols or second.protocols) and not protocols) or not all(options.values()):
        return None
    own_endpoints = set(map(encode, first.endpoints))
    more_endpoints = (each for each in second.endpoints if encode(each) not in own_endpoints)
    features, skills = set(second.features), set(second.skills)
    limits = {k: min(v, first.limits.get(k, v)) for k, v in (first.limits | second.limits).items()}
    return replace(
        first,
        version=first.version if first.version == second.version else None,
        model=first.model if first.model == second.model else None,
        ttl=min(first.ttl, second.ttl),
        expires_at=min(filter(None, (first.expires_at, second.expires_at)), default=None),
        protocols=protocols,
        options=options,
        features=tuple(name for name in first.features if name in features),
        skills=tuple(name for name in first.skills if name in skills),
        tools=tuple(_tools(first, second)),
        tool_digests=dict(sorted((second.tool_digests | first.tool_digests).items())),
        limits=dict(sorted(limits.items())),
        constraints=joined(first.constraints, second.constraints),
        deprecated=joined(first.deprecated, second.deprecated),
        endpoints=(*first.endpoints, *more_endpoints),
        scope=_scope(first.scope, second.scope),
    )


def as_offer(agreed: Agreement, like: Descriptor, expires_at: int) -> Descriptor:
    """The offer of exactly what was agreed with the provider that `like` describes."""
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


def _protocols(first: tuple[Protocol, ...], second: tuple[Protocol, ...]) -> Iterator[Protocol]:
    """Nothing, if there are too many to compare."""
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


def _tools(first: Descriptor, second: Descriptor) -> Iterator[str]:
    """A tool with two definitions is left out: no grant could pin it."""
    sets = [NameSet(side.tools, qualified=True) for side in (first, second)]
    pins = second.tool_digests
    disputed = [tool for tool, pin in first.tool_digests.items() if pins.get(tool, pin) != pin]
    unpinnable = NameSet(disputed, qualified=True)
    for tool in joined(first.tools, second.tools):
        if all(names.covers(tool) for names in sets) and not unpinnable.touches(tool):
            yield tool


def _scope(first: OfferedScope, second: OfferedScope) -> OfferedScope:
    lists = (Scope(second.read, second.write), *second.within)
    own = Scope(first.read, first.write)
    return replace(
        first,
        within=tuple(scope for scope in joined(first.within, lists) if scope != own),
        forbid=joined(first.forbid, second.forbid),
        forbid_read=joined(first.forbid_read, second.forbid_read),
        forbid_write=joined(first.forbid_write, second.forbid_write),
    )
