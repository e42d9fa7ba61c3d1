"""A meter's arithmetic, held against a list of every call."""

import random
from bisect import bisect_left
from decimal import Decimal

import pytest

from capneg_schemas.decision import AgreedBudget
from capneg_schemas.encoding import decode_stored, encode
from capneg_workers.store.layout import METER_HISTORY
from capneg_workers.store.meters import MOST_SPENDS, Gaps, Meter, Reservation, left_of, wait_for

ONE = Decimal(1)


def after_a_call(meter, now):
    reserved = meter.reserving(meter.budget, Reservation("call", str(now), ONE)).next_version()
    return reserved.as_read(now, Gaps()).settled({str(now): True}, now)


@pytest.mark.parametrize(("most", "late"), [(5, 0), (MOST_SPENDS, 0), (200, 200)])
def test_no_span_has_more_and_a_call_comes_back_at_most_a_fiftieth_late(most, late):
    budget = AgreedBudget(calls=most, per=10)
    meter, allowed, now, draw = Meter(budget), [], 1, random.Random(most)
    for _ in range(900):
        now += draw.randrange(1, 10_000 // most)
        if wait := wait_for(budget, meter.counted((), now), ONE, now):
            then = now + round(wait * 1000)
            assert then <= allowed[-most] + 10_001 + late
            assert wait_for(budget, meter.counted((), then - 1), ONE, then - 1)
            assert not wait_for(budget, meter.counted((), then), ONE, then)
        else:
            meter = after_a_call(meter, now)
            allowed.append(now)
            assert len(allowed) - bisect_left(allowed, now - 10_000) <= most
            assert len(meter.spent) <= MOST_SPENDS
    assert 2 * most < len(allowed) < 900
    assert meter.settled({}, now + 10_001).spent == ()


def test_a_reservation_counts_before_it_has_a_time_and_once_for_each_call():
    budget = AgreedBudget(calls=5, per=1)
    attempts = [Reservation(call, attempt, ONE) for call, attempt in ("a1", "a2", "b3")]
    assert left_of(budget, Meter(budget).counted(attempts, 10**12)) == 3


@pytest.mark.parametrize("most", [3, 100, 1_000_000])
def test_a_power_cut_that_keeps_only_what_was_synced_refills_nothing(most):
    budget = AgreedBudget(calls=most)
    synced = meter = Meter(budget)
    for calls in range(1, min(most, 100) + 1):
        meter = after_a_call(meter, calls)
        if meter.credit_id != synced.credit_id:
            synced = decode_stored(encode(meter), Meter, "a meter")
        assert meter.writes - synced.writes < METER_HISTORY
        kept = synced.as_read(calls, Gaps(power_cut=calls))
        assert kept.as_read(calls, Gaps(power_cut=calls)) == kept
        assert 0 <= most - calls - left_of(budget, kept.counted((), calls)) <= most // 20
