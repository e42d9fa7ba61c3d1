"""Survey the functions that a provider serves over the bus."""

import asyncio
import json
import time
from collections import defaultdict
from typing import Final

from capneg import CallFailed, Denied, Error, Grant, InvalidInput, Unavailable
from capneg.engine import definitions_in
from capneg_ops.probe.survey import BrokerAway, NotProbed, Survey, item_of

_ROUND_SECONDS: Final = 2.0
_PAUSE_SECONDS: Final = 0.02


async def survey_bus(survey: Survey, timeout: float) -> None:
    # What such a provider does not serve here, it may serve in a way that is not probed.
    has_another_way = bool(survey.offer.protocols or survey.offer.endpoints)
    grant = await survey.negotiate()
    try:
        served = await _served_by_all(survey, grant, timeout / 3)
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
            is_outage = isinstance(error, Unavailable) and error.code != "not_served"
            note = survey.skip if is_outage else survey.fail
            note(item_of(call), f"its probe call failed: {str(error)[:200]}")
        else:
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            survey.check_result(call, text)


async def _served_by_all(survey: Survey, grant: Grant, timeout: float) -> dict[str, set[str]]:
    """Replicas answer in turn, so it asks again while a stated definition has yet to be seen."""
    served: defaultdict[str, set[str]] = defaultdict(set)
    end = None
    while True:
        for tool in await grant.tools(timeout=timeout):
            served[tool.name].add(tool.digest)
        end = end or time.monotonic() + min(_ROUND_SECONDS, timeout)
        stated = ((name, definitions_in(survey.pins.get(name))) for name in served)
        if time.monotonic() > end or all(len(d) < 2 or d <= served[name] for name, d in stated):
            return served
        await asyncio.sleep(_PAUSE_SECONDS)


def _check_own_side(error: Error) -> None:
    if error.code in ("bus_unavailable", "unconfirmed", "old_credentials"):
        raise BrokerAway(error) from None
