"""`serve` can leave its offer for when it has stopped."""

import pytest

pytestmark = [pytest.mark.environment, pytest.mark.asyncio(loop_scope="module")]


async def test_the_offer_stands_after_the_gateway(serve):
    served = await serve(standing=3600)
    await served.stop()
    caller = await served.caller()
    assert caller.grant.decision.agreed.endpoints == (served.url,)
