"""Build the suggested policy.

It is never broader than the policy in force: all that restricts is kept, and each new rule matches
one pair and allows a part of what that pair is allowed now. It passes the recorded calls: each
scenario that had a call is decided again under it, and its pair's rule is widened until they fit.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from capneg._readers import read_document
from capneg.engine import KINDS, names_of
from capneg_ops.policy.suggest.drafts import (
    ALL_KINDS,
    NAMED,
    Draft,
    PairDrafts,
    PossibleUse,
    Use,
    is_from_gateway,
    needs_of_call,
    restrictions,
)
from capneg_ops.policy.suggest.evidence import Evidence, Redecider, Scenario, WinningTier, lineage
from capneg_ops.policy.suggest.paths import clipped, is_within
from capneg_ops.policy.suggest.statements import Observations, fate_of, shape_in
from capneg_schemas.decision import Agreement, PathSet, holds
from capneg_schemas.documents import ACCESSES, Policy, plain_feature
from capneg_schemas.encoding import encode
from capneg_schemas.grant import MAX_TOKEN_LENGTH
from capneg_schemas.scopes import Patterns

_INLINE: Final = "inline"
"""A need: the agreement must stay in its token, as a plain guard denies one that it must fetch."""
_SURELY_INLINE: Final = MAX_TOKEN_LENGTH // 2
_NEVER_INLINE: Final = MAX_TOKEN_LENGTH * 3 // 4
_BYTES_PER_ANCESTOR: Final = 36


class Suggestion(NamedTuple):
    policy: Policy
    pairs: list[dict[str, Any]]


class _Decided(NamedTuple):
    """A scenario, as the policy in force decides it."""

    scenario: Scenario
    winner: WinningTier
    draft: Draft


def suggest(policy: Policy, evidence: Evidence, *, keep_idle: bool = False) -> Suggestion:
    """With `keep_idle`, a request whose grants had no call still gets what it requires."""
    return _Tightener(policy, evidence).run(keep_idle)


class _Tightener:
    def __init__(self, policy: Policy, evidence: Evidence) -> None:
        self._policy, self._evidence = policy, evidence
        self._restrictions = restrictions(policy)
        self._pairs: dict[bytes, PairDrafts] = {}
        self._observations: dict[tuple[str, str], Observations] = defaultdict(Observations)
        self._before = Redecider(evidence, lambda _: policy)
        self._draft_policy = lru_cache(maxsize=64)(self._policy_of_pair)
        self._after = Redecider(
            evidence, lambda scenario: self._draft_policy(self._drafts(scenario))
        )

    def run(self, keep_idle: bool) -> Suggestion:
        for scenario in self._evidence.scenarios():
            self._add_scenario(scenario, keep_idle)
        # What one scenario adds can displace a feature of another, so repeat until none adds.
        while sum(
            self._widen_until_it_passes(scenario)
            for scenario in self._evidence.scenarios(needed=True)
        ):
            pass
        for scenario in self._evidence.scenarios(needed=False):
            if self._before.of(scenario.id) and not self._after.of(scenario.id):
                self._draft(scenario).note("idle_rejected", scenario.grants, scenario.example)
        pairs = [drafts for _, drafts in sorted(self._pairs.items())]
        rules, taken = [], {rule.name for rule in self._restrictions}
        for drafts in pairs:
            first = next(iter(drafts.by_skill.values())).in_force
            name = f"{first.requester}-uses-{first.provider}"
            while name in taken:
                name += "-too"
            if rule := drafts.rule(name):
                rules.append(rule)
                taken.add(name)
        whole = Policy((*rules, *self._restrictions), self._policy.profiles)
        return Suggestion(
            read_document(encode(whole), Policy, "the suggested policy").value,
            [each for drafts in pairs for each in drafts.comparisons()],
        )

    def _drafts(self, scenario: Scenario) -> PairDrafts:
        pair = scenario.inputs.requester, scenario.inputs.provider
        if (key := encode(pair)) not in self._pairs:
            observations = self._observations[pair[0].name, pair[1].name]
            self._pairs[key] = PairDrafts(self._policy, *pair, observations)
        return self._pairs[key]

    def _holding_for(self, scenario: Scenario) -> list[Observations]:
        """Of each pair whose statements would hold for the scenario's calls: they are inherited,
        and a caller's follow it into an exchange."""
        provider = scenario.inputs.provider.name
        pairs = {
            (each.inputs.requester.name, name)
            for each in lineage(self._evidence, scenario.id)
            for name in (each.inputs.provider.name, provider)
        }
        return [self._observations[pair] for pair in sorted(pairs)]

    def _draft(self, scenario: Scenario) -> Draft:
        return self._drafts(scenario).of(scenario.inputs.skill)

    def _policy_of_pair(self, drafts: PairDrafts) -> Policy:
        # No operator's rule can have the empty name.
        own = filter(None, [drafts.rule("")])
        return Policy((*own, *self._restrictions), self._policy.profiles)

    def _chain(self, scenario_id: int) -> list[_Decided]:
        """The scenario and those it was delegated from, which must all hold what it needs."""
        links = []
        for scenario in lineage(self._evidence, scenario_id):
            if (winner := self._before.of(scenario.id)) is None:
                return []
            links.append(_Decided(scenario, winner, self._draft(scenario)))
            if scenario.inputs.skill is not None:
                break
        return links

    def _add_scenario(self, scenario: Scenario, keep_idle: bool) -> None:
        draft, agreed, chain = (
            self._draft(scenario),
            scenario.inputs.agreed,
            self._chain(scenario.id),
        )
        draft.counts["grants"] += scenario.grants
        draft.count_granted(agreed, {a: _narrowest(getattr(agreed.scope, a)) for a in ACCESSES})
        if not chain:
            draft.note("rejected_now", scenario.grants, scenario.example)
        possible_uses: set[PossibleUse] = set()
        if gap := self._evidence.gap_in(scenario):
            possible_uses = {PossibleUse(kind, gap) for kind in ALL_KINDS}
            draft.note(gap, scenario.grants, scenario.example)
            for observations in self._holding_for(scenario):
                observations.has_gap = True
        is_needed = keep_idle or bool(gap)
        for result, items, times in self._evidence.calls_of(scenario.id):
            draft.counts[result] += times
            # An observed call gets through with any grant, but not without one.
            is_needed |= result != "denied"
            if result == "allowed":
                possible_uses.update(self._add_call(scenario, chain, items, times))
        if chain and is_needed:
            self._require(chain)
            for possible in sorted(possible_uses):
                self._keep_granted(chain, possible)

    def _add_call(
        self, scenario: Scenario, chain: Sequence[_Decided], items: Sequence[str], times: int
    ) -> list[PossibleUse]:
        draft, found = self._draft(scenario), list(needs_of_call(items, scenario.inputs.agreed))
        uses = [use for use in found if isinstance(use, Use)]
        uses = [use for use in uses if holds(scenario.inputs.agreed, use.kind, use.item)]
        for kind, item, _ in uses:
            if kind in NAMED:
                draft.used.tally(kind, item)
            else:
                draft.used.paths[kind].add_path(item)
        if not chain:
            return []
        now, tools = chain[0].winner.agreed, [use.item for use in uses if use.kind == "tool"]
        if not all(holds(now, kind, item) for kind, item, _ in uses) or any(
            fate_of(tool, items, scenario.inputs.agreed, now) == "denied" for tool in tools
        ):
            draft.note("denied_now", times, scenario.example)
            return []
        shape = shape_in(items)
        for observations in self._holding_for(scenario):
            observations.has_gap |= PossibleUse("tool", "clipped") in found
            for tool in tools:
                observations.add(tool, shape.data if shape else None, times)
        if not is_from_gateway(items):
            self._evidence.add_need(scenario.id, _INLINE, "")
        for kind, item, is_tree in uses:
            if kind in NAMED:
                self._need_name(chain, kind, item, "covers_a_call")
                continue
            self._evidence.add_need(scenario.id, kind, item)
            for link in chain:
                link.draft.wanted.paths[kind].add_path(item, tree=is_tree)
                if link is not chain[0]:
                    link.draft.explain("delegated", kind, item)
        return [each for each in found if isinstance(each, PossibleUse)]

    def _need_name(self, chain: Sequence[_Decided], kind: str, name: str, reason: str) -> None:
        for scenario, winner, draft in chain:
            # Who asks for `bash` gets nothing from an allow of `bash:git`.
            if kind == "tool" and name not in winner.agreed.tools:
                name = name.partition(":")[0]
            elif kind == "feature" and name not in winner.agreed.features:
                name = plain_feature(name)
            if kind == "tool" and name in winner.agreed.tool_digests:
                draft.pins[name] = winner.agreed.tool_digests[name]
            self._evidence.add_need(scenario.id, kind, name)
            draft.wanted.names[kind].add(name)
            draft.explain(reason if scenario is chain[0].scenario else "delegated", kind, name)

    def _need_pattern(self, chain: Sequence[_Decided], access: str, pattern: str, why: str) -> None:
        pattern += "**" if pattern.endswith("/") else ""
        for link in chain:
            link.draft.wanted.paths[access].add_pattern(pattern)
            link.draft.explain(why if link is chain[0] else "delegated", access, pattern)

    def _require(self, chain: Sequence[_Decided]) -> None:
        """Keep what the requests require, without which there would be no grant to call with."""
        for start, (scenario, winner, draft) in enumerate(chain):
            if not self._evidence.mark_needed(scenario.id):
                return
            draft.is_needed, rest = True, chain[start:]
            for kind in KINDS:
                for name in names_of(kind, winner.require):
                    self._need_name(rest, kind, name, "required")
            for access in ACCESSES:
                for pattern in winner.require.scope.of(access):
                    self._need_pattern(rest, access, pattern, "required")
            if scenario.inputs.skill is not None and scenario.inputs.parent is not None:
                callers = self._chain(scenario.inputs.parent)
                self._need_name(callers, "skill", scenario.inputs.skill, "exchanged")
                self._require(callers)

    def _keep_granted(self, chain: Sequence[_Decided], possible: PossibleUse) -> None:
        scenario, winner, draft = chain[0]
        for kind in (each for each in KINDS if each == possible.kind):
            for name in names_of(kind, scenario.inputs.agreed):
                if name.startswith(possible.prefix) and holds(winner.agreed, kind, name):
                    self._need_name(chain, kind, name, possible.reason)
        for access in (each for each in ACCESSES if each == possible.kind):
            paths, allowed = (
                getattr(scenario.inputs.agreed.scope, access),
                draft.in_force.allowed_paths,
            )
            for pattern in _narrowest(paths):
                if clipped(pattern, allowed(access)):
                    self._need_pattern(chain, access, pattern, possible.reason)

    def _regression(self, scenario: Scenario) -> str | None:
        """Why the scenario's calls would fail under the drafts, or None if they would pass."""
        before, after = self._before.of(scenario.id), self._after.of(scenario.id)
        if not (before and after):
            return "refused"
        if (after.tier, after.agreed.protocol) != (before.tier, before.agreed.protocol):
            return "refused"
        fault = None
        for kind, item in self._evidence.needs_of(scenario.id):
            if kind == _INLINE:
                depth = len(lineage(self._evidence, scenario.id)) - 1
                fault = _INLINE if _outgrows_token(before.agreed, after.agreed, depth) else None
            elif not holds(after.agreed, kind, item):
                return "refused"
        return fault

    def _clear_caches(self) -> None:
        self._draft_policy.cache_clear()
        self._after.of.cache_clear()

    def _widen_until_it_passes(self, scenario: Scenario) -> bool:
        """Returns whether a draft was widened. The last resort is the allows that are in force."""
        if not self._regression(scenario):
            return False
        chain = self._chain(scenario.id)
        if self._regression(scenario) != _INLINE:
            self._restore_features(scenario, chain)
        if self._passes_by_withholding(scenario):
            return True
        covers = [cover for link in chain for cover in link.draft.wanted.paths.values()]
        while self._regression(scenario) and len(longest := max(covers, key=len)) > 1:
            longest.fold_to(len(longest) * 3 // 4)
            self._clear_caches()
        if self._passes_by_withholding(scenario):
            return True
        drafts = [self._draft(each) for each in lineage(self._evidence, scenario.id)]
        widened = [draft for draft in drafts if not draft.is_left_whole]
        for draft in widened:
            draft.is_left_whole = True
            draft.note("not_tightened", scenario.grants, scenario.example)
        self._clear_caches()
        return self._passes_by_withholding(scenario) or bool(widened)

    def _passes_by_withholding(self, scenario: Scenario) -> bool:
        """Withhold only the statements that stand in the way, and none if that is not enough.

        A statement can clash with a request's own, or make an agreement outgrow its token.
        """
        if not self._regression(scenario):
            return True
        holding = self._holding_for(scenario)
        stating = [(each.withheld, tool) for each in holding for tool in each.stating()]
        for withheld, tool in stating:
            withheld.add(tool)
        self._clear_caches()
        passes = not self._regression(scenario)
        for withheld, tool in stating:
            withheld.remove(tool)
            self._clear_caches()
            if passes and self._regression(scenario):
                withheld.add(tool)
                self._clear_caches()
        return passes

    def _restore_features(self, scenario: Scenario, chain: Sequence[_Decided]) -> None:
        """A constraint can need a feature that is only wanted, and that no call names."""
        added = []
        for draft, name in _missing_features(chain):
            draft.wanted.names["feature"].add(name)
            added.append((draft, name))
        self._clear_caches()
        target = self._regression(scenario)
        for draft, name in reversed(added):
            draft.wanted.names["feature"].remove(name)
            self._clear_caches()
            if self._regression(scenario) != target:
                draft.wanted.names["feature"].add(name)
                draft.explain("constraint", "feature", name)
                self._clear_caches()


def _missing_features(chain: Sequence[_Decided]) -> Iterator[tuple[Draft, str]]:
    for _, winner, draft in chain:
        for name in winner.agreed.features:
            if name not in draft.wanted.names["feature"]:
                yield draft, name


def _outgrows_token(before: Agreement, after: Agreement, depth: int) -> bool:
    was, room = len(encode(before)), _SURELY_INLINE - depth * _BYTES_PER_ANCESTOR
    return was < _NEVER_INLINE and len(encode(after)) > max(was, room)


def _narrowest(paths: PathSet) -> Patterns:
    """The narrowest of the lists in `within`, each of which covers the whole set."""
    best = paths.within[0] if paths.within else ()
    for patterns in paths.within[1:]:
        best = patterns if is_within(patterns, best) else best
    return best
