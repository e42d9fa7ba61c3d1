"""How a test takes the violations of a run on a NATS cluster."""

import pytest

from tests.deployment.servers import KNOWS_SYNC_INTERVAL
from tests.faults.blocks import diverged

_WHATEVER_IS_STORED = ("partition:", "decision:", "wait:")


def assert_sound_unless_nats_diverged(rig, violations):
    """Only on NATS 2.9, and only if its files show it."""
    assert [line for line in violations if line.startswith(_WHATEVER_IS_STORED)] == []
    if violations and not KNOWS_SYNC_INTERVAL and (streams := diverged(rig.folder)):
        pytest.xfail(f"NATS 2.9 has let the replicas of {streams} diverge: {violations}")
    assert violations == []
