"""A report counts in full for its reporter, and for others only beside other requesters'."""

from capneg_schemas.records import Misses
from capneg_workers.store.misses import (
    HALF_LIFE_SECONDS,
    OUTAGE_HALF_LIFE_SECONDS,
    reputation,
    with_report,
)


def reported(*reports):
    misses = Misses()
    for report in reports:
        misses = with_report(misses, *report)
    return misses


def test_one_requester_and_its_delegates_change_nothing_for_others():
    flood = [(f"delegate-{n}", "rival", second) for second in (0, 20, 40) for n in range(300)]
    misses = reported(*flood, ("rival", "rival", 40), ("honest", "honest", 40))
    assert len(misses.by_reporter) == 10
    assert reputation(reported(*flood), "anyone", 40) == (False, 0)
    assert reputation(misses, "anyone", 40) == (False, 2)
    assert all(reputation(misses, name, 40).is_demoted for name in ("rival", "honest"))


def test_three_requesters_demote_it_until_their_reports_decay():
    misses = reported(*((name, name, 0) for name in "abc"), ("a", "a", 1), ("b", "b", 10))
    assert reputation(misses, "anyone", HALF_LIFE_SECONDS).is_demoted
    later = [reputation(misses, name, HALF_LIFE_SECONDS + 20).is_demoted for name in "abz"]
    assert later == [False, True, False]
    assert not reputation(misses, "b", 3 * HALF_LIFE_SECONDS).is_demoted


def test_an_outage_soon_fades_and_a_probe_excuses_only_that():
    outage = with_report(Misses(), "a", "a", 100, is_outage=True)
    assert reputation(outage, "a", 101, excused_until=99).is_demoted
    assert not reputation(outage, "a", 101, excused_until=100).is_demoted
    assert not reputation(outage, "a", 101 + OUTAGE_HALF_LIFE_SECONDS).is_demoted
    lie = with_report(with_report(outage, "a", "a", 101), "a", "a", 120, is_outage=True)
    assert reputation(lie, "a", 100 + HALF_LIFE_SECONDS, excused_until=200).is_demoted
