"""The calls that guards and gateways denied, newest first, and those that they could not report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

from msgspec.structs import replace

from capneg_ops.dashboard.negotiations import read_page, shortened
from capneg_ops.dashboard.search import Search, newest_on
from capneg_schemas.errors import InvalidInput
from capneg_schemas.instances import split_address
from capneg_schemas.wire import CallRecord, Report
from capneg_workers import ANY, History, StreamEntry, as_report, redact, reports_of

_LONGEST_DELAY_SECONDS: Final = 3600
"""A time that a report claims is believed only if it is within so long before it was stored."""


async def denied_calls(history: History, search: Search, before: int | None) -> dict[str, Any]:
    """`lost` counts the unreported calls in all that was read, as any of them might have fitted."""
    lost = 0

    async def rows_of(entry: StreamEntry) -> list[dict[str, Any]]:
        nonlocal lost
        try:
            report = as_report(entry)
        except InvalidInput:
            return []  # `capneg audit verify` is what tells of a damaged entry.
        lost += report.lost
        return list(_rows(report, entry.time, search))

    held = await history.calls.extent()
    positions = held if before is None else range(held.start, min(held.stop, before))
    page = await read_page(newest_on(history.calls, [reports_of(ANY)], positions), rows_of)
    return page | {"lost": lost}


def _rows(report: Report, stored_at: float, search: Search) -> Iterator[dict[str, Any]]:
    provider = report.agent
    if report.lost and search.fits([provider], f"{provider}\nlost"):
        yield {"time": stored_at, "provider": provider, "state": "lost", "count": report.lost}
    # An agent that retries in a loop takes one row of a report, with the time of its last try.
    counts = Counter[CallRecord]()
    times: dict[CallRecord, int] = {}
    for call in reversed(report.calls):
        if call.denied is not None:
            counts[alike := replace(call, time=0)] += 1
            times.setdefault(alike, call.time)
    for call, count in counts.items():
        caller, code = call.caller and redact(call.caller), redact(call.denied or "")
        state = "observed" if call.observed else "denied"
        items = [redact(item) for item in call.items]
        text = "\n".join(filter(None, (caller, provider, state, code, call.grant_id, *items)))
        if search.fits((caller and split_address(caller)[0], provider), text.casefold()):
            is_likely = stored_at - _LONGEST_DELAY_SECONDS <= times[call] / 1000 <= stored_at
            yield {
                "time": times[call] / 1000 if is_likely else stored_at,
                "provider": provider,
                "state": state,
                "count": count,
                "caller": caller,
                "code": code,
                "items": list(map(shortened, items)),
                "grant_id": call.grant_id,
            }
