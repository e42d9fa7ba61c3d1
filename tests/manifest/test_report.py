"""The diff report agrees with the engine."""

import itertools

import pytest

import capneg
import capneg.manifest as ours
from capneg_schemas.scopes import Budget
from tests.manifest.support import advertised, made


def scope(mode, *patterns):
    return {"kind": "scope", "mode": mode, "patterns": list(patterns)}


@pytest.mark.parametrize(
    ("requirement", "severity", "code"),
    [
        ("bash", "OK", "met"),
        ("bash:git", "WARN", "qualifier_not_offered"),
        ("python", "ERROR", "not_offered"),
        ("python:2", "ERROR", "not_offered"),
        (scope("read"), "OK", "met"),
        (scope("read", "/p/{a,b}", "/p/**"), "OK", "met"),
        (scope("read", "/p/a", "/etc"), "ERROR", "not_offered"),
        (scope("read", "/p/secrets/key"), "ERROR", "forbidden"),
        (scope("read", "p/a"), "ERROR", "unreadable_scope"),
        (scope("read", "!/etc"), "ERROR", "unreadable_scope"),
        (scope("write", "/p/**"), "ERROR", "not_offered"),
        (scope("write", "/p/{src,doc}/**", "!/p/doc"), "OK", "met"),
        (scope("forbid", "/p/secrets/*.pem"), "OK", "met"),
        (scope("forbid", "/p/secret*"), "ERROR", "not_forbidden"),
        (ours.Requirement("tool", "python:3"), "OK", "met"),
    ],
    ids=str,
)
def test_findings(requirement, severity, code):
    report = ours.diff_report(made(tools=["bash", "python:3"]), [requirement])
    (finding,) = report.findings
    assert (finding.severity, finding.code) == (severity, code)
    assert report.has_errors() == (severity == "ERROR")
    assert ("safe to bind" in report.recommendation) == (severity == "OK")


def test_a_pattern_is_met_exactly_when_the_engine_meets_it():
    patterns = ["/p/**", "/p/*", "/p/{a,b}", "/p/a/**", "/**/b"]
    for asked, offered, forbid in itertools.product(patterns, repeat=3):
        offer = {"read": [offered], "forbid": [forbid]}
        request = {"agent": "a", "require": {"scope": {"read": [asked]}}}
        decision = capneg.decide(request, {"agent": "b", "scope": offer})
        report = ours.diff_report(made(scope=offer), [scope("read", asked)])
        assert report.has_errors() == (decision.outcome == "rejected"), (asked, offer)


@pytest.mark.parametrize(
    "requirements",
    [
        None,
        "bash",
        {"requirements": ["bash"]},
        [3],
        ["a b"],
        [{"name": "bash"}],
        [{"kind": "tool"}],
        [scope("execute")],
        [scope("read", "")],
        [scope("forbid", "!/a")],
        [{"kind": "scope", "mode": "read", "pattern": "/etc"}],
    ],
    ids=str,
)
def test_malformed_requirements(requirements):
    with pytest.raises(ours.RequirementsError):
        ours.diff_report(made(), requirements)


def test_the_limit_on_patterns_covers_all_requirements_together():
    with pytest.raises(ours.RequirementsError, match="limit of 1024 KiB"):
        ours.diff_report(made(), [scope("read", "/" + "{a,b}" * 10)] * 10_000)


def test_patterns_past_the_budget_are_refused(monkeypatch):
    monkeypatch.setattr("capneg.manifest._scope.Budget", lambda: Budget(10))
    for attempt in (
        lambda: ours.diff_report(made(), [scope("read", "/p/*s/**")]),
        lambda: ours.bind(advertised(), agreed_scope_read=["/p/**"]),
    ):
        with pytest.raises(ours.NegotiationError, match="limit of 500,000 steps") as caught:
            attempt()
        assert caught.value.code == "too_complex"
