"""The arithmetic of the storage quota, and its key in a policy."""

import secrets
import tracemalloc
from collections import Counter, defaultdict
from typing import get_args

import pytest
from msgspec.structs import replace

import capneg
from capneg._client.call_log import CheckedCall, _FairQueue
from capneg._readers import read_document
from capneg_schemas.documents import Descriptor, Policy
from capneg_schemas.encoding import encode
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import ArchiverStatus
from capneg_workers.handlers.providers import _covers
from capneg_workers.services.disk import reserve_of, room_of
from capneg_workers.services.quotas import DEFAULT_QUOTA, allowance_of, allowance_without_grant
from capneg_workers.services.usage import RecentUse, Usage
from capneg_workers.store.accounts import Purpose
from capneg_workers.telemetry.labels import PURPOSES

MIB, GIB, DAY = 1 << 20, 1 << 30, 86400
PIN = "sha256:" + "0" * 64
ON_DISK = [
    each for each in PURPOSES if each not in ("narrowing", "cache", "handshakes", "replicas")
]


def disk(free, total=256 * GIB):
    return ArchiverStatus(0, "archive", "/", int(free), total)


def policy(**rule):
    return read_document(encode({"rules": [{"name": "r"} | rule]}), Policy, "policy")


def test_each_purpose_has_a_series():
    assert set(PURPOSES) == set(get_args(Purpose))


@pytest.mark.parametrize("status", [None, disk(80 * GIB), disk(20 * GIB)])
def test_real_use_fits_an_ordinary_disk(status):
    grants, calls, offers = (
        allowance_of(purpose, DEFAULT_QUOTA, status) for purpose in ("grants", "calls", "offers")
    )
    assert grants.per_second > 200 * 1152
    assert grants.burst > 4000 * 1152 * 300
    assert calls.per_second > 500 * 200
    assert offers.per_second > 108_000 / 60
    assert offers.burst > 108_000 * 400


def simulate(total, free, daily, *, days=120, forgets=()):
    """`daily` has the bytes that each (agent, part) would add to the archive in a day, which keeps
    them for 90 days. Returns the disk at its fullest, and those that were ever refused."""
    usage, stored, refused, least = defaultdict(Usage), Counter(), set(), free
    for day in range(days):
        if day in forgets:
            usage.clear()
        free, wanted = free + stored[day - 90], dict(daily)
        while wanted:
            for (agent, part), size in list(wanted.items()):
                status = disk(free, total)
                if usage[agent].is_too_much(part, status, day * DAY):
                    refused.add((agent, part))
                    del wanted[agent, part]
                    continue
                # The disk is reported every five seconds, in which a burst may come.
                step = min(int(size), allowance_of("calls", DEFAULT_QUOTA, status).burst)
                usage[agent].add(part, step, day * DAY)
                free, stored[day], wanted[agent, part] = (
                    free - step,
                    stored[day] + step,
                    size - step,
                )
                if not step:
                    del wanted[agent, part]
        least = min(least, free)
    return disk(least, total), refused


DISKS = [(252 * GIB, 76 * GIB), (40 * GIB, 20 * GIB), (20 * GIB, 5 * GIB), (8 * GIB, 8 * GIB)]


@pytest.mark.parametrize(("total", "free"), DISKS)
@pytest.mark.parametrize("parts", [1, 7])
def test_an_agent_that_takes_all_it_can_stops_short_and_stops_no_light_user(total, free, parts):
    flood = {("greedy", part): DEFAULT_QUOTA / parts for part in range(parts)}
    fullest, refused = simulate(total, free, flood | {("light", 0): free / 50 / 90})
    assert fullest.free > 2 * reserve_of(fullest)
    assert refused == set(flood)


@pytest.mark.parametrize(("total", "free"), DISKS)
def test_it_stops_short_of_the_reserve_though_its_use_is_forgotten_weekly(total, free):
    flood = {("greedy", 0): DEFAULT_QUOTA}
    fullest, _ = simulate(total, free, flood, forgets=range(0, 120, 7))
    assert fullest.free > reserve_of(fullest)


@pytest.mark.parametrize(("total", "free"), DISKS)
def test_a_holder_that_fills_a_providers_share_stops_no_other(total, free):
    daily = {("coder", "greedy"): DEFAULT_QUOTA, ("coder", "light"): free / 200 / 90}
    assert simulate(total, free, daily)[1] == {("coder", "greedy")}


@pytest.mark.parametrize(("total", "free"), DISKS)
def test_one_agent_may_fill_most_of_the_room(total, free):
    daily = {("busy", 0): 0.85 * room_of(disk(free, total)) / 90}
    assert simulate(total, free, daily)[1] == set()


def test_an_archive_that_is_elsewhere_is_not_held_to_this_disk():
    usage = Usage()
    usage.add("grants", 860 * GIB, 0)
    assert not usage.is_too_much("grants", disk(10 * GIB, 20 * GIB), 0)


def test_a_light_users_count_is_small_and_lapses():
    tracemalloc.start()
    usages = [Usage() for _ in range(1000)]
    for usage in usages:
        usage.add(("offers", ""), 2000, 0)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 400 * len(usages)
    assert usage.total(0) == 2000
    usage.add(("offers", ""), 10, 2 * LONGEST_LIFE)
    assert usage.total(2 * LONGEST_LIFE) == 10


def test_invented_names_take_bounded_memory_and_hide_no_large_one():
    used = RecentUse()
    used.add("large", MIB, 0, 60)
    invented = [secrets.token_hex(4) for _ in range(2000)]
    for name in invented:
        used.add(name, 100, 0, 60)
    assert used.of("large", 0, 60) == MIB
    assert sum(used.of(name, 0, 60) > 0 for name in invented) < 512


def test_a_flood_in_a_guards_queue_neither_drops_nor_delays_other_calls(monkeypatch):
    monkeypatch.setattr("capneg._client.call_log._MAX_WAITING", 100)
    queue = _FairQueue()
    flood = CheckedCall(0, "id", "greedy", (), "revoked", False)
    others = [replace(flood, denial=None), replace(flood, caller="planner")]
    assert sum(queue.offer(flood) for _ in range(200)) == 50
    assert all(map(queue.offer, others))
    assert [queue.take()[1] for _ in range(3)] == [flood, *others]


@pytest.mark.parametrize(
    ("change", "takes_away"),
    [
        ({}, False),
        ({"tools": ["z", "b", "a"]}, False),
        ({"tools": ["a", "b", "z"], "tool_digests": {"a": PIN, "z": PIN}}, False),
        ({"tools": ["a", "z"]}, True),
        ({"tool_digests": {}}, True),
        ({"tool_digests": {"a": PIN.replace("0", "1")}}, True),
        ({"scope": {"read": ["/work/src/**"]}}, True),
        ({"scope": {"read": []}}, True),
        ({"limits": {"tokens": 1}}, True),
    ],
)
def test_which_descriptors_take_something_away(change, takes_away):
    old = {"agent": "a", "tools": ["a", "b"], "tool_digests": {"a": PIN}}
    old |= {"scope": {"read": ["/work/**"]}, "limits": {"tokens": 9}}
    new, old = (read_document(encode(each), Descriptor, "").value for each in (old | change, old))
    assert _covers(new, old) != takes_away


def test_an_agent_without_a_grant_has_a_few_mebibytes():
    allowances = [allowance_without_grant(purpose) for purpose in ON_DISK]
    assert sum(each.burst for each in allowances) == 4 * MIB
    assert sum(each.per_second for each in allowances) * DAY == pytest.approx(16 * MIB)


@pytest.mark.parametrize(
    ("written", "size"), [("1.5 GiB", 1536 * MIB), ("20GB", 20 * 10**9), (MIB, MIB)]
)
def test_a_quota_is_a_size(written, size):
    read = policy(storage_quota=written)
    assert read.value.rules[0].storage_quota == size
    assert read_document(read.json, Policy, "policy") == read


def test_a_policy_without_a_quota_keeps_its_bytes():
    assert policy().json == b'{"rules":[{"name":"r"}]}'


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ({"storage_quota": 0}, "between 1MiB and"),
        ({"storage_quota": "lots"}, "a size such as"),
        ({"storage_quota": "1GB", "match": {"requester": "a", "provider": "b"}}, "not a pair's"),
    ],
)
def test_a_quota_that_cannot_hold_is_refused(rule, problem):
    with pytest.raises(capneg.InvalidInput, match=problem):
        policy(**rule)
