"""Instances of one agent: what they share, and what they keep from each other."""

import pytest

from tests.support.instances import fleet_of

READ = {"require": {"tools": ["read_file"]}}


@pytest.fixture
async def fleet(stack, tmp_path):
    async with fleet_of(stack, tmp_path) as made:
        yield made


async def test_x(fleet, coder):
    a = await fleet.join(await fleet.agent("planner"))
    print(await a.negotiate(coder.name, {"agent": a.name, **READ}))
