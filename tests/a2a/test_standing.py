"""`serve` can leave its offer for when it has stopped."""

import pytest

pytestmark = [pytest.mark.environment, pytest.mark.asyncio(loop_scope="module")]


async def test_the_offer_stands_after_the_gateway(serve, planner):
    served = await serve(standing=3600)
    await served.running.aclose()
    await served.provider.close()
    request = {"agent": planner.name, "protocols": [{"name": "a2a"}], "want": {"skills": "*"}}
    matches = await planner.find(request, limit=100)
    assert (served.provider.name, True) in [(each.provider, each.away) for each in matches]
