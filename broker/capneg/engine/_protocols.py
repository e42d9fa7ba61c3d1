"""The protocol versions and the option values that both sides and policy accept, best first."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from capneg.engine._findings import Reason, listing
from capneg.engine._rules import denial
from capneg.engine._tier import Tier, lifted_denials, smallest
from capneg_schemas.decision import AgreedProtocol, Change
from capneg_schemas.documents import NONE, Descriptor, Protocol, Rank, Request, Strategy, rank


def protocol_candidates(tier: Tier) -> Sequence[AgreedProtocol | None]:
    """Best first, or `[None]` if neither side lists a protocol. If empty, it reports why."""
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
        tier.report.unmet("protocol", tier.explained(reason, partial(_with_protocol_fix, reason)))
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
    if passed := tier.deprecations.passed("protocol", name, tier.budget, version):
        return tier.deprecations.refusal(passed[0], f"{name} {version}", tier.budget)
    return None


def _with_protocol_fix(reason: Reason, tier: Tier) -> Reason:
    if not tier.offer.protocols:
        return reason._replace(changes=(Change("requester", "set", ("protocols",), ()),))
    entries = (*tier.offer.protocols, *tier.request.protocols)
    named = [(entry.name, version) for entry in entries for version in entry.named_versions]
    named += [(name, floor.version) for name, floor in tier.rules.pool.floors.items()]
    named.sort(key=lambda pair: rank(pair[1]), reverse=True)
    tier.budget.spend(len(named) * (len(named) + len(entries) + len(tier.rules.matching)) // 4)
    return reason._replace(changes=smallest([*_changes_to_speak(tier, *pair)] for pair in named))


def _changes_to_speak(tier: Tier, name: str, version: str) -> Iterator[Change]:
    entry = Protocol(name, (version,))
    if not speaks(tier.request.protocols, name, version):
        yield Change("requester", "add", ("protocols",), entry)
    if not speaks(tier.offer.protocols, name, version):
        yield Change("provider", "add", ("protocols",), entry)
    for rule in tier.rules.matching:
        if rank(rule.min_versions.get(name, version)) > rank(version):
            yield Change("policy", "set", ("min_versions", name), version, rule.name)
    for notice in tier.deprecations.passed("protocol", name, tier.budget, version):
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
        withholds = partial(tier.deprecations.policy_withholds, entry.name, budget=tier.budget)
        versions = tuple(version for version in entry.versions if not withholds(version))
        return Protocol(entry.name, versions) if versions else None
    if tier.deprecations.policy_retires(entry.name):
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


def option_keys(tier: Tier) -> list[str]:
    return sorted({*tier.request.options, *tier.offer.options, *tier.rules.pool.denied_options})


def accepted_values(side: Request | Descriptor, key: str) -> tuple[str, ...]:
    return side.options.get(key, (NONE,))


def option_candidates(tier: Tier) -> dict[str, list[str]]:
    """The values for each key, best first. For a key that has none, it reports why."""
    return {key: _option_values(tier, key) for key in option_keys(tier)}


def _option_values(tier: Tier, key: str) -> list[str]:
    ours, theirs = accepted_values(tier.request, key), accepted_values(tier.offer, key)
    denying = {v: tier.rules.rule_denying(key, v, tier.budget) for v in (*ours, *theirs)}
    common = in_order(ours, theirs, tier.request.strategy)
    preferring = tier.rules.pool.preferring.get(key)
    preferred = positions(preferring.prefer[key] if preferring else ())
    values = [value for value in common if denying[value] is None]
    if values:
        return sorted(values, key=lambda value: preferred.get(value, len(preferred)))
    if common and (rule := denying[common[0]]):
        reason = denial(rule, f"{common[0]}, and the sides share only {listing(common)}")
    else:
        both = f"{tier.request.agent} accepts {listing(ours)}; {tier.offer.agent} accepts "
        permitted = [value for value in theirs if not denying[value]]
        reason = Reason(
            "no_common_option",
            both + listing(theirs),
            "add a value that the other side accepts",
            ("requester", "provider"),
            public=not any(denying[value] for value in ours),
            public_message=both + listing(permitted),
        )
    tier.report.unmet(
        f"option:{key}", tier.explained(reason, partial(_with_option_fix, reason, key))
    )
    return []


def _with_option_fix(reason: Reason, key: str, tier: Tier) -> Reason:
    ours, theirs = accepted_values(tier.request, key), accepted_values(tier.offer, key)

    def way_to(value: str) -> list[Change]:
        tier.budget.spend(1 + (len(ours) + len(theirs)) // 32)
        changes = [] if value in ours else [Change("requester", "add", ("options", key), value)]
        changes += [] if value in theirs else [Change("provider", "add", ("options", key), value)]
        return [*changes, *lifted_denials(tier.rules, "option", value, tier.budget, key)]

    return reason._replace(changes=smallest(map(way_to, (*theirs, *ours))))


def positions(values: Iterable[str]) -> dict[str, int]:
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def in_order(ours: Collection[str], theirs: Collection[str], strategy: Strategy) -> list[str]:
    """What both sides list, ordered by the strategy and then by name."""
    if len(both := set(ours).intersection(theirs)) < 2:
        return list(both)
    requester, provider = positions(ours), positions(theirs)
    sides = {"requester": [requester], "provider": [provider], "balanced": [requester, provider]}
    return sorted(
        both,
        key=lambda value: (sum(side[value] for side in sides[strategy]), value),
    )
