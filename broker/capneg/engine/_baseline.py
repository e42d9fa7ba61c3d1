"""The tools that guards go on honouring while the broker is unreachable.

Every rule that states a baseline bounds it, and so does the grant that is being delegated.
"""

from collections.abc import Iterable, Iterator

from capneg.engine._rules import Rules, name_set
from capneg_schemas.decision import AgreedBaseline, Agreement, holds, in_baseline
from capneg_schemas.documents import Baseline, Descriptor, PinnedTools
from capneg_schemas.scopes import Budget


def agree_baseline(
    agreed: Agreement, offer: Descriptor, rules: Rules, budget: Budget
) -> AgreedBaseline | None:
    stated, parent = rules.pool.baselines, rules.parent
    # An exchanged grant serves a skill, and no skill is honoured in an outage.
    if not stated or rules.exchange_context or (parent and not parent.baseline):
        return None
    forms = [tool for each in stated for tool in each.tools if "*" not in tool]
    seconds = min(each.seconds for each in stated)
    if parent and parent.baseline:
        forms += parent.baseline.tools
        seconds = min(seconds, parent.baseline.seconds)
    budget.spend(len(forms) * (1 + len(agreed.tools) // 16))
    granted = {*agreed.tools, *(each for each in forms if holds(agreed, "tool", each))}
    tools = granted - set(_uncovered(granted, stated, offer, budget))
    if parent:
        budget.spend(len(tools) * (1 + len(parent.tools) // 16))
        tools = {tool for tool in tools if in_baseline(parent, tool)}
    return AgreedBaseline(tuple(sorted(tools)), seconds) if tools else None


def exceeds_baseline(agreed: Agreement, offer: Descriptor, rules: Rules, budget: Budget) -> bool:
    """Whether the agreement's baseline is more than the policy now gives."""
    held, stated = agreed.baseline, rules.pool.baselines
    return held is not None and (
        held.seconds > min((each.seconds for each in stated), default=0)
        or any(_uncovered(held.tools, stated, offer, budget))
    )


def _uncovered(
    tools: Iterable[str], stated: list[Baseline], offer: Descriptor, budget: Budget
) -> Iterator[str]:
    pinned, sets = PinnedTools(offer.tool_digests), [name_set("tool", b.tools) for b in stated]
    steps = 1 + sum(names.cost for names in sets) // 16
    for tool in tools:
        budget.spend(steps)
        if not all(names.covers(tool, pinned) for names in sets):
            yield tool
