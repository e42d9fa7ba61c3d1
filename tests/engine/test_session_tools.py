"""Replicas pool the tools that their sessions add, and intersect all others."""

import pytest

from capneg import engine
from capneg_schemas.documents import Descriptor, convert
from capneg_schemas.encoding import canonical


def replica(tools, in_sessions=None):
    marked = {} if in_sessions is None else {"session_tools": list(in_sessions)}
    return convert({"agent": "coder", "tools": list(tools)} | marked, Descriptor, "")


@pytest.mark.parametrize(
    ("replicas", "offered"),
    [
        ([replica("ab", "b"), replica("a", "")], "ab"),
        ([replica("ab", "b"), replica("ac", "c"), replica("ad", "")], "abc"),
        ([replica("a", "b"), replica("a", "")], "a"),
        # The second would serve whatever a grant has.
        ([replica("ab", "b"), replica("a")], "a"),
    ],
)
def test_a_session_tool_is_offered_while_any_replica_has_it(replicas, offered):
    for order in (replicas, replicas[::-1]):
        assert sorted(engine.pool(order).tools) == list(offered)


def test_a_narrower_offer_takes_a_session_tool_away():
    common = engine.meet(replica("abc", "bc"), replica("ac", ""))
    assert (common.tools, common.session_tools) == (("a", "c"), ("c",))


def test_a_descriptor_that_does_not_state_them_keeps_its_bytes():
    assert canonical(replica("a")).json == b'{"agent":"coder","tools":["a"]}'
