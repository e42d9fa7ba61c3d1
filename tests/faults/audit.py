"""Read what the store and its archive hold after a fault, and what `audit verify` says of it."""

import math
import re

from capneg_ops.audit.keys import keys_of
from capneg_ops.audit.selection import Selection
from capneg_ops.audit.verification import verify_store
from capneg_workers import History as Audit
from capneg_workers import RecordDecoder, stored_epochs
from tests.faults.history import Finding

_LOST_CALLS = re.compile(r"messages (\d+) to \d+ of capneg-calls")


async def read_audit(store, rig, history):
    audit, provider = Audit(store, RecordDecoder()), history.descriptor["agent"]
    (log,) = await audit.logs()
    extent = await log.extent()
    entries = {entry.sequence: entry async for entry in log.within(extent)}
    times = {position: entry.time for position, entry in entries.items()}
    since = history.unix(history.began)
    records = [await audit.reader.read(e) for e in entries.values() if e.time >= since]
    history.records = [record for record in records if record and record.provider == provider]
    history.epochs = list((await stored_epochs(store)).epochs)
    trusted = keys_of(rig.stack.operator)
    result = await verify_store(audit, Selection(), trusted, lambda *_: None, None)
    history.findings = []
    for each in result.problems:
        between = None
        if calls := _LOST_CALLS.match(each.message):
            reports = audit.calls.within(await audit.calls.extent())
            between = _around({e.sequence: e.time async for e in reports}, int(calls[1]))
        elif each.sequence is not None:
            between = _around(times, each.sequence)
        history.findings.append(Finding(each.kind, each.message, between))
    history.vanished = sorted(rig.recorded - set(times.values()))
    rig.recorded = set(times.values())


def _around(times, position):
    """An entry's time, or those of its nearest neighbours if it is gone."""
    earlier = max((time for each, time in times.items() if each <= position), default=0)
    later = min((time for each, time in times.items() if each >= position), default=math.inf)
    return earlier, later
