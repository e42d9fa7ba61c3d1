"""Limits, the floors that a request puts under them, and the required model."""

from capneg.engine._report import Reason
from capneg.engine._tier import Tier
from capneg_schemas.names import matches


def agree_limits(tier: Tier) -> dict[str, int | float]:
    limits = {key: value for key, (value, _) in tier.rules.ceilings.items()}
    for stated in (tier.request.limits, tier.offer.limits):
        for key, value in stated.items():
            limits[key] = min(value, limits.get(key, value))
    floors = tier.request.require.limits
    tier.budget.spend(len(limits) // 4 + 2 * len(floors))
    for key, floor in floors.items():
        if shortfall := _shortfall(tier, key, floor):
            tier.report.unmet(f"limit:{key}", shortfall)
        else:
            tier.report.met(f"limit:{key}", f"{limits[key]} reaches the floor of {floor}")
    return dict(sorted(limits.items()))


def _shortfall(tier: Tier, key: str, floor: int | float) -> Reason | None:
    provider = tier.offer.agent
    ceiling, rule = tier.rules.ceilings.get(key, (floor, None))
    if ceiling < floor:
        message = f"rule {rule!r} caps it at {ceiling}, below the floor of {floor}"
        return Reason("policy_denied", message, f"lower the floor to {ceiling}", rule)
    if key not in tier.offer.limits:
        fix = f"drop the floor, or state the limit in {provider}'s descriptor"
        return Reason("not_offered", f"{provider} does not state it", fix, public=True)
    for owner, limits in ((provider, tier.offer.limits), ("the request", tier.request.limits)):
        if limits.get(key, floor) < floor:
            message = f"{owner} caps it at {limits[key]}, below the floor of {floor}"
            return Reason("below_floor", message, f"lower the floor to {limits[key]}", public=True)
    return None


def check_model(tier: Tier) -> None:
    pattern, model = tier.request.require.model, tier.offer.model
    if pattern is None:
        return
    message = f"{tier.offer.agent} " + (f"runs {model}" if model else "states no model")
    if model and matches(pattern, model):
        tier.report.met(f"model:{pattern}", message)
    else:
        fix = "require another model, or ask another provider"
        tier.report.unmet(f"model:{pattern}", Reason("not_offered", message, fix, public=True))
