"""Survey the functions that a provider serves over the bus."""

import asyncio
import json
import time
from collections import defaultdict
from functools import partial
from typing import Final

from capneg import CallFailed, Denied, Error, Grant, InvalidInput, Unavailable
from capneg.engine import definitions_in
from capneg_ops.probe.outages import BROKER_AWAY, is_outage
from capneg_ops.probe.survey import BrokerAway, NoAnswer, Survey, item_of
from capneg_schemas.documents import ProbeCall

_ROUND_SECONDS: Final = 2.0
_PAUSE_SECONDS: Final = 0.02


async def survey_bus(survey: Survey, timeout: float) -> None:
    # What such a provider does not serve here, it may serve in a way that is not probed.
    has_another_way = bool(survey.offer.protocols or survey.offer.endpoints)
    grant = await survey.negotiate()
    try:
        await _compare_replicas(survey, grant, timeout / 3, may_be_elsewhere=has_another_way)
    except Error as error:
        if error.code in BROKER_AWAY:
            raise BrokerAway(error) from None
        if has_another_way and is_outage(error):
            raise NoAnswer("it has no MCP endpoint, and does not answer calls") from None
        raise
    await survey.make_calls(grant, partial(_call, survey, grant))


async def _compare_replicas(
    survey: Survey, grant: Grant, timeout: float, *, may_be_elsewhere: bool
) -> None:
    """Replicas answer in turn, so it asks again while a stated definition has yet to be seen."""
    served: defaultdict[str, set[str]] = defaultdict(set)
    stated = {name: definitions_in(survey.pins.get(name)) for name in survey.claimed_tools}
    end = None
    while True:
        for tool in await grant.tools(timeout=timeout):
            served[tool.name].add(tool.digest)
        survey.compare_listed(served)
        survey.note_unlisted(served, grant, may_be_elsewhere=may_be_elsewhere)
        end = end or time.monotonic() + min(_ROUND_SECONDS, timeout)
        is_all_seen = all(
            name in served and (len(pins) < 2 or pins <= served[name])
            for name, pins in stated.items()
        )
        if is_all_seen or time.monotonic() > end:
            return
        await asyncio.sleep(_PAUSE_SECONDS)


async def _call(survey: Survey, grant: Grant, call: ProbeCall) -> None:
    try:
        result = await grant.call(call.tool or "", call.arguments)
    except Denied as denial:
        survey.note_error(item_of(call), denial, "its probe call was denied: ")
    except (CallFailed, InvalidInput, Unavailable) as error:
        if isinstance(error, Unavailable) and error.code != "not_served":
            raise
        survey.fail(item_of(call), f"its probe call failed: {str(error)[:200]}")
    else:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        survey.check_result(call, text)
