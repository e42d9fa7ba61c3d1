"""The operator is told everything; the requester, nothing that policy withholds."""

import pytest

from capneg.engine import Party, Rules, judge
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.support.documents import decide

POLICY = {
    "rules": [
        {
            "name": "rule-one",
            "allow": {"tools": ["read_*"], "features": ["ok"], "scope": {"read": ["/public/**"]}},
            "deny": {"options": {"encoding": ["pickle"]}, "scope": ["/public/private"]},
            "min_versions": {"mcp": "2"},
            "limits": {"page": 10},
            "deprecated": [
                {"tool": "read_retired", "sunset": "2020-01-01"},
                {"protocol": "mcp", "version": "7", "sunset": "2020-01-01"},
            ],
        }
    ]
}


def told(request, offer):
    rules = Rules(convert(POLICY, Policy, ""), Party("planner", {}), Party("coder", {}))
    asking = convert({"agent": "planner"} | request, Request, "")
    verdict = judge(asking, convert({"agent": "coder"} | offer, Descriptor, ""), rules, 2**31)
    return verdict.for_requester("the-id").to_dict()


def mcp(*versions):
    return {"protocols": [{"name": "mcp", "versions": list(versions)}]}


@pytest.mark.parametrize(
    ("request_", "having", "lacking"),
    [
        ({"require": {"tools": ["bash"]}}, {"tools": ["bash"]}, {}),
        ({"want": {"tools": ["b*"]}}, {"tools": ["bash"]}, {}),
        ({"want": {"skills": ["*"]}}, {"skills": ["sql"]}, {}),
        ({"want": {"features": ["roots"]}}, {"features": ["roots"]}, {}),
        ({"want": {"scope": {"read": "/etc/**"}}}, {"scope": {"read": "/etc/**"}}, {}),
        ({"want": {"scope": {"read": "/etc/**"}}}, {"scope": {"forbid": "/etc"}}, {}),
        ({"want": {"scope": {"read": "/public/private"}}}, {"scope": {"read": "/**"}}, {}),
        ({"options": {"encoding": "pickle"}}, {"options": {"encoding": "pickle"}}, {}),
        (mcp("1"), mcp("1", "3"), mcp("3")),
        ({"require": {"limits": {"page": 50}}}, {"limits": {"page": 99}}, {}),
    ],
)
def test_what_policy_withholds_looks_the_same_whether_the_provider_has_it(
    request_, having, lacking
):
    answer = told(request_, having)
    assert answer == told(request_, lacking)
    assert [finding["code"] for finding in answer["findings"]] == ["not_available"]
    assert "rule-one" not in str(answer)


def test_a_mismatch_shows_both_sides_less_what_policy_withholds():
    request = mcp("4") | {"options": {"encoding": "json"}}
    offer = mcp("1", "3", "7") | {"options": {"encoding": ["pickle", "cbor"]}}
    assert [finding["message"] for finding in told(request, offer)["findings"]] == [
        "planner speaks mcp (4); coder speaks mcp (3)",
        "planner accepts json; coder accepts cbor",
    ]


@pytest.mark.parametrize(("needed", "code"), [("ok", "constraint"), ("hidden", "not_available")])
def test_a_constraint_is_quoted_unless_it_names_something_withheld(needed, code):
    offer = {"features": [needed], "constraints": [{"needs": [f"feature:{needed}"]}]}
    (finding,) = told({}, offer)["findings"]
    assert finding["code"] == code
    assert (needed in finding["message"]) == (code == "constraint")


def test_a_refusal_covers_every_item_and_names_the_rule():
    require = {"tools": ["read_a", "read_b", "bash"], "scope": {"read": "/public/private/a"}}
    request = {"require": require | {"limits": {"page": 50}, "model": "large"}}
    decision = decide(request, {"tools": ["read_a", "bash"]}, *POLICY["rules"])
    assert [(f.item, f.severity, f.code, f.rule) for f in decision.findings] == [
        ("limit:page", "error", "policy_denied", "rule-one"),
        ("model:large", "error", "not_offered", None),
        ("tool:read_a", "ok", "met", None),
        ("tool:read_b", "error", "not_offered", None),
        ("tool:bash", "error", "not_allowed", None),
        ("read:/public/private/a", "error", "policy_denied", "rule-one"),
    ]


def test_a_fallback_says_what_it_gave_up_and_a_qualifier_gets_a_warning():
    request = {"require": {"tools": ["fly"]}, "fallback": [{"require": {"tools": ["bash:git"]}}]}
    assert [
        (f.tier, f.severity, f.code) for f in decide(request, {"tools": ["bash"]}).findings
    ] == [
        (0, "warn", "not_offered"),
        (1, "warn", "given_up"),
        (1, "warn", "qualifier_not_offered"),
    ]


def test_the_agreement_names_the_endpoints_and_definitions_that_apply():
    offer = mcp("1", "2") | {
        "options": {"transport": ["http", "grpc"]},
        "tools": ["bash", "other"],
        "tool_digests": {"bash": "sha256:b", "other": "sha256:o"},
        "endpoints": [
            {"url": "old", "protocol": "mcp", "version": "1"},
            {"url": "grpc", "options": {"transport": "grpc"}},
            {"url": "a2a", "protocol": "a2a"},
            {"url": "this", "protocol": "mcp", "version": "2.0", "options": {"transport": "http"}},
        ],
    }
    request = mcp("2") | {"options": {"transport": "http"}, "want": {"tools": "bash:git"}}
    agreed = decide(request, offer).agreed
    assert (agreed.endpoints, agreed.tool_digests) == (("this",), {"bash": "sha256:b"})
