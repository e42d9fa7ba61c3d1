"""A prober may be an instance, which is gone long before its results are."""

import pytest

import capneg
from capneg._client import ask_broker
from capneg_ops.admin.instances import end_instance
from capneg_schemas import wire
from tests.probe.support import needing, record
from tests.probe.test_broker import granted
from tests.support.instances import fleet_of
from tests.support.waiting import until

pytestmark = pytest.mark.environment


async def test_a_result_outlasts_a_lapse_but_not_a_cut_off(stack, join, tool, tmp_path):
    shop, careful = await join("shop"), await join("careful")
    await shop.advertise({"agent": shop.name, "tools": [tool], "tool_digests": {tool: "v1"}})
    async with fleet_of(stack, tmp_path) as fleet:
        name = await fleet.agent("prober")
        prober, control = await fleet.join(name, seconds=3), fleet.control
        await record(prober, shop.name, {tool: "v1"}, seconds=200)

        async def has_lapsed():
            return not await control.registry.live_instance(*prober.address.split("~"))

        await until(has_lapsed)
        grant = await granted(careful, shop, needing(careful, tool))
        successor = await fleet.join(name)
        assert (
            await ask_broker(successor, wire.Inspect, wire.Inspected, provider=shop.name)
        ).is_own
        await end_instance(control, prober.address, "stolen")
        assert grant.id in await until(lambda: control.ledger.revoked(careful.name))
        with pytest.raises(capneg.Rejected):
            await careful.negotiate(shop.name, needing(careful, tool))
