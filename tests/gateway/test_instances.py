"""`serve` in front of the instances of one agent."""

import pytest

from tests.gateway.callers import HELLO, request
from tests.gateway.fronts import denial
from tests.gateway.test_serve import caller, flags, provider, site  # noqa: F401 - fixtures
from tests.support.instances import fleet_of

pytestmark = pytest.mark.environment


async def test_a_session_is_its_instances_alone(stack, provider, caller, tmp_path):  # noqa: F811
    async with fleet_of(stack, tmp_path) as fleet:
        name = await fleet.agent("planner")
        a, b = [await caller(await fleet.join(name), provider) for _ in range(2)]
        await a.ask("initialize", **HELLO)
        assert denial(await a.call("read")) is None
        assert (await b.post(request("tools/list"), **a.headers)).status_code == 404
