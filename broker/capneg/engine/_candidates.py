"""The protocols and option values that both sides and policy accept, best first."""

from collections.abc import Iterable, Sequence

from capneg.engine._report import Reason, listing
from capneg.engine._rules import denial
from capneg.engine._tier import Tier
from capneg_schemas.decision import AgreedProtocol
from capneg_schemas.documents import Protocol, Strategy
from capneg_schemas.terms import NONE
from capneg_schemas.versions import Rank, rank


def option_candidates(tier: Tier) -> dict[str, list[str]]:
    """By key, in order of name. An empty list has been reported."""
    keys = {*tier.request.options, *tier.offer.options, *tier.rules.denied_options}
    return {key: _option_values(tier, key) for key in sorted(keys)}


def _option_values(tier: Tier, key: str) -> list[str]:
    ours = tier.request.options.get(key, (NONE,))
    theirs = tier.offer.options.get(key, (NONE,))
    denying = {v: tier.rules.rule_denying(key, v, tier.budget) for v in (*ours, *theirs)}
    common = _in_order(ours, theirs, tier.request.strategy)
    preferred = _positions(tier.rules.preferences.get(key, ()))
    values = [value for value in common if denying[value] is None]
    if values:
        return sorted(values, key=lambda value: preferred.get(value, len(preferred)))
    if common and (rule := denying[common[0]]):
        reason = denial(rule, f"{common[0]}, and the sides share only {listing(common)}")
    else:
        both = f"{tier.request.agent} accepts {listing(ours)}; {tier.offer.agent} accepts "
        reason = Reason(
            "no_common_option",
            both + listing(theirs),
            "add a value that the other side accepts",
            public=not any(denying[value] for value in ours),
            public_message=both + listing(value for value in theirs if not denying[value]),
        )
    tier.report.unmet(f"option:{key}", reason)
    return []


def protocol_candidates(tier: Tier) -> Sequence[AgreedProtocol | None]:
    """Only None if neither side lists a protocol. An empty result has been reported."""
    ours, theirs = _by_name(tier.request.protocols), _by_name(tier.offer.protocols)
    if not ours and not theirs:
        return [None]
    candidates = []
    too_old: Reason | None = None
    for name in _in_order(ours, theirs, tier.request.strategy):
        floor = tier.rules.floors.get(name)
        for version in _shared_versions(tier, ours[name], theirs[name]):
            if floor is None or rank(version) >= rank(floor.version):
                candidates.append(AgreedProtocol(name, version))
            elif too_old is None:
                message = f"rule {floor.rule!r} needs {name} {floor.version} or later"
                too_old = Reason(
                    "policy_denied",
                    f"{message}, and the sides share only {version} or earlier",
                    f"upgrade to {name} {floor.version}",
                    floor.rule,
                )
    if not candidates:
        tier.report.unmet("protocol", too_old or _no_common_protocol(tier))
    return candidates


def _shared_versions(tier: Tier, ours: list[Protocol], theirs: list[Protocol]) -> list[str]:
    """Highest first. The first spelling wins, so the provider's come first."""
    named = [version for entry in (*theirs, *ours) for version in entry.named_versions]
    if floor := tier.rules.floors.get(ours[0].name):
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
    both = f"{tier.request.agent} speaks {_spell(ours)}; {tier.offer.agent} speaks "
    permitted = filter(None, (_permitted_part(tier, entry) for entry in theirs))
    return Reason(
        "no_common_protocol",
        both + _spell(theirs),
        "add a protocol and version that the other side speaks",
        public=all(_permitted_part(tier, entry) == entry for entry in ours),
        public_message=both + _spell(permitted),
    )


def _permitted_part(tier: Tier, entry: Protocol) -> Protocol | None:
    floor = tier.rules.floors.get(entry.name)
    if floor is None:
        return entry
    lowest = rank(floor.version)
    if entry.versions:
        versions = tuple(version for version in entry.versions if rank(version) >= lowest)
        return Protocol(entry.name, versions) if versions else None
    if entry.max and rank(entry.max) < lowest:
        return None
    if entry.min and rank(entry.min) >= lowest:
        return entry
    return Protocol(entry.name, min=floor.version, max=entry.max)


def _spell(entries: Iterable[Protocol]) -> str:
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


def _positions(values: Iterable[str]) -> dict[str, int]:
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def _in_order(ours: Iterable[str], theirs: Iterable[str], strategy: Strategy) -> list[str]:
    """What both sides list, ordered by the strategy and then by name."""
    requester, provider = _positions(ours), _positions(theirs)
    sides = {"requester": [requester], "provider": [provider], "balanced": [requester, provider]}
    return sorted(
        requester.keys() & provider.keys(),
        key=lambda value: (sum(side[value] for side in sides[strategy]), value),
    )
