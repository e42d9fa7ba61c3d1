"""In an exchange, a skill's map stands where the allows would, and all else still applies."""

import json

import pytest

import capneg
from capneg_ops.cli import build_parser
from capneg_ops.cli.check import run_check
from tests.support.manual import example

OFFER = {
    "agent": "files",
    "protocols": [{"name": "mcp", "versions": ["1", "2"]}],
    "options": {"transport": ["http", "none"]},
    "tools": ["read", "write", "rm"],
    "features": ["prompts"],
    "skills": ["review"],
    "scope": {"read": "/**"},
}
REVIEW = {"tools": ["read", "rm"], "features": "prompts", "scope": {"read": "/p/**"}}
RULES = [
    {"name": "map", "skill_tools": {"review": REVIEW}},
    {"name": "plain", "allow": {"tools": "write", "skills": "*"}},
    {"name": "caps", "deny": {"tools": "rm"}, "max_ttl": 60, "limits": {"bytes": 5}},
]


def decide(request, skill="review", rules=RULES, offer=OFFER):
    return capneg.decide({"agent": "reviewer"} | request, offer, {"rules": rules}, skill=skill)


def test_the_map_replaces_the_allows_and_allows_nothing_by_itself():
    want = {"tools": "*", "skills": "*", "features": "prompts", "scope": {"read": "/**"}}
    agreed = decide({"want": want}).agreed
    assert (agreed.tools, agreed.skills, agreed.features) == (("read",), (), ("prompts",))
    assert ("/p/a" in agreed.scope.read, "/q" in agreed.scope.read) == (True, False)
    assert (agreed.ttl_seconds, agreed.limits) == (60, {"bytes": 5})
    plain = {"want": want, "protocols": [{"name": "mcp"}]}
    assert decide(plain, skill=None).agreed.tools == ("write",)
    assert decide(plain, skill=None, rules=RULES[:1]).outcome == "rejected"
    assert decide(plain, skill="another").outcome == "rejected"


def test_only_silence_on_protocols_and_transport_is_filled_in():
    agreed = decide({}).agreed
    assert (agreed.protocol.version, agreed.options) == ("2", {"transport": "http"})
    stated = {"protocols": [{"name": "mcp", "max": "1"}], "options": {"transport": "none"}}
    agreed = decide(stated).agreed
    assert (agreed.protocol.version, agreed.options) == ("1", {})
    assert decide({}, offer=OFFER | {"options": {"auth": "mtls"}}).outcome == "rejected"


@pytest.mark.parametrize(
    ("require", "place"),
    [({"tools": "write"}, "tools"), ({"scope": {"read": "/q/**"}}, "scope.read")],
)
def test_a_fix_points_into_the_map(require, place):
    (error,) = (f for f in decide({"require": require}).findings if f.severity == "error")
    assert error.fix.endswith(f"to skill_tools.review.{place} of rule 'map'")


@pytest.mark.parametrize("entry", [{"*": {}}, {"review": {"skills": ["a"]}}])
def test_a_map_names_exact_skills_and_grants_none(entry):
    with pytest.raises(capneg.InvalidInput, match="skill_tools"):
        decide({}, rules=[{"name": "map", "skill_tools": entry}])


def test_check_tries_the_manuals_map(tmp_path, capsys):
    policy = example("docs/a2a.md", "skill_tools:")
    request = {"agent": "reviewer", "want": {"tools": "*"}}
    offer = OFFER | {"tools": ["read_file", "write_file"]}
    texts = {"r.json": json.dumps(request), "d.json": json.dumps(offer), "p.yaml": policy}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    *documents, rules = (str(tmp_path / name) for name in texts)
    words = ["check", *documents, "--policy", rules]
    assert run_check(build_parser().parse_args([*words, "--skill", "review"])) == 0
    assert "write_file" not in (shown := capsys.readouterr().out)
    assert "read_file" in shown
    assert run_check(build_parser().parse_args(words)) == 1
