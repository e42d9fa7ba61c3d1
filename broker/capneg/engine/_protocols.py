"""The protocols and versions that both sides and policy accept, best first."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from capneg.engine._changes import smallest
from capneg.engine._order import in_order
from capneg.engine._report import Reason, listing
from capneg.engine._tier import Tier
from capneg_schemas.decision import AgreedProtocol, Change
from capneg_schemas.documents import Protocol
from capneg_schemas.versions import Rank, rank


def protocol_candidates(tier: Tier) -> Sequence[AgreedProtocol | None]:
    """Only None if neither side lists a protocol. An empty result has been reported."""
    ours, theirs = _by_name(tier.request.protocols), _by_name(tier.offer.protocols)
    if not ours and not theirs:
        return [None]
    candidates = []
    first_objection: Reason | None = None
    for name in in_order(ours, theirs, tier.request.strategy):
        for version in _shared_versions(tier, ours[name], theirs[name]):
            if objection := _objection(tier, name, version):
                first_objection = first_objection or objection
            else:
                candidates.append(AgreedProtocol(name, version))
    if not candidates:
        reason = first_objection or _no_common_protocol(tier)
        tier.report.unmet("protocol", tier.explained(reason, partial(_reconciled, reason)))
    return candidates


def speaks(entries: Iterable[Protocol], name: str, version: str) -> bool:
    place = rank(version)
    return place in _accepted([entry for entry in entries if entry.name == name], [place])


def spoken(entry: Protocol, versions: Sequence[str]) -> tuple[str, ...]:
    places = list(map(rank, versions))
    accepted = _accepted([entry], places)
    return tuple(each for each, place in zip(versions, places, strict=True) if place in accepted)


def accepts(entries: Sequence[Protocol], agreed: AgreedProtocol | None) -> bool:
    return speaks(entries, agreed.name, agreed.version) if agreed else not entries


def _objection(tier: Tier, name: str, version: str) -> Reason | None:
    floor = tier.rules.pool.floors.get(name)
    if floor and rank(version) < rank(floor.version):
        message = f"rule {floor.rule!r} needs {name} {floor.version} or later"
        return Reason(
            "policy_denied",
            f"{message}, and the sides share only {version} or earlier",
            f"upgrade to {name} {floor.version}",
            ("policy",),
            floor.rule,
        )
    if passed := tier.calendar.passed("protocol", name, tier.budget, version):
        return tier.calendar.refusal(passed[0], f"{name} {version}", tier.budget)
    return None


def _reconciled(reason: Reason, tier: Tier) -> Reason:
    if not tier.offer.protocols:
        return reason._replace(changes=(Change("requester", "set", ("protocols",), ()),))
    entries = (*tier.offer.protocols, *tier.request.protocols)
    named = [(entry.name, version) for entry in entries for version in entry.named_versions]
    named += [(name, floor.version) for name, floor in tier.rules.pool.floors.items()]
    named.sort(key=lambda pair: rank(pair[1]), reverse=True)
    tier.budget.spend(len(named) * (len(named) + len(entries) + len(tier.rules.matching)) // 4)
    return reason._replace(changes=smallest([*_way_to(tier, *pair)] for pair in named))


def _way_to(tier: Tier, name: str, version: str) -> Iterator[Change]:
    entry = Protocol(name, (version,))
    if not speaks(tier.request.protocols, name, version):
        yield Change("requester", "add", ("protocols",), entry)
    if not speaks(tier.offer.protocols, name, version):
        yield Change("provider", "add", ("protocols",), entry)
    for rule in tier.rules.matching:
        if rank(rule.min_versions.get(name, version)) > rank(version):
            yield Change("policy", "set", ("min_versions", name), version, rule.name)
    for notice in tier.calendar.passed("protocol", name, tier.budget, version):
        yield notice.withdrawal


def _shared_versions(tier: Tier, ours: list[Protocol], theirs: list[Protocol]) -> list[str]:
    """Highest first. The first spelling wins, so the provider's come first."""
    named = [version for entry in (*theirs, *ours) for version in entry.named_versions]
    if floor := tier.rules.pool.floors.get(ours[0].name):
        named.append(floor.version)
    tier.budget.spend(len(named) * (2 + (len(ours) + len(theirs)) // 4))
    spellings = {rank(version): version for version in reversed(named)}
    shared = _accepted(ours, spellings) & _accepted(theirs, spellings)
    return [spellings[place] for place in sorted(shared, reverse=True)]


def _accepted(entries: list[Protocol], places: Iterable[Rank]) -> set[Rank]:
    accepted: set[Rank] = set()
    for entry in entries:
        if entry.versions:
            accepted.update(map(rank, entry.versions))
        else:
            accepted.update(
                place
                for place in places
                if (not entry.min or rank(entry.min) <= place)
                and (not entry.max or place <= rank(entry.max))
            )
    return accepted


def _no_common_protocol(tier: Tier) -> Reason:
    ours, theirs = tier.request.protocols, tier.offer.protocols
    both = f"{tier.request.agent} speaks {spell_protocols(ours)}; {tier.offer.agent} speaks "
    permitted = filter(None, (_permitted_part(tier, entry) for entry in theirs))
    return Reason(
        "no_common_protocol",
        both + spell_protocols(theirs),
        "add a protocol and version that the other side speaks",
        ("requester", "provider"),
        public=all(_permitted_part(tier, entry) == entry for entry in ours),
        public_message=both + spell_protocols(permitted),
    )


def _permitted_part(tier: Tier, entry: Protocol) -> Protocol | None:
    if entry.versions:
        withholds = partial(tier.calendar.policy_withholds, entry.name, budget=tier.budget)
        versions = tuple(version for version in entry.versions if not withholds(version))
        return Protocol(entry.name, versions) if versions else None
    if tier.calendar.policy_retires(entry.name):
        return None
    floor = tier.rules.pool.floors.get(entry.name)
    if floor is None:
        return entry
    lowest = rank(floor.version)
    if entry.max and rank(entry.max) < lowest:
        return None
    if entry.min and rank(entry.min) >= lowest:
        return entry
    return Protocol(entry.name, min=floor.version, max=entry.max)


def spell_protocols(entries: Iterable[Protocol]) -> str:
    def versions(entry: Protocol) -> str:
        bounds = [entry.min and f"from {entry.min}", entry.max and f"up to {entry.max}"]
        spelled = listing(entry.versions) if entry.versions else " ".join(filter(None, bounds))
        return spelled or "any version"

    return listing(f"{entry.name} ({versions(entry)})" for entry in entries)


def _by_name(entries: Iterable[Protocol]) -> dict[str, list[Protocol]]:
    grouped: dict[str, list[Protocol]] = {}
    for entry in entries:
        grouped.setdefault(entry.name, []).append(entry)
    return grouped
