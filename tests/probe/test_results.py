"""What a probe keeps of the results before it."""

from capneg_ops.probe.results import kept_of, verified_by
from capneg_ops.probe.survey import Survey
from capneg_schemas.decision import Verified, pin_of
from capneg_schemas.documents import Descriptor, convert

OFFER = convert({"agent": "shop", "tools": ["a", "b"]}, Descriptor, "")
PINS = {"a": "v1", "b": "v1"}
EARLIER = Verified(100, PINS, (), ("one", "two"))


def seen(url, *tools, pins=PINS, lie=None):
    """With no tools, it did not answer."""
    survey = Survey(None, OFFER, url, pins, "mcp", url, is_reached=bool(tools))
    survey.tools = {tool: frozenset({"v1"}) for tool in tools}
    if lie:
        survey.fail(lie, "is false")
    return survey


def kept(*surveys, earlier=(EARLIER,)):
    return kept_of(earlier, surveys, verified_by(surveys, 500), 500)


def test_what_was_not_checked_keeps_its_expiry_and_the_rest_is_renewed():
    assert kept(seen("one", "a", "b"), seen("two", "a", "b")) == ()
    assert kept(seen("one", "a"), seen("two", "a", "b")) == (EARLIER,)
    surveys = seen("one", "a", "b"), seen("two")
    assert kept(*surveys) == (EARLIER,)
    assert verified_by(surveys, 500) == Verified(500, PINS, (), ("one",))


def test_a_lie_takes_away_only_what_it_is_about():
    (left,) = kept(seen("one", "a", lie="tool:b"), seen("two"))
    assert left == Verified(100, {"a": "v1"}, (), ("one", "two"))
    (left,) = kept(seen("one", "a"), seen("two", lie="endpoint"))
    assert left == Verified(100, PINS, (), ("one",))


def test_a_doubt_ends_only_what_was_verified_at_that_place():
    doubted, new = seen("one", "a"), seen("new", "a")
    new.doubt("tool:b", "only some sessions have it")
    assert kept(doubted, seen("two"), new) == (EARLIER,)
    doubted.doubt("tool:b", "only some sessions have it")
    assert kept(doubted, seen("two"))[0].tools == {"a": "v1"}


def test_nothing_new_is_verified_by_an_earlier_result():
    (left,) = kept(seen("one"), seen("silent"), seen("partial", "a"), seen("whole", "a", "b"))
    assert left == Verified(100, PINS, (), ("one", "whole"))
    (left,) = kept(seen("one", pins=PINS | {"b": "v2"}))
    assert left.tools == {"a": "v1"}


def test_a_definition_that_another_replica_showed_is_kept_while_it_is_claimed():
    both = PINS | {"a": pin_of(["v1", "v2"])}
    earlier = [Verified(100, PINS | {"a": "v2"}, (), ("one",))]
    assert kept(seen("one", "a", "b", pins=both), earlier=earlier)[0].tools == both
    assert kept(seen("one", "a", "b"), earlier=earlier) == ()


def test_a_later_result_does_not_end_with_an_earlier_one():
    later = Verified(300, PINS, (), ("one",))
    assert kept(seen("one"), seen("two"), earlier=(EARLIER, later)) == (EARLIER, later)
