"""What an agreement's baseline has, and what `policy check` says of one."""

import pytest

import capneg
from capneg.engine import ExchangeContext, Party, Rules, difference, excess, judge
from capneg_ops.output import agreed_terms
from capneg_ops.policy.check import check
from capneg_schemas.decision import AgreedBaseline, in_baseline
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.support.documents import decide
from tests.support.manual import example

ALLOW = {"allow": {"tools": ["*"]}, "skill_tools": {"review": {"tools": ["*"]}}}
OFFER = {"agent": "coder", "tools": ["read_file", "read_dir", "bash", "search"]}
REQUEST = {"agent": "planner", "want": {"tools": ["read_*", "bash"]}}


def base(*tools, lasting=600):
    return {"baseline": {"tools": list(tools), "for": lasting}}


def policy_of(*rules):
    named = [{"name": f"r{n}"} | rule for n, rule in enumerate([ALLOW, *rules])]
    return convert({"rules": named}, Policy, "policy")


def rules_of(*rules, **more):
    return Rules(policy_of(*rules), Party("planner", {}), Party("coder", {}), **more)


def agreed_under(*rules, **more):
    documents = convert(REQUEST, Request, ""), convert(OFFER, Descriptor, "")
    return judge(*documents, rules_of(*rules, **more), 0).decision.agreed


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], None),
        ([base("read_*", "search")], AgreedBaseline(("read_dir", "read_file"), 600)),
        ([base("read_*"), base("*_file", "bash", lasting=60)], AgreedBaseline(("read_file",), 60)),
        ([base("bash:ls"), base("bash")], AgreedBaseline(("bash:ls",), 600)),
        ([base("*"), base()], None),
        ([base("search")], None),
    ],
)
def test_it_has_the_granted_tools_that_every_rule_names(rules, expected):
    assert agreed_under(*rules).baseline == expected


def test_a_qualified_form_opens_no_other():
    agreed = agreed_under(base("bash:ls", "read_file"))
    tools = "bash:ls", "read_file:x", "bash", "bash:rm"
    assert [in_baseline(agreed, tool) for tool in tools] == [True, True, False, False]


def test_a_child_has_no_more_than_its_parent():
    parent = agreed_under(base("read_file", "bash:ls", lasting=60))
    assert agreed_under(base("*"), parent=parent).baseline == parent.baseline
    assert agreed_under(base("*"), parent=agreed_under()).baseline is None
    assert agreed_under(parent=parent).baseline is None
    exchanged = agreed_under(base("*"), parent=parent, exchange_context=ExchangeContext("review"))
    assert exchanged.baseline is None


@pytest.mark.parametrize(
    ("rules", "stands"),
    [
        ([base("read_*")], True),
        ([base("*", lasting=601)], True),
        ([base("read_file")], False),
        ([base("read_*", lasting=599)], False),
        ([], False),
    ],
)
def test_a_grant_stands_only_within_the_policys(rules, stands):
    agreed = agreed_under(base("read_*"))
    found = excess(agreed, 60, convert(OFFER, Descriptor, ""), rules_of(*rules), 0)
    assert found == (None if stands else ("policy", "the baseline"))
    assert bool(difference(agreed, agreed_under(*rules)).lost) != stands


@pytest.mark.parametrize("baseline", [{"tools": ["a"]}, {"for": 5}, {"tools": ["a"], "for": "25h"}])
def test_it_needs_tools_and_a_bounded_time(baseline):
    with pytest.raises(capneg.InvalidInput, match="baseline"):
        decide({}, {}, {"baseline": baseline})


@pytest.mark.parametrize(
    ("rules", "warned"),
    [
        ([base("read_*")], []),
        ([base("read_*"), base() | {"match": {"requester": "guest"}}], []),
        ([base()], ["r1"]),
        ([base("bash") | {"deny": {"tools": ["bash"]}}], ["r1"]),
        ([base("bash"), base("search")], ["r1", "r2"]),
    ],
)
def test_policy_check_warns_of_one_that_covers_nothing(rules, warned):
    findings = check(policy_of(*rules), 0)
    assert [each.rule for each in findings if each.code == "idle_baseline"] == warned


def test_the_manuals_is_shown_in_the_decision(tmp_path):
    (tmp_path / "policy.yaml").write_text(example("docs/agents.md", "baseline:"))
    agreed = capneg.decide(REQUEST, OFFER, capneg.load(tmp_path / "policy.yaml")).agreed
    assert ("baseline", "read_dir, read_file, for 10m") in agreed_terms(agreed)
