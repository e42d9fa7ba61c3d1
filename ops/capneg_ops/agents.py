"""The enrolled agents, as an operator sees them."""

from typing import Any

from capneg_ops.control import Control
from capneg_schemas.records import Enrolment, Holds, Roster
from capneg_workers.log import latest_values
from capneg_workers.store import AGENTS, ROSTERS


async def list_agents(control: Control) -> list[dict[str, Any]]:
    holds = await control.registry.holds(fresh=True)
    rosters = await latest_values(control.store, ROSTERS, Roster)
    enrolments = await latest_values(control.store, AGENTS, Enrolment)
    return [
        _agent(enrolments[name], rosters.get(name, Roster()), holds) for name in sorted(enrolments)
    ]


def _agent(enrolment: Enrolment, roster: Roster, holds: Holds) -> dict[str, Any]:
    own = [hold for hold in holds.holds if hold.agent == enrolment.name]
    suspension = next((hold for hold in own if hold.provider is None), None)
    return {
        "name": enrolment.name,
        "state": "removed" if enrolment.removed_at else "suspended" if suspension else "active",
        "reason": suspension.reason if suspension else None,
        "labels": enrolment.labels,
        "public_key": enrolment.public_key,
        "enrolled_at": enrolment.enrolled_at,
        "replicas": 0 if enrolment.removed_at else len(roster.replicas),
        "blocked_from": [hold.provider for hold in own if hold.provider],
    }
