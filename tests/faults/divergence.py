"""How a test takes a failure on a NATS cluster."""

import contextlib

import pytest

from tests.deployment.servers import KNOWS_SYNC_INTERVAL
from tests.faults.blocks import diverged

_WHATEVER_IS_STORED = ("partition:", "decision:", "wait:")


@contextlib.contextmanager
def unless_nats_diverged(folder):
    """Expect a failure only on NATS 2.9, and only if its files show the cause."""
    try:
        yield
    except (AssertionError, TimeoutError) as error:
        if not KNOWS_SYNC_INTERVAL and (streams := diverged(folder)):
            pytest.xfail(f"NATS 2.9 has let the replicas of {streams} diverge: {error!r}")
        raise


def assert_sound_unless_nats_diverged(rig, violations):
    assert [line for line in violations if line.startswith(_WHATEVER_IS_STORED)] == []
    with unless_nats_diverged(rig.folder):
        assert violations == [], violations
