"""Limits, the floors that a request puts under them, and the required model."""

from functools import partial

from capneg.engine._findings import Reason
from capneg.engine._tier import Tier, parties
from capneg_schemas.decision import Change, Who
from capneg_schemas.documents import Descriptor, matches


def agree_limits(tier: Tier) -> dict[str, int | float]:
    limits = {key: value for key, (value, _) in tier.rules.pool.ceilings.items()}
    for stated in (tier.request.limits, tier.offer.limits):
        for key, value in stated.items():
            limits[key] = min(value, limits.get(key, value))
    floors = tier.request.require.limits
    tier.budget.spend(len(limits) // 4 + 2 * len(floors))
    for key, floor in floors.items():
        if shortfall := _shortfall(tier, key, floor):
            explain = partial(_with_limit_fix, shortfall, key, limits.get(key))
            tier.report.unmet(f"limit:{key}", tier.explained(shortfall, explain))
        else:
            tier.report.met(f"limit:{key}", f"{limits[key]} reaches the floor of {floor}")
    return dict(sorted(limits.items()))


def _shortfall(tier: Tier, key: str, floor: int | float) -> Reason | None:
    provider = tier.offer.agent
    ceiling, rule = tier.rules.pool.ceilings.get(key, (floor, None))
    if ceiling < floor:
        message = f"rule {rule!r} caps it at {ceiling}, below the floor of {floor}"
        return Reason("policy_denied", message, f"lower the floor to {ceiling}", ("policy",), rule)
    if key not in tier.offer.limits:
        fix = f"drop the floor, or state the limit in {provider}'s descriptor"
        message = f"{provider} does not state it"
        return Reason("not_offered", message, fix, ("provider",), public=True)
    sides: list[tuple[Who, str, int | float]] = [
        ("provider", provider, tier.offer.limits[key]),
        ("requester", "the request", tier.request.limits.get(key, floor)),
    ]
    for who, owner, cap in sides:
        if cap < floor:
            message = f"{owner} caps it at {cap}, below the floor of {floor}"
            return Reason("below_floor", message, f"lower the floor to {cap}", (who,), public=True)
    return None


def _with_limit_fix(reason: Reason, key: str, lowest: int | float | None, tier: Tier) -> Reason:
    floor, path = tier.request.require.limits[key], ("limits", key)
    tier.budget.spend(len(tier.rules.matching))
    changes = []
    if tier.request.limits.get(key, floor) < floor:
        changes.append(Change("requester", "set", path, floor))
    if tier.offer.limits.get(key, -1) < floor:
        changes.append(Change("provider", "set", path, floor))
    low = (rule for rule in tier.rules.matching if rule.limits.get(key, floor) < floor)
    changes += [Change("policy", "set", path, floor, rule.name) for rule in low]
    return reason._replace(
        who=parties(change.who for change in changes),
        changes=tuple(changes),
        instead=f"lower the floor to {lowest}" if key in tier.offer.limits else "drop the floor",
    )


def runs_model(offer: Descriptor, pattern: str) -> bool:
    """Whether every model that may serve a call matches."""
    return bool(offer.model) and all(
        matches(pattern, each) for each in str(offer.model).splitlines()
    )


def check_model(tier: Tier) -> None:
    pattern, model = tier.request.require.model, tier.offer.model
    if pattern is None:
        return
    models = model.splitlines() if model else []
    message = f"{tier.offer.agent} " + (
        f"runs {' and '.join(models)}" if model else "states no model"
    )
    if runs_model(tier.offer, pattern):
        tier.report.met(f"model:{pattern}", message)
        return
    fix = "require another model, or ask another provider"
    reason = Reason("not_offered", message, fix, ("provider",), public=True)
    changes = (Change("requester", "set", ("require", "model"), "*" if models[1:] else model),)
    fuller = reason._replace(changes=changes, instead="ask another provider")
    tier.report.unmet(f"model:{pattern}", tier.explained(reason, lambda _: fuller))
