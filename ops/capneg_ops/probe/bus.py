"""Survey the functions that a provider serves over the bus."""

import json

from capneg import CallFailed, Denied, Error, InvalidInput, Unavailable
from capneg_ops.probe.survey import BrokerAway, NotProbed, Survey, item_of


async def survey_bus(survey: Survey, timeout: float) -> None:
    # What such a provider does not serve here, it may serve in a way that is not probed.
    has_another_way = bool(survey.offer.protocols or survey.offer.endpoints)
    grant = await survey.negotiate()
    try:
        served = {tool.name: [tool.digest] for tool in await grant.tools(timeout=timeout / 3)}
    except (Unavailable, InvalidInput) as error:
        _check_own_side(error)
        if has_another_way:
            raise NotProbed("it has no MCP endpoint, and does not answer calls") from None
        raise
    survey.compare_tools(served, grant, may_be_elsewhere=has_another_way)
    for call in survey.calls_to_make(grant):
        try:
            result = await grant.call(call.tool or "", call.arguments)
        except Denied as denial:
            survey.skip(item_of(call), f"its probe call was denied: {denial}")
        except (CallFailed, InvalidInput, Unavailable) as error:
            _check_own_side(error)
            survey.fail(item_of(call), f"its probe call failed: {str(error)[:200]}")
        else:
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            survey.check_result(call, text)


def _check_own_side(error: Error) -> None:
    if error.code in ("bus_unavailable", "unconfirmed", "old_credentials"):
        raise BrokerAway(error) from None
