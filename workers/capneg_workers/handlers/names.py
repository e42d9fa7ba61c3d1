"""Empty what the workers have filed under the names of removed agents, before others take them."""

from collections.abc import Collection

from capneg._clock import now_millis
from capneg_schemas.records import Approved, Misses, ProbeRecord, Roster
from capneg_workers.handlers.ownership import disown
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import APPROVALS, MISSES, PROBES, ROSTERS
from capneg_workers.store.streams import latest_values, put_timed


async def clear_names(store: Store, names: Collection[str]) -> int:
    """Returns when that was, in Unix milliseconds by NATS's clock."""

    def without_their_reports(held: Misses | None) -> Misses | None:
        reports = held.by_reporter.items() if held else ()
        return held and Misses({name: each for name, each in reports if name not in names})

    await disown(store, names)
    for provider, misses in (await latest_values(store, MISSES, Misses)).items():
        if provider in names:
            await store.put(MISSES, provider, Misses())
        elif without_their_reports(misses) != misses:
            await store.edit(MISSES, provider, Misses, without_their_reports)
    cleared_at = None
    for name in names:
        # Not deleted: then whatever comes first under a name that requesters know would be trusted.
        await store.edit(APPROVALS, name, Approved, lambda held: held and Approved({}))
        await store.edit(
            PROBES, name, ProbeRecord, lambda held: held and ProbeRecord("", held.sent, held.epoch)
        )
        cleared_at = await put_timed(store, ROSTERS, name, Roster())
    return int(cleared_at * 1000) if cleared_at else now_millis()
