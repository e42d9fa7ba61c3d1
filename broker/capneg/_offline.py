"""The decision without servers."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from capneg._clock import now_millis
from capneg.engine import ExchangeContext, Party, Rules, assume_verified, expand, following, judge
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor, Exact, Labels, Policy, Request, convert

_Seconds: Any = int | float


def decide(
    request: Mapping[str, Any],
    descriptor: Mapping[str, Any],
    policy: Mapping[str, Any] | None = None,
    *,
    requester_labels: Mapping[str, str] | None = None,
    provider_labels: Mapping[str, str] | None = None,
    now: float | None = None,
    skill: str | None = None,
    verified: bool = False,
) -> Decision:
    """Decide as the broker would, with complete findings. With no policy nothing is restricted.

    The labels stand in for those that the agents were enrolled with, and `now` (Unix seconds) for
    the clock. With `skill`, it decides an exchange for that skill, with no caller's denies.
    With `verified`, it decides as if a probe had found all of the descriptor true.
    A refusal is returned, not raised; a malformed document raises `InvalidInput`.
    """
    asking = convert(request, Request, "request")
    offer = convert(descriptor, Descriptor, "descriptor")
    checked_policy = None if policy is None else convert(policy, Policy, "policy")
    rules = Rules(
        checked_policy,
        Party(asking.agent, convert(requester_labels or {}, Labels, "requester_labels")),
        Party(offer.agent, convert(provider_labels or {}, Labels, "provider_labels")),
        exchange_context=None if skill is None else ExchangeContext(convert(skill, Exact, "skill")),
    )
    seconds = now_millis() // 1000 if now is None else int(convert(now, _Seconds, "now"))
    asking, offer = (
        expand(asking, checked_policy, "request"),
        expand(offer, checked_policy, "descriptor"),
    )
    asking = following(asking, offer) if rules.exchange_context else asking
    rules = rules.with_verified(assume_verified(offer)) if verified else rules
    # The engine shares parts between decisions, and the caller may change this one.
    return deepcopy(judge(asking, offer, rules, seconds).at(seconds).decision)
