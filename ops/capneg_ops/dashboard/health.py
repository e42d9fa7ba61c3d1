"""The workers, and the state of the broker that follows from theirs. It is given the time."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from capneg_workers import SILENT_SECONDS, MetricsSnapshot

FAILING_SECONDS: Final = 20
"""A failure colours the light for so long."""
SERVING: Final = "serving"

_REMEMBERED_SECONDS: Final = 300
_MOST_WORKERS: Final = 1024
_STOPPAGES: Final[tuple[str, ...]] = (
    *("disk_full", "audit_full", "redis_unavailable", "store_unavailable", "worker_clock"),
)
"""The conditions under which a worker grants nothing. Any other is a warning."""
_FAILURES_OF_AGENTS: Final = ("provider_absent", "handshake_timeout", "changed", "rate_limited")
_OVERLOADS: Final = ("overloaded", "busy")
"""A worker that turns some messages away is serving others, and each agent has its turn."""
_CLOCKS: Final = frozenset({"worker_clock", "clock_off"})


def stoppage_of(conditions: Sequence[str]) -> str | None:
    return next((each for each in _STOPPAGES if each in conditions), None)


class _Heard(NamedTuple):
    snapshot: MetricsSnapshot
    time: float

    @property
    def started(self) -> float:
        return self.time - self.snapshot.uptime

    @property
    def address(self) -> tuple[str, int]:
        return self.snapshot.host, self.snapshot.port


class Workers:
    def __init__(self) -> None:
        self._last: dict[str, _Heard] = {}

    def note(self, snapshot: MetricsSnapshot, time: float) -> None:
        """In any order."""
        known = self._last.get(snapshot.run)
        if known is None or time >= known.time:
            self._last[snapshot.run] = _Heard(snapshot, time)
        if len(self._last) > _MOST_WORKERS:
            del self._last[min(self._last, key=lambda run: self._last[run].time)]

    def rows(self, now: float) -> list[dict[str, Any]]:
        rows = [
            {
                "host": snapshot.host,
                "pid": snapshot.pid,
                "state": state,
                "uptime": snapshot.uptime,
                "heard": time,
                "conditions": snapshot.conditions if state == "up" else (),
                # One that was killed did not tell of its last negotiations.
                "served": snapshot.served if state in ("up", "stopped") else None,
            }
            for (snapshot, time), state in self._states(now)
        ]
        return sorted(rows, key=lambda row: (row["state"] != "up", row["host"], row["pid"]))

    def state(self, now: float) -> str | None:
        """`SERVING`, or why no worker can grant, or None if none is up."""
        up = (heard.snapshot for heard, state in self._states(now) if state == "up")
        states = [stoppage_of(each.conditions) or SERVING for each in up]
        return SERVING if SERVING in states else min(states, default=None)

    def health(self, now: float, failures: Sequence[str]) -> dict[str, list[str]]:
        """`causes` make the broker fail, and `warnings` do not. `failures` are those of late."""
        up = [heard.snapshot for heard, state in self._states(now) if state == "up"]
        conditions = dict.fromkeys(each for snapshot in up for each in snapshot.conditions)
        is_stopped = all(stoppage_of(snapshot.conditions) for snapshot in up)
        causes = [each for each in _STOPPAGES if is_stopped and each in conditions]
        # An agent that meets a wrong clock tries again, and reaches a worker with a right one.
        has_right_clock = any(_CLOCKS.isdisjoint(snapshot.conditions) for snapshot in up)
        harmless = (*_FAILURES_OF_AGENTS, *_OVERLOADS, *(_CLOCKS if has_right_clock else ()))
        causes += [each for each in failures if each not in (*harmless, *causes)]
        if "disk_full" in causes and "store_unavailable" not in conditions:
            causes = [each for each in causes if each != "store_unavailable"]  # Its agents' code.
        warnings = [*conditions, *(each for each in failures if each in _OVERLOADS)]
        return {"causes": causes, "warnings": [each for each in warnings if each not in causes]}

    def _states(self, now: float) -> list[tuple[_Heard, str]]:
        """A worker that started after another's last word stands in for it: at once if it has the
        same address, and otherwise once the other is silent."""
        known = [each for each in self._last.values() if now - each.time <= _REMEMBERED_SECONDS]
        spare, found = sorted(known, key=lambda each: each.started), []
        for heard in sorted(known, key=lambda each: each.time):
            is_silent = now - heard.time > SILENT_SECONDS
            later = [each for each in spare if each.started > heard.time]
            heirs = [each for each in later if each.address == heard.address]
            if heirs := heirs or (later if is_silent and not heard.snapshot.is_last else []):
                spare.remove(heirs[0])
            state = "replaced" if heirs else "silent" if is_silent else "up"
            found.append((heard, "stopped" if heard.snapshot.is_last else state))
        return found
