"""Reviewing an agreement, meeting two offers and bounding a child, against a brute-force model.

For a longer run, set REVIEW_SEEDS.
"""

import collections
import copy
import functools
import os

import pytest

from capneg import engine
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.model.decision import ACCESSES
from tests.model.generate import FORBIDS, PATTERNS, Dice
from tests.model.names import covers, version_key
from tests.model.policy import Rules
from tests.model.review import ALL_PATHS, beyond, paths_beyond, usable
from tests.support.sweep import FEW_SEEDS, seeds

pytestmark = pytest.mark.sampled

SEEDS = int(os.environ.get("REVIEW_SEEDS", seeds(60, full=100, few=20)))
NOW = 1_800_000_000
RECASED = ["/P/**", "/p/SRC/**", "/p/SRC", "/**/*.PY", "/**/.ENV", "/Q/**", "/[P]/src/"]

Scene = collections.namedtuple("Scene", "seed request descriptor policy agreement")


class Mutator(Dice):
    def recased(self, document):
        """Add paths that differ from the usual ones only in their letter case."""
        document = copy.deepcopy(document)
        scope = document.get("want", document).setdefault("scope", {})
        for access in ACCESSES:
            scope[access] = scope.get(access, []) + self.some(RECASED, 0, 1)
        return document

    def wide_scope(self):
        # Long lists of patterns cost the most time, and the scope's own tests cover them.
        return {access: patterns[-2:] for access, patterns in super().wide_scope().items()}

    def wishes(self):
        request = self.request()
        request["want"] = self.ask(0.9, wildcards=True)
        return self.recased(request)

    def forbid(self):
        return self.some([*FORBIDS, *RECASED], 1, 1)

    def mutated_descriptor(self, descriptor):
        changed, other = copy.deepcopy(descriptor), self.descriptor()
        key = self.choice(sorted(descriptor.keys() | other.keys()))
        if key == "agent":
            changed.setdefault("scope", {})["forbid"] = self.forbid()
        elif isinstance(changed.get(key), list) and changed[key] and self.chance(0.6):
            changed[key].remove(self.choice(changed[key]))
        elif key in other:
            changed[key] = other[key]
        else:
            del changed[key]
        return changed

    def mutated_policy(self, policy):
        rules = copy.deepcopy(policy["rules"]) if policy else []
        if not rules or self.chance(0.2):
            return self.policy()
        rule, other = self.choice(rules), self.rule(0)
        key = self.choice(sorted(rule.keys() | other.keys()))
        if key == "name":
            rule["deny"] = {"scope": self.choice([self.forbid(), {"read": self.forbid()}])}
        elif key in other:
            rule[key] = other[key]
        else:
            del rule[key]
        return {"rules": rules}


def as_descriptor(document):
    return convert(document, Descriptor, "descriptor")


def rules_of(policy):
    law = policy and convert(policy, Policy, "policy")
    return engine.Rules(law, engine.Party("planner", {}), engine.Party("coder", {}))


def agree(request, offer, policy=None, now=NOW):
    asking = request if isinstance(request, Request) else convert(request, Request, "request")
    return engine.judge(asking, offer, rules_of(policy), now).at(now).decision


def plain(decision):
    return decision.to_dict()["agreed"]


def meaning(decision):
    """What two agreements share if they differ only in how they are written."""
    agreed = plain(decision)
    return agreed and agreed | {"scope": [usable(agreed["scope"][access]) for access in ACCESSES]}


@functools.cache
def scenes():
    found = []
    for seed in range(SEEDS):
        dice = Mutator(seed)
        request, descriptor, policy = dice.wishes(), dice.recased(dice.descriptor()), dice.policy()
        request["forbid"] = request.get("forbid", []) + dice.some(RECASED, 0, 1)
        decision = agree(request, as_descriptor(descriptor), policy)
        if decision.agreed:
            found.append(Scene(seed, request, descriptor, policy, decision))
    assert len(found) > SEEDS / 3
    return found


def excess(decision, descriptor, policy, seconds_left):
    offer, end = as_descriptor(descriptor), NOW + decision.agreed.ttl_seconds
    return engine.excess(decision.agreed, end, offer, rules_of(policy), end - seconds_left)


@functools.cache
def reviews():
    """For each agreement under changed documents: what the engine and the model object to."""
    found = []
    for seed, _, descriptor, policy, decision in scenes():
        dice, lifetime = Mutator(seed), decision.agreed.ttl_seconds
        dice.seed(f"changes {seed}")
        changes = [(dice.mutated_descriptor(descriptor), policy) for _ in range(6)]
        changes += [(descriptor, dice.mutated_policy(policy)) for _ in range(5)]
        for documents in [*changes, (dice.descriptor(), dice.policy())]:
            left = min(lifetime, dice.choice([lifetime, lifetime, 30, 31]))
            expected = beyond(plain(decision), left, "planner", *documents)
            found.append((seed, excess(decision, *documents, left), expected, documents))
    return found


def test_a_fresh_agreement_has_no_excess_under_its_own_documents():
    for seed, _, descriptor, policy, decision in scenes():
        lifetime = decision.agreed.ttl_seconds
        assert excess(decision, descriptor, policy, lifetime) is None, seed
        assert beyond(plain(decision), lifetime, "planner", descriptor, policy) == [], seed


def test_an_agreement_with_no_excess_is_still_offered_and_allowed():
    assert [each for each in reviews() if each[1] is None and each[2]] == []


def is_a_doubt_about_case(found, agreed, descriptor, policy):
    """The review errs safely on paths that the agreement keeps out only through their letter case,
    and near a forbid that has a class."""
    if not (found and found[1].startswith("paths")):
        return False
    rules = Rules({"agent": "planner"}, descriptor, policy)
    access = found[1].split()[-1]
    forbids = descriptor.get("scope", {}).get("forbid", []) + rules.denied_paths(access)
    forbids += agreed["scope"][access]["except"]
    in_exact_case = paths_beyond(agreed, descriptor, rules, ALL_PATHS.granted)
    return any("[" in pattern for pattern in forbids) or any(in_exact_case)


def test_an_agreement_that_is_still_offered_and_allowed_has_no_excess():
    agreements = {scene.seed: plain(scene.agreement) for scene in scenes()}
    alarms = [each for each in reviews() if each[1] and not each[2]]
    for seed, found, _, documents in alarms:
        assert is_a_doubt_about_case(found, agreements[seed], *documents), (seed, found)
    assert len(alarms) < len(reviews()) / 100


def test_each_way_of_being_too_broad_is_the_only_one_in_some_review():
    kinds = [{kind for kind, _ in expected} for _, _, expected, _ in reviews()]
    alone = collections.Counter(kind for each in kinds if len(each) == 1 for kind in each)
    names = ["tools", "skills", "features"]
    for kind in ["lifetime", "path", "protocol", "option", "constraint", "limit", *names]:
        assert FEW_SEEDS or alone[kind] >= 2, alone
    assert 0.3 < kinds.count(set()) / len(kinds) < 0.8


def test_a_pair_that_is_no_longer_admitted_loses_even_an_empty_agreement():
    descriptor = {"agent": "coder"}
    decision = agree({"agent": "planner"}, as_descriptor(descriptor))
    assert excess(decision, descriptor, {"rules": [{"name": "r", "allow": {}}]}, 1) is None
    assert excess(decision, descriptor, {"rules": [{"name": "r"}]}, 1)


@pytest.mark.parametrize("who", ["policy", "provider"])
def test_a_new_forbid_takes_back_tools_that_had_no_limit_on_their_paths(who):
    descriptor = {"agent": "coder", "tools": ["read"]}
    rule = {"name": "r", "allow": {"tools": ["*"]}}
    request = {"agent": "planner", "want": {"tools": ["*"]}}
    before = agree(request, as_descriptor(descriptor), {"rules": [rule]})
    if who == "policy":
        rule |= {"deny": {"scope": ["/p/secrets"]}}
    else:
        descriptor |= {"scope": {"forbid": ["/p/secrets"]}}
    after = agree(request, as_descriptor(descriptor), {"rules": [rule]})
    assert (before.agreed.scope.is_restricted, after.agreed.scope.is_restricted) == (False, True)
    assert excess(before, descriptor, {"rules": [rule]}, 1)[0] == who
    assert excess(after, descriptor, {"rules": [rule]}, 1) is None


@functools.cache
def meetings():
    found = []
    for scene in scenes():
        dice = Mutator(scene.seed)
        dice.seed(f"replicas {scene.seed}")
        twin = dice.mutated_descriptor(dice.mutated_descriptor(scene.descriptor))
        for other in (twin, dice.recased(dice.descriptor())):
            sides = dice.sample([scene.descriptor, other], 2)
            found.append((scene, sides, engine.meet(*map(as_descriptor, sides))))
    return found


def test_an_agreement_with_two_offers_permits_nothing_that_either_does_not():
    agreements = 0
    for scene, sides, common in meetings():
        decision = common and agree(scene.request, common, scene.policy)
        if agreed := decision and plain(decision):
            agreements += 1
            for side in sides:
                left = agreed["ttl_seconds"]
                assert beyond(agreed, left, "planner", side, scene.policy) == [], scene.seed
    assert agreements > len(meetings()) / 2


def test_an_agreement_that_both_offers_serve_is_served_by_what_they_share():
    served = 0
    for scene, sides, common in meetings():
        agreed, rules = scene.agreement.agreed, rules_of(scene.policy)
        left = agreed.ttl_seconds
        both = not any(beyond(plain(scene.agreement), left, "planner", s, None) for s in sides)
        found = engine.excess(agreed, NOW + left, common, rules, NOW) if common else ("", "all")
        if not any(is_a_doubt_about_case(found, plain(scene.agreement), s, None) for s in sides):
            assert (found is None) == both, (scene.seed, found)
        served += both
    assert 0.1 < served / len(meetings()) < 0.9


def test_two_offers_share_every_name_and_path_that_both_have():
    for scene, sides, common in meetings():
        if common is None:
            continue
        for kind in ("tools", "skills", "features"):
            offers = [side.get(kind, []) for side in sides]
            for name in offers[0] + offers[1]:
                in_both = all(any(covers(kind, o, name) for o in each) for each in offers)
                in_common = any(covers(kind, o, name) for o in getattr(common, kind))
                assert in_common == in_both, (scene.seed, name)
        for access in ACCESSES:
            scopes = [side.get("scope", {}) for side in sides]
            both = {
                "within": [scope.get(access, []) for scope in scopes],
                "except": [path for scope in scopes for path in scope.get("forbid", [])],
            }
            shared = {
                "within": common.scope.lists(access),
                "except": common.scope.forbidden(access),
            }
            assert ALL_PATHS.example(usable(shared) ^ usable(both)) is None, scene.seed


def delegated(parent, request, descriptor, policy=None, *, ends=None, now=NOW):
    offer = as_descriptor(descriptor)
    bound = engine.as_offer(parent.agreed, offer, ends or NOW + parent.agreed.ttl_seconds)
    asking = engine.inheriting(convert(request, Request, "request"), parent.agreed)
    return agree(asking, engine.meet(offer, bound), policy, now)


def assert_within(child, parent, seed):
    assert child["protocol"] == parent["protocol"] or (
        child["protocol"]["name"] == parent["protocol"]["name"]
        and version_key(child["protocol"]["version"]) == version_key(parent["protocol"]["version"])
    ), seed
    assert child["options"] == parent["options"], seed
    for kind in ("tools", "skills", "features"):
        for name in child[kind]:
            assert any(covers(kind, held, name) for held in parent[kind]), (seed, name)
    for key, most in parent["limits"].items():
        assert child["limits"][key] <= most, (seed, key)
    for access in ACCESSES:
        more = usable(child["scope"][access]) & ~usable(parent["scope"][access])
        assert ALL_PATHS.example(more) is None, (seed, access)


def test_no_child_or_grandchild_permits_what_its_parent_does_not():
    with_paths = collections.Counter()
    for seed, _, descriptor, policy, root in scenes():
        dice, parent, now, ends = Mutator(seed), root, NOW, NOW + root.agreed.ttl_seconds
        dice.seed(f"children {seed}")
        for depth in (1, 2):
            # Greedy, and under a policy of its own, so that only the parent holds it back.
            paths = {
                access: [dice.choice(["/**"] * 20 + PATTERNS + RECASED * 2)] for access in ACCESSES
            }
            request = dice.wishes() if dice.chance(0.3) else {"agent": "planner", "want": {}}
            request["want"] |= {"tools": ["*", "bash", "bash:rm"], "skills": ["*"], "scope": paths}
            law, now = dice.choice([None, None, policy, dice.policy()]), now + 5
            child = delegated(parent, request, descriptor, law, ends=ends, now=now)
            if not (agreed := plain(child)):
                break
            assert_within(agreed, plain(parent), seed)
            assert now + agreed["ttl_seconds"] <= ends, seed
            assert beyond(agreed, agreed["ttl_seconds"], "planner", descriptor, law) == [], seed
            with_paths[depth] += any(usable(agreed["scope"][access]) for access in ACCESSES)
            parent, ends = child, now + agreed["ttl_seconds"]
    assert min(with_paths[1], with_paths[2]) > len(scenes()) / 6, with_paths


def test_a_child_that_asks_for_all_of_its_parent_gets_it():
    for seed, _, descriptor, policy, parent in scenes():
        names = {kind: plain(parent)[kind] for kind in ("tools", "skills", "features")}
        want = {"scope": {access: ["/**"] for access in ACCESSES}}
        request = {"agent": "planner", "require": names, "want": want, "ttl": "2h"}
        assert meaning(delegated(parent, request, descriptor, policy)) == meaning(parent), seed


@pytest.mark.parametrize(
    ("forbid", "asked", "path"),
    [
        ("/p/secret", "/p/SECRET/**", "/p/SECRET/key"),
        ("/p/SECRET", "/p/secret/*", "/p/secret/key"),
        ("/**/*.pem", "/p/*.PEM", "/p/a.PEM"),
        ("/p/[a-c]", "/p/B", "/p/B"),
        ("/p/été", "/p/ÉTÉ/**", "/p/ÉTÉ/a"),
        ("/p/key", "/p/\N{KELVIN SIGN}ey", "/p/\N{KELVIN SIGN}ey"),
        ("/p/[ß]", "/p/ss", "/p/ss"),
        ("/p/.?h", "/p/.ssh/**", "/p/.ssh/id"),
        ("/p/.ssh", "/p/.?h/**", "/p/.ßh/id"),
    ],
)
def test_a_forbid_holds_in_another_letter_case_for_a_child_and_in_a_review(forbid, asked, path):
    descriptor = {"agent": "coder", "scope": {"read": ["/p/**"]}}
    everything = {"agent": "planner", "want": {"scope": {"read": ["/p/**"]}}}
    parent = agree(everything | {"forbid": [forbid]}, as_descriptor(descriptor))
    request = {"agent": "planner", "want": {"scope": {"read": [asked]}}}
    assert not parent.allows(read=path)
    assert not delegated(parent, request, descriptor).allows(read=path)

    earlier = agree(request, as_descriptor(descriptor))
    assert earlier.allows(read=path)
    assert excess(earlier, descriptor | {"scope": {"read": ["/p/**"], "forbid": [forbid]}}, None, 1)


def test_every_tier_of_a_child_takes_the_options_of_its_parent_where_it_is_silent():
    options = {"encoding": ["json"], "compression": ["zstd"]}
    descriptor = {"agent": "coder", "options": options}
    parent = agree({"agent": "planner", "options": options}, as_descriptor(descriptor))
    fallback = {"require": {}, "options": {"encoding": ["json"]}}
    request = {"agent": "planner", "require": {"tools": ["bash"]}, "fallback": [fallback]}
    child = delegated(parent, request, descriptor)
    assert (child.tier, child.agreed and child.agreed.options) == (1, parent.agreed.options)


def test_a_pin_that_only_one_of_two_offers_has_is_no_excess_under_either():
    # Or a rolling deploy that stops stating pins would end grants that both versions served.
    unpinned = {"agent": "coder", "tools": ["bash"]}
    pinned = unpinned | {"tool_digests": {"bash": "sha256:" + "a" * 64}}
    common = engine.meet(as_descriptor(pinned), as_descriptor(unpinned))
    decision = agree({"agent": "planner", "want": {"tools": ["bash"]}}, common)
    assert [excess(decision, side, None, 1) for side in (pinned, unpinned)] == [None, None]
