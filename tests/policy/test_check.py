"""`capneg policy check`: each finding beside a near miss, and its claims held against `decide`."""

import copy
import itertools
import json
import re

import pytest
import yaml

import capneg
from capneg_ops.policy import check as lint
from capneg_ops.policy.check.context import meet
from capneg_schemas.documents import Policy, convert, matches
from tests.model.generate import Dice
from tests.support.commands import command
from tests.support.processes import ROOT
from tests.support.sweep import seeds

NOW = 1_800_000_000
OPEN = "{allow: {tools: [a], features: [f, g]}}"
READER = "{allow: {tools: [read], scope: {read: [/p/**]}}}"
SERVED = "{match: {provider: rev}, allow: {skills: [review]}}"


def flaws_of(policy):
    return lint.check(convert(policy, Policy, "policy"), NOW)


def policy_of(rules, **more):
    parsed = yaml.load(f"[{rules}]", yaml.BaseLoader)
    return {"rules": [{"name": f"r{n}"} | rule for n, rule in enumerate(parsed)], **more}


def constrained(constraint, more=""):
    return f"{OPEN}, {{constraints: [{constraint}], {more}}}"


CASES = [
    ("{deny: {tools: [a]}}", "admits_nobody:None"),
    ("{match: {requester: '_a*'}, allow: {}}", "unmatchable:r0"),
    (f"{{match: {{provider: [ok, '{'a' * 64}*']}}, allow: {{}}}}", "unmatchable:r0"),
    (f"{{match: {{requester: '*_a', provider: {'a' * 63}}}, allow: {{}}}}", ""),
    (f"{OPEN}, {{match: {{requester: a}}}}", "idle_rule:r1"),
    (
        "{match: {requester: 'ab*'}, allow: {}}, {match: {requester: 'b*'}, max_ttl: 5}",
        "idle_rule:r1",
    ),
    ("{match: {requester: 'ab*'}, allow: {}}, {match: {requester: '*b'}, max_ttl: 5}", ""),
    (
        (
            "{match: {provider_labels: {t: 'a*'}}, allow: {}},"
            "{match: {provider_labels: {t: b}}, max_ttl: 5}"
        ),
        "idle_rule:r1",
    ),
    # Cancelled allows.
    ("{allow: {tools: ['read_*']}}, {deny: {tools: ['r*']}}", "cancelled_allow:r0"),
    ("{allow: {tools: ['r*']}}, {deny: {tools: ['read_*']}}", ""),
    ("{allow: {tools: [bash]}}, {deny: {tools: ['bash:*']}}", "cancelled_allow:r0"),
    ("{allow: {tools: ['a*']}}, {deny: {tools: ['a*:*']}}", "cancelled_allow:r0"),
    ("{allow: {features: ['prompts:a']}}, {deny: {features: [prompts]}}", "cancelled_allow:r0"),
    ("{allow: {features: [prompts]}}, {deny: {features: ['prompts:*']}}", "cancelled_allow:r0"),
    ("{allow: {features: [prompts]}}, {deny: {features: ['prompts:a']}}", ""),
    (
        (
            "{allow: {features: [f, 'prompts:a']},"
            " constraints: [{conflict: ['feature:f', 'feature:prompts']}]}"
        ),
        "",
    ),
    ("{allow: {skills: [s]}}, {match: {requester: a}, deny: {skills: [s]}}", ""),
    (
        (
            "{match: {requester: [a, b]}, allow: {skills: [s]}},"
            "{match: {requester: a}, deny: {skills: [s]}},"
            "{match: {requester: b}, deny: {skills: [s]}}"
        ),
        "cancelled_allow:r0",
    ),
    (
        (
            "{match: {requester_labels: {role: intern}}, allow: {features: [f]}},"
            "{match: {requester_labels: {role: 'in*'}}, deny: {features: [f]}}"
        ),
        "cancelled_allow:r0",
    ),
    (f"{OPEN}, {{match: {{requester_labels: {{role: '*'}}}}, deny: {{tools: [a]}}}}", ""),
    (f"{READER}, {{deny: {{scope: [/p]}}}}", "cancelled_allow:r0"),
    (f"{READER}, {{deny: {{scope: {{write: [/p]}}}}}}", ""),
    (
        (
            "{allow: {scope: {read: ['/p/{a,b}/**']}}}, {deny: {scope: [/p/a]}},"
            "{deny: {scope: [/p/b]}}"
        ),
        "cancelled_allow:r0",
    ),
    (f"{OPEN}, {{deprecated: [{{tool: a, sunset: 2020-01-01}}]}}", "retired_allow:r0"),
    (f"{OPEN}, {{deprecated: [{{tool: a, sunset: 2040-01-01}}]}}", ""),
    (f"{OPEN}, {{deny: {{options: {{auth: ['*']}}}}}}", "unsatisfiable:r0"),
    (f"{OPEN}, {{deny: {{options: {{auth: [none]}}}}}}", ""),
    # Settings that give way.
    ("{allow: {}, max_ttl: 1h}, {max_ttl: 15m}", "overridden:r0"),
    ("{allow: {}, max_ttl: 1h}, {match: {requester: a}, max_ttl: 15m}", ""),
    ("{allow: {}, limits: {n: 2}}, {limits: {n: 2}}", ""),
    ("{allow: {}, min_versions: {a: 1.10}}, {min_versions: {a: 1.9}}", "overridden:r1"),
    ("{allow: {}, max_delegation_depth: 2}, {max_delegation_depth: 0}", "overridden:r0"),
    ("{allow: {}, rate_limit: {burst: 9}}, {rate_limit: {burst: 3}}", "overridden:r0"),
    (
        "{allow: {}, provider_rate_limit: {burst: 9}}, {provider_rate_limit: {burst: 3}}",
        "overridden:r0",
    ),
    ("{allow: {}, prefer: {e: [a]}}, {match: {requester: a}, prefer: {e: [b]}}", "overridden:r1"),
    ("{match: {requester: a}, prefer: {e: [b]}}, {allow: {}, prefer: {e: [a]}}", ""),
    ("{allow: {}, prefer: {e: [ab, c]}}, {deny: {options: {e: ['a*']}}}", "denied_preference:r0"),
    # Constraints.
    (constrained("{if: 'feature:f', needs: ['option:e=a']}"), ""),
    (constrained("{if: 'feature:typo', needs: ['option:e=a']}"), "dead_term:r1"),
    (
        constrained("{conflict: ['feature:f', 'option:e=a']}", "deny: {options: {e: [a]}}"),
        "dead_term:r1",
    ),
    (constrained("{if: 'feature:f', needs: ['feature:h']}"), "cancelled_allow:r0 dead_term:r1"),
    (constrained("{conflict: ['protocol:p==1']}", "min_versions: {p: 2}"), "dead_term:r1"),
    (constrained("{conflict: ['option:e=a', 'option:e=b']}"), "idle_constraint:r1"),
    (constrained("{if: 'protocol:p>=2', needs: ['protocol:p>=1']}"), "idle_constraint:r1"),
    (constrained("{if: 'protocol:p>=1', needs: ['protocol:p>=2']}"), ""),
    (constrained("{if: 'protocol:p>=1', needs: ['protocol:p==1']}"), ""),
    (constrained("{if: 'feature:f'}"), "idle_constraint:r1"),
    (constrained("{if: 'option:c=z', needs: ['option:e=a', 'option:e=b']}"), "unsatisfiable:r1"),
    (constrained("{needs: ['option:e=a']}, {needs: ['option:e=b']}"), "unsatisfiable:r0"),
    # Breadth.
    ("{allow: {tools: ['*']}}", "grants_everything:r0"),
    ("{allow: {scope: {write: ['/*', '/*/*/**']}}}", "grants_everything:r0"),
    ("{allow: {scope: {read: ['/**/*.py']}}}", ""),
    ("{allow: {skills: ['*']}}", "open_names:r0"),
    ("{allow: {tools: [bash]}}, {deny: {tools: ['bash:rm']}}", "denied_qualifier:r1"),
    ("{allow: {tools: ['bash:git']}}, {deny: {tools: ['bash:rm']}}", ""),
    (
        (
            "{match: {requester: a}, allow: {tools: [bash]}},"
            "{match: {requester: b}, allow: {}, deny: {tools: ['bash:rm']}}"
        ),
        "",
    ),
    (f"{READER}, {{allow: {{tools: [read], scope: {{read: [/q/**]}}}}}}", ""),
    (f"{READER}, {{allow: {{tools: [rm], scope: {{read: [/p/tmp/**]}}}}}}", "pooled_allows:r1"),
    (f"{READER}, {{allow: {{tools: [search]}}}}", "borrowed_paths:r1"),
    (
        (
            f"{READER}, {{allow: {{tools: [rm], scope: {{read: [/p/tmp/**]}}}}}},"
            "{allow: {tools: [rm, read], scope: {read: [/p/**]}}}"
        ),
        "",
    ),
    (
        (
            "{match: {requester_labels: {t: a}}, allow: {tools: [a], scope: {read: [/a]}}},"
            "{match: {requester_labels: {t: b}}, allow: {tools: [b], scope: {read: [/b]}}}"
        ),
        "",
    ),
    # Exchanges and approvals.
    (f"{SERVED}, {{match: {{requester: rev}}, skill_tools: {{review: {{tools: [a]}}}}}}", ""),
    (
        f"{SERVED}, {{match: {{requester: x}}, skill_tools: {{review: {{}}}}}}",
        "unreachable_skill:r1",
    ),
    (f"{SERVED}, {{skill_tools: {{review: {{tools: ['*']}}}}}}", "grants_everything:r1"),
    (
        f"{SERVED}, {{skill_tools: {{review: {{tools: [a]}}}}, deny: {{tools: [a]}}}}",
        "cancelled_allow:r1",
    ),
    (
        (
            f"{SERVED}, {{skill_tools: {{review: {{tools: [a], scope: {{read: [/a]}}}}}}}},"
            "{skill_tools: {review: {scope: {read: [/b]}}}}"
        ),
        "pooled_allows:r1",
    ),
    (
        (
            f"{SERVED}, {{match: {{requester: rev, provider: files}},"
            "skill_tools: {review: {}}},"
            "{match: {requester: caller, provider: files}, deny: {tools: [a]}}"
        ),
        "",
    ),
    ("{allow: {tools: ['read_*']}, approve_changes: ['*_file']}", ""),
    ("{allow: {tools: ['read_*']}, approve_changes: [write_file]}", "idle_approval:r0"),
    ("{allow: {tools: ['read_*']}, require_verified: true}", "no_prober:r0"),
]


@pytest.mark.parametrize(("rules", "expected"), CASES)
def test_findings(rules, expected):
    assert [f"{f.code}:{f.rule}" for f in flaws_of(policy_of(rules))] == expected.split()


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"tools": ["read"], "scope": {"read": ["/p/a/**"]}}, []),
        ({"tools": ["write"]}, ["profile_not_allowed"]),
        ({"scope": {"read": ["/**"]}}, ["profile_not_allowed"]),
        (
            {"scope": {"read": ["/p/a"], "forbid": ["/p"]}},
            ["cancelled_allow", "profile_not_allowed"],
        ),
        (
            {"constraints": [{"needs": ["option:e=a"]}, {"needs": ["option:e=b"]}]},
            ["unsatisfiable"],
        ),
    ],
)
def test_profiles(profile, expected):
    assert [f.code for f in flaws_of(policy_of(READER, profiles={"p@1": profile}))] == expected


def test_two_patterns_meet_exactly_when_some_name_fits_both():
    def words(letters, most):
        return [
            "".join(w) for n in range(1, most + 1) for w in itertools.product(letters, repeat=n)
        ]

    names = {p: {name for name in words("ab", 6) if matches(p, name)} for p in words("ab*", 3)}
    for first, second in itertools.product(names, repeat=2):
        met = meet(first, second)
        assert (met is not None) == bool(names[first] & names[second])
        assert met is None or (matches(first, met) and matches(second, met))


def grants(policy, witness):
    """Whether the policy gives the witness's pair the witness's items."""
    items = {
        f"{kind}s": [witness[kind]] for kind in ("tool", "skill", "feature") if kind in witness
    }
    items["scope"] = {a: [witness[a]] for a in ("read", "write") if a in witness}
    bare = [
        {k: v for k, v in r.items() if k in ("name", "match", "allow")} for r in policy["rules"]
    ]
    for rule, whole in zip(bare, policy["rules"], strict=True):
        rule["deny"] = whole.get("deny", {}) | {"options": {}}
    decision = capneg.decide(
        {"agent": witness["requester"], "require": items},
        {"agent": witness["provider"], **items},
        {"rules": bare},
    )
    return decision.outcome == "agreed"


def without(policy, flaw):
    """The policy, less what the finding says has no effect."""
    policy = copy.deepcopy(policy)
    (rule,) = (each for each in policy["rules"] if each["name"] == flaw.rule)
    *path, last = re.findall(r"\w+", flaw.field)
    for key in path:
        rule = rule[key]
    if flaw.code == "overridden":
        del rule[last]
    elif flaw.code == "idle_constraint":
        del rule[int(last)]
    else:
        rule[last].remove(
            re.search("'(.*?)'", flaw.message.partition(" never ")[2] or flaw.message)[1]
        )
    return policy


def test_findings_hold_against_the_engine():
    seen = set()
    for seed in range(seeds(14, full=200)):
        dice = Dice(seed)
        request, offer = dice.request(), dice.descriptor()
        policy = json.loads(json.dumps({"rules": [dice.rule(n) for n in range(4)]}))
        for flaw in flaws_of(policy):
            if flaw.code in ("cancelled_allow", "overridden", "idle_constraint"):
                before = capneg.decide(request, offer, policy).agreed
                assert capneg.decide(request, offer, without(policy, flaw)).agreed == before, seed
            elif flaw.code in ("pooled_allows", "borrowed_paths"):
                assert grants(policy, flaw.witness), seed
                assert not any(grants({"rules": [r]}, flaw.witness) for r in policy["rules"]), seed
            elif flaw.code in ("grants_everything", "denied_qualifier"):
                assert grants(policy, flaw.witness), seed
            seen.add(flaw.code)
    assert seen >= {"cancelled_allow", "overridden", "pooled_allows", "denied_qualifier"}


def test_a_rule_past_the_budget_is_reported_and_the_next_is_still_checked(monkeypatch):
    monkeypatch.setattr(lint, "STEPS_FOR_ONE", 300)
    paths = ", ".join(f"/p/{n}/**" for n in range(200))
    policy = policy_of(f"{{allow: {{scope: {{read: [{paths}]}}}}}}, {{match: {{requester: _a}}}}")
    assert [f.code for f in flaws_of(policy)] == ["too_complex", "unmatchable"]


def test_the_shipped_policies_are_clean():
    files = [*ROOT.glob("examples/*policy.yaml"), *ROOT.glob("examples/*/policy.yaml")]
    assert files
    for file in (ROOT / "ops/capneg_ops/starter/policy.yaml", *files):
        assert command("policy", "check", file).stdout == "no findings\n"


def test_exit_codes_and_json():
    def check(rules, *flags, code):
        return command(
            "policy", "check", "-", *flags, input=json.dumps(policy_of(rules)), code=code
        )

    wide = "{match: {requester_labels: {role: 'dev*'}}, allow: {tools: ['*']}}"
    report = json.loads(check(wide, "--json", code=1).stdout)
    (finding,) = report["findings"]
    assert (report["ok"], finding["severity"], finding["rule"]) == (False, "warn", "r0")
    assert finding["witness"]["requester_labels"] == {"role": "dev"}
    assert "1 ignored" in check(wide, "--ignore", "grants_everything:r0", code=0).stdout
    check(wide, "--ignore", "grants_everything:r1", code=1)
    assert "the codes are" in check(wide, "--ignore", "typo", code=2).stderr
    assert "open_names" in check("{allow: {skills: ['*']}}", code=0).stdout
    error = json.loads(check("{alow: {}}", "--json", code=2).stdout)["error"]
    assert "did you mean 'allow'" in error["message"]


def test_the_manual_lists_each_code():
    rows = re.findall(r"\n\| `(error|warn|info)` \|(.*)", (ROOT / "docs/policy.md").read_text())
    listed = {code: severity for severity, codes in rows for code in re.findall(r"\w+", codes)}
    assert listed == lint.CODES


def test_a_finding_has_a_witness_and_a_fix_as_text_and_as_json():
    policy = """
    rules:
      - name: readers
        match: {requester: "planner*"}
        allow: {tools: [read_file], scope: {read: ["/project/**"]}}
      - name: publishers
        match: {requester_labels: {role: publisher}}
        allow: {tools: [upload], scope: {read: ["/project/public/**"]}}
    """
    shown = """
    warn pooled_allows: rule 'publishers', allow.tools
      allows pool, so 'upload' of this rule comes with read access to '/project' of rule 'readers',
      and no one rule gives both
      witness: requester=planner requester_labels={"role": "publisher"} provider=x tool=upload
      read=/project
      fix: keep the two matches apart, or give both in one rule if that is meant

    1 warn
    """
    assert command("policy", "check", "-", input=policy, code=1).stdout.split() == shown.split()
    found = json.loads(command("policy", "check", "-", "--json", input=policy, code=1).stdout)
    (finding,) = found.pop("findings")
    assert found == {"format": 1, "ok": False, "ignored": 0}
    assert " ".join(sorted(finding)) == "code field fix message others rule severity witness"


def test_a_tool_that_borrows_the_paths_of_another_rule_is_a_warning():
    policy = policy_of("{allow: {tools: [bash]}}, {allow: {scope: {read: [/secrets/**]}}}")
    checked = command("policy", "check", "-", input=json.dumps(policy), code=1)
    assert checked.stdout.startswith("warn borrowed_paths")
