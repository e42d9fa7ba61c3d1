"""Before its sunset an item draws a warning, after it the item is not agreed."""

import pytest

import capneg
from tests.engine.test_findings import mcp, told
from tests.support.documents import decide

SUNSET = 1_814_313_600  # 2027-06-30
OFFER = mcp("1", "2") | {
    "tools": ["old", "new", "bash", "bash:git"],
    "skills": ["perl"],
    "features": ["polling"],
}
EVERYTHING = {"allow": {"tools": "*", "skills": "*", "features": "*"}}


def marked(owner, request, *entries, now):
    stated = {"deprecated": [{"sunset": "2027-06-30"} | entry for entry in entries]}
    offer, rule = (
        (OFFER | stated, EVERYTHING) if owner == "provider" else (OFFER, EVERYTHING | stated)
    )
    return decide(mcp("1") | request, offer, rule, now=now)


every_owner = pytest.mark.parametrize("owner", ["provider", "policy"])


@every_owner
@pytest.mark.parametrize(
    ("entry", "require", "item"),
    [
        ({"tool": "old"}, {"tools": "old"}, "tool:old"),
        ({"tool": "o*"}, {"tools": "old"}, "tool:old"),
        ({"tool": "bash"}, {"tools": "bash:git"}, "tool:bash:git"),
        ({"tool": "bash:rm"}, {"tools": "bash"}, "tool:bash"),
        ({"skill": "perl"}, {"skills": "perl"}, "skill:perl"),
        ({"feature": "polling"}, {"features": "polling"}, "feature:polling"),
        ({"protocol": "mcp", "version": "1.0"}, {}, "protocol"),
        ({"protocol": "mcp"}, {}, "protocol"),
    ],
)
def test_an_item_is_agreed_with_a_warning_up_to_the_last_second(owner, entry, require, item):
    entry, rule = entry | {"successor": "9"}, "r0" if owner == "policy" else None
    before = marked(owner, {"require": require}, entry, now=SUNSET - 1)
    (warning,) = [finding for finding in before.findings if finding.severity != "ok"]
    assert (before.outcome, before.agreed.ttl_seconds) == ("agreed", 1)
    assert (warning.code, warning.item, warning.rule) == ("deprecated", item, rule)
    assert "from 2027-06-30 on; its successor is '9'" in warning.message

    after = marked(owner, {"require": require}, entry, now=SUNSET)
    (error,) = [finding for finding in after.findings if finding.severity != "ok"]
    assert after.outcome == "rejected"
    assert (error.code, error.item, error.rule, error.who) == ("sunset", item, rule, (owner,))
    assert error.fix.startswith("move to '9', or ")


@every_owner
def test_a_wildcard_and_the_choice_of_version_pass_over_what_is_retired(owner):
    entries = [{"tool": "old"}, {"protocol": "mcp", "version": "2"}]
    agreed = marked(owner, mcp("1", "2") | {"want": {"tools": "*"}}, *entries, now=SUNSET).agreed
    assert (agreed.protocol.version, agreed.tools) == ("1", ("bash", "bash:git", "new"))


@pytest.mark.parametrize("retired", ["1.0", "1.0.1"])
def test_a2a_patch_releases_retire_together(retired):
    offer = {"protocols": [{"name": "a2a", "versions": ["1.0.1", "1.0", "0.3"]}]}
    offer["deprecated"] = [{"protocol": "a2a", "version": retired, "sunset": SUNSET}]
    decision = decide({"protocols": [{"name": "a2a"}]}, offer, now=SUNSET)
    assert decision.agreed.protocol.version == "0.3"


@pytest.mark.parametrize(("successor", "shown"), [("9", True), ("1.5", False), ("7", False)])
def test_a_requester_hears_of_a_later_version_only_if_it_may_speak_it(successor, shown):
    offer = mcp("3") | {"deprecated": [{"protocol": "mcp", "version": "3", "successor": successor}]}
    assert (repr(successor) in told(mcp("3"), offer)["findings"][-1]["message"]) is shown


def test_only_the_sunset_of_something_agreed_shortens_the_grant():
    entries = [{"tool": "old"}, {"tool": "new", "sunset": SUNSET + 60}, {"skill": "perl"}]
    decision = marked("provider", {"require": {"tools": "new"}}, *entries, now=SUNSET - 5)
    assert decision.agreed.ttl_seconds == 65


def test_without_a_sunset_there_is_only_the_warning():
    entry = {"tool": "old", "sunset": None}
    decision = marked("policy", {"require": {"tools": "old"}}, entry, now=2 * SUNSET)
    assert (decision.agreed.ttl_seconds, decision.findings[-1].code) == (900, "deprecated")


@pytest.mark.parametrize(
    ("entry", "left"),
    [
        ({"tool": "bash", "successor": "bash:git"}, ("bash:git",)),
        ({"tool": "b*", "successor": "bash:git"}, ("bash:git",)),
        ({"tool": "bash:git", "successor": "bash"}, ()),
    ],
)
def test_a_successor_is_spared_unless_it_would_cover_what_is_retired(entry, left):
    assert marked("policy", {"want": {"tools": "bash*"}}, entry, now=SUNSET).agreed.tools == left


def test_a_descriptor_serves_until_it_expires():
    offer = {"expires_at": "2027-06-30T02:00:00+02:00"}
    assert decide({}, offer, now=SUNSET - 30).agreed.ttl_seconds == 30
    assert [finding.code for finding in decide({}, offer, now=SUNSET).findings] == ["expired"]


def test_the_clock_is_the_default_time():
    assert decide({}, {"expires_at": "2020-01-01"}).outcome == "rejected"
    assert decide({}, {"expires_at": "9999-01-01"}).outcome == "agreed"


@pytest.mark.parametrize(
    ("successor", "shown"), [("read_new", True), ("payroll", False), ("read_retired", False)]
)
def test_a_requester_hears_of_a_successor_only_if_it_may_have_it(successor, shown):
    offer = {"tools": "read_old", "deprecated": [{"tool": "read_old", "successor": successor}]}
    assert (successor in str(told({"require": {"tools": "read_old"}}, offer))) is shown


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "name exactly one of"),
        ({"tool": "a", "feature": "b"}, "name exactly one of"),
        ({"version": "1"}, "a version needs its protocol"),
        ({"tool": "a", "successor": "a"}, "its own successor"),
        ({"tool": "a", "sunset": "30/06/2027"}, "is not a date such as"),
        ({"tool": "a", "sunset": "2027-02-30"}, "day"),
        ({"tool": "a", "sunset": "2027-06-30T12:00"}, "with its zone"),
        ({"tool": "a", "sunset": 20270630}, "is not a date such as"),
        ({"tool": "a", "sunset": SUNSET * 1000}, "is not a date such as"),
    ],
)
def test_a_deprecation_that_could_be_misread_is_refused(entry, message):
    with pytest.raises(capneg.InvalidInput, match=rf"deprecated\[0\].*{message}"):
        decide({}, {"deprecated": [entry]})
