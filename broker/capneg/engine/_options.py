"""The option values that both sides and policy accept, best first."""

from functools import partial

from capneg.engine._changes import lifted_denials, smallest
from capneg.engine._order import in_order, positions
from capneg.engine._report import Reason, listing
from capneg.engine._rules import denial
from capneg.engine._tier import Tier
from capneg_schemas.decision import Change
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.terms import NONE


def option_keys(tier: Tier) -> list[str]:
    return sorted({*tier.request.options, *tier.offer.options, *tier.rules.pool.denied_options})


def accepted_values(side: Request | Descriptor, key: str) -> tuple[str, ...]:
    return side.options.get(key, (NONE,))


def option_candidates(tier: Tier) -> dict[str, list[str]]:
    """By key, in order of name. An empty list has been reported."""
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
    tier.report.unmet(f"option:{key}", tier.explained(reason, partial(_reconciled, reason, key)))
    return []


def _reconciled(reason: Reason, key: str, tier: Tier) -> Reason:
    ours, theirs = accepted_values(tier.request, key), accepted_values(tier.offer, key)

    def way_to(value: str) -> list[Change]:
        tier.budget.spend(1 + (len(ours) + len(theirs)) // 32)
        changes = [] if value in ours else [Change("requester", "add", ("options", key), value)]
        changes += [] if value in theirs else [Change("provider", "add", ("options", key), value)]
        return [*changes, *lifted_denials(tier.rules, "option", value, tier.budget, key)]

    return reason._replace(changes=smallest(map(way_to, (*theirs, *ours))))
