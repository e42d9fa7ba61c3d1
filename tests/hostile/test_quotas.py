"""The arithmetic of the storage quota, and its key in a policy."""

from typing import get_args

import pytest

import capneg
from capneg._readers import read_document
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import encode
from capneg_schemas.records import ArchiverStatus
from capneg_workers.services.disk import reserve_of
from capneg_workers.services.quotas import allowance_of, allowance_without_grant, default_quota
from capneg_workers.store.accounts import Purpose
from capneg_workers.telemetry.labels import PURPOSES

MIB, GIB, DAY = 1 << 20, 1 << 30, 86400
ON_DISK = [each for each in PURPOSES if each not in ("cache", "handshakes", "replicas")]


def disk(free, total=256 * GIB):
    return ArchiverStatus(0, "archive", "/", int(free), total)


def policy(**rule):
    return read_document(encode({"rules": [{"name": "r"} | rule]}), Policy, "policy")


def test_each_purpose_has_a_series():
    assert set(PURPOSES) == set(get_args(Purpose))


@pytest.mark.parametrize("status", [None, disk(80 * GIB)])
def test_real_use_fits_an_ordinary_disk(status):
    grants, calls, offers = (
        allowance_of(purpose, default_quota(status)) for purpose in ("grants", "calls", "offers")
    )
    assert grants.per_second > 200 * 1152
    assert grants.burst > 4000 * 1152 * 300
    assert calls.per_second > 500 * 200
    assert offers.per_second > 108_000 / 60
    assert offers.burst > 108_000 * 400


@pytest.mark.parametrize("total", [GIB, 20 * GIB, 4096 * GIB])
def test_one_agent_that_takes_all_it_can_leaves_room_for_a_week(total):
    status = disk(total, total)
    status = disk(total - sum(allowance_of(p, default_quota(status)).burst for p in ON_DISK), total)
    for _ in range(7 * 24):
        hourly = sum(allowance_of(p, default_quota(status)).per_second * 3600 for p in ON_DISK)
        status = disk(status.free - hourly, total)
    assert status.free > reserve_of(status)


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
