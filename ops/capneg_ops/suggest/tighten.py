"""Draw up the suggestion.

It is never broader than the policy in force: all that restricts is kept, and each new rule matches
one pair and allows a part of what that pair is allowed now. It passes: each case that had a call
is decided again under it, and its pair's rule is widened until the calls fit.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from capneg.engine._pool import KINDS, names_of
from capneg_ops.suggest import calls
from capneg_ops.suggest.calls import ALL_KINDS, NAMED, Doubt, Use
from capneg_ops.suggest.cover import clipped, is_within
from capneg_ops.suggest.drafts import Draft, Drafts, restrictions
from capneg_ops.suggest.evidence import Case, Evidence
from capneg_ops.suggest.retrial import Retrial, Win, lineage
from capneg_schemas.canonical import encode, read_document
from capneg_schemas.decision import Agreement, PathSet, holds
from capneg_schemas.documents import ACCESSES
from capneg_schemas.grant import MAX_TOKEN_LENGTH
from capneg_schemas.policy import Policy
from capneg_schemas.scopes.algebra import Patterns

_INLINE: Final = "inline"
"""A need: the agreement must stay in its token, as a plain guard denies one that it must fetch."""
_SURELY_INLINE: Final = MAX_TOKEN_LENGTH // 2
_NEVER_INLINE: Final = MAX_TOKEN_LENGTH * 3 // 4
_BYTES_PER_ANCESTOR: Final = 36


class Suggestion(NamedTuple):
    policy: Policy
    pairs: list[dict[str, Any]]


class _Link(NamedTuple):
    """A case, as the policy in force decides it."""

    case: Case
    win: Win
    draft: Draft


def suggest(policy: Policy, evidence: Evidence, *, keep_idle: bool = False) -> Suggestion:
    """With `keep_idle`, a request whose grants had no call still gets what it requires."""
    return _Tightener(policy, evidence).run(keep_idle)


class _Tightener:
    def __init__(self, policy: Policy, evidence: Evidence) -> None:
        self._policy, self._evidence = policy, evidence
        self._restrictions = restrictions(policy)
        self._pairs: dict[bytes, Drafts] = {}
        self._before = Retrial(evidence, lambda _: policy)
        self._draft_policy = lru_cache(maxsize=64)(self._policy_of_pair)
        self._after = Retrial(evidence, lambda case: self._draft_policy(self._drafts(case)))

    def run(self, keep_idle: bool) -> Suggestion:
        for case in self._evidence.cases():
            self._take(case, keep_idle)
        # What one case adds can displace a feature of another, so all are tried until none adds.
        while sum(self._mend(case) for case in self._evidence.cases(needed=True)):
            pass
        for case in self._evidence.cases(needed=False):
            if self._before.of(case.id) and not self._after.of(case.id):
                self._draft(case).note("idle_rejected", case.grants, case.example)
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
            [draft.comparison() for drafts in pairs for draft in drafts.by_skill.values()],
        )

    def _drafts(self, case: Case) -> Drafts:
        pair = case.inputs.requester, case.inputs.provider
        if (key := encode(pair)) not in self._pairs:
            self._pairs[key] = Drafts(self._policy, *pair)
        return self._pairs[key]

    def _draft(self, case: Case) -> Draft:
        return self._drafts(case).of(case.inputs.skill)

    def _policy_of_pair(self, drafts: Drafts) -> Policy:
        # No operator's rule can have the empty name.
        own = filter(None, [drafts.rule("")])
        return Policy((*own, *self._restrictions), self._policy.profiles)

    def _chain(self, case_id: int) -> list[_Link]:
        """The case and those that it was delegated from, all of which must hold what it needs."""
        links = []
        for case in lineage(self._evidence, case_id):
            if (win := self._before.of(case.id)) is None:
                return []
            links.append(_Link(case, win, self._draft(case)))
            if case.inputs.skill is not None:
                break
        return links

    def _take(self, case: Case, keep_idle: bool) -> None:
        draft, agreed, chain = self._draft(case), case.inputs.agreed, self._chain(case.id)
        draft.counts["grants"] += case.grants
        draft.count_granted(agreed, {a: _narrowest(getattr(agreed.scope, a)) for a in ACCESSES})
        if not chain:
            draft.note("rejected_now", case.grants, case.example)
        doubts: set[Doubt] = set()
        if gap := self._evidence.gap_in(case):
            doubts = {Doubt(kind, gap) for kind in ALL_KINDS}
            draft.note(gap, case.grants, case.example)
        is_needed = keep_idle or bool(gap)
        for result, items, times in self._evidence.calls_of(case.id):
            draft.counts[result] += times
            # An observed call gets through with any grant, but not without one.
            is_needed |= result != "denied"
            if result == "allowed":
                doubts.update(self._take_call(case, chain, items, times))
        if chain and is_needed:
            self._require(chain)
            for doubt in sorted(doubts):
                self._keep_granted(chain, doubt)

    def _take_call(
        self, case: Case, chain: Sequence[_Link], items: Sequence[str], times: int
    ) -> list[Doubt]:
        draft, found = self._draft(case), list(calls.needs(items, case.inputs.agreed))
        uses = [use for use in found if isinstance(use, Use)]
        uses = [use for use in uses if holds(case.inputs.agreed, use.kind, use.item)]
        for kind, item, _ in uses:
            if kind in NAMED:
                draft.used.tally(kind, item)
            else:
                draft.used.paths[kind].add_path(item)
        if not chain:
            return []
        if not all(holds(chain[0].win.agreed, kind, item) for kind, item, _ in uses):
            draft.note("denied_now", times, case.example)
            return []
        if not calls.is_from_gateway(items):
            self._evidence.add_need(case.id, _INLINE, "")
        for kind, item, is_tree in uses:
            if kind in NAMED:
                self._need_name(chain, kind, item, "covers_a_call")
                continue
            self._evidence.add_need(case.id, kind, item)
            for link in chain:
                link.draft.wanted.paths[kind].add_path(item, tree=is_tree)
                if link is not chain[0]:
                    link.draft.explain("delegated", kind, item)
        return [each for each in found if isinstance(each, Doubt)]

    def _need_name(self, chain: Sequence[_Link], kind: str, name: str, reason: str) -> None:
        for case, win, draft in chain:
            # Who asks for `bash` gets nothing from an allow of `bash:git`.
            if kind == "tool" and name not in win.agreed.tools:
                name = name.partition(":")[0]
            self._evidence.add_need(case.id, kind, name)
            draft.wanted.names[kind].add(name)
            draft.explain(reason if case is chain[0].case else "delegated", kind, name)

    def _need_pattern(self, chain: Sequence[_Link], access: str, pattern: str, why: str) -> None:
        pattern += "**" if pattern.endswith("/") else ""
        for link in chain:
            link.draft.wanted.paths[access].add_pattern(pattern)
            link.draft.explain(why if link is chain[0] else "delegated", access, pattern)

    def _require(self, chain: Sequence[_Link]) -> None:
        """Keep what the requests require, without which there would be no grant to call with."""
        for start, (case, win, draft) in enumerate(chain):
            if not self._evidence.mark_needed(case.id):
                return
            draft.is_needed, rest = True, chain[start:]
            for kind in KINDS:
                for name in names_of(kind, win.require):
                    self._need_name(rest, kind, name, "required")
            for access in ACCESSES:
                for pattern in win.require.scope.of(access):
                    self._need_pattern(rest, access, pattern, "required")
            if case.inputs.skill is not None and case.inputs.parent is not None:
                callers = self._chain(case.inputs.parent)
                self._need_name(callers, "skill", case.inputs.skill, "exchanged")
                self._require(callers)

    def _keep_granted(self, chain: Sequence[_Link], doubt: Doubt) -> None:
        case, win, draft = chain[0]
        for kind in (each for each in KINDS if each == doubt.kind):
            for name in names_of(kind, case.inputs.agreed):
                if name.startswith(doubt.prefix) and holds(win.agreed, kind, name):
                    self._need_name(chain, kind, name, doubt.reason)
        for access in (each for each in ACCESSES if each == doubt.kind):
            paths, allowed = getattr(case.inputs.agreed.scope, access), draft.in_force.allowed_paths
            for pattern in _narrowest(paths):
                if clipped(pattern, allowed(access)):
                    self._need_pattern(chain, access, pattern, doubt.reason)

    def _fault(self, case: Case) -> str | None:
        """How the case fares worse under the drafts than its calls can bear."""
        before, after = self._before.of(case.id), self._after.of(case.id)
        if not (before and after):
            return "refused"
        if (after.tier, after.agreed.protocol) != (before.tier, before.agreed.protocol):
            return "refused"
        fault = None
        for kind, item in self._evidence.needs_of(case.id):
            if kind == _INLINE:
                depth = len(lineage(self._evidence, case.id)) - 1
                fault = _INLINE if _outgrows_token(before.agreed, after.agreed, depth) else None
            elif not holds(after.agreed, kind, item):
                return "refused"
        return fault

    def _forget(self) -> None:
        self._draft_policy.cache_clear()
        self._after.of.cache_clear()

    def _mend(self, case: Case) -> bool:
        """Returns whether a draft was widened. The last resort is the allows that are in force."""
        if not self._fault(case):
            return False
        chain = self._chain(case.id)
        if self._fault(case) != _INLINE:
            self._restore_features(case, chain)
        covers = [cover for link in chain for cover in link.draft.wanted.paths.values()]
        while self._fault(case) and len(longest := max(covers, key=len)) > 1:
            longest.fold_to(len(longest) * 3 // 4)
            self._forget()
        if not self._fault(case):
            return True
        drafts = [self._draft(each) for each in lineage(self._evidence, case.id)]
        widened = [draft for draft in drafts if not draft.is_left_whole]
        for draft in widened:
            draft.is_left_whole = True
            draft.note("not_tightened", case.grants, case.example)
        self._forget()
        return bool(widened)

    def _restore_features(self, case: Case, chain: Sequence[_Link]) -> None:
        """A constraint can need a feature that is only wanted, and that no call names."""
        added = []
        for draft, name in _missing_features(chain):
            draft.wanted.names["feature"].add(name)
            added.append((draft, name))
        self._forget()
        target = self._fault(case)
        for draft, name in reversed(added):
            draft.wanted.names["feature"].remove(name)
            self._forget()
            if self._fault(case) != target:
                draft.wanted.names["feature"].add(name)
                draft.explain("constraint", "feature", name)
                self._forget()


def _missing_features(chain: Sequence[_Link]) -> Iterator[tuple[Draft, str]]:
    for _, win, draft in chain:
        for name in win.agreed.features:
            if name not in draft.wanted.names["feature"]:
                yield draft, name


def _outgrows_token(before: Agreement, after: Agreement, depth: int) -> bool:
    was, room = len(encode(before)), _SURELY_INLINE - depth * _BYTES_PER_ANCESTOR
    return was < _NEVER_INLINE and len(encode(after)) > max(was, room)


def _narrowest(paths: PathSet) -> Patterns:
    """One of the lists, each of which covers the whole set."""
    best = paths.within[0] if paths.within else ()
    for patterns in paths.within[1:]:
        best = patterns if is_within(patterns, best) else best
    return best
