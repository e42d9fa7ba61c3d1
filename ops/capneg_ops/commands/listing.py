"""`capneg agents` and `capneg grants`."""

import asyncio
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from capneg_ops.agents import list_agents
from capneg_ops.commands import _inputs
from capneg_ops.commands._audit import exit_after
from capneg_ops.control import controlling
from capneg_ops.output import Exit, print_json, table
from capneg_schemas import moments
from capneg_schemas.canonical import plain
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.fields import agent_name
from capneg_schemas.records import DecisionRecord, Revocation
from capneg_workers.ledger import ANY, Sieve

_Entry = dict[str, Any]


def agents(arguments: Namespace) -> Exit:
    entries = asyncio.run(_agents(_inputs.credentials(arguments, OperatorCredentials)))
    rows = [
        [
            entry["name"],
            entry["state"],
            str(entry["replicas"]),
            ", ".join(f"{key}={value}" for key, value in entry["labels"].items()),
            ", ".join(entry["blocked_from"]),
        ]
        for entry in entries
    ]
    heading = ["AGENT", "STATE", "REPLICAS", "LABELS", "BLOCKED FROM"]
    return _show(arguments, entries, [heading, *rows], "no agents yet")


def grants(arguments: Namespace) -> Exit:
    name = None if arguments.agent is None else agent_name(arguments.agent, "--agent")
    entries, sieve = asyncio.run(_grants(_inputs.credentials(arguments, OperatorCredentials), name))
    entries = [entry for entry in entries if arguments.all or not entry["revocation"]]
    rows = [
        [
            entry["grant_id"],
            entry["requester"],
            entry["provider"],
            moments.spell(entry["expires_at"]),
            _note(entry),
        ]
        for entry in entries
    ]
    heading = ["GRANT", "HOLDER", "PROVIDER", "EXPIRES", "NOTE"]
    _show(arguments, entries, [heading, *rows], "no live grants")
    return exit_after(sieve)


def _show(
    arguments: Namespace, entries: list[_Entry], rows: Sequence[list[str]], empty: str
) -> Exit:
    if arguments.json:
        print_json(entries)
    else:
        print(*(table(rows, wrap=False) if entries else [empty]), sep="\n")
    return Exit.SUCCESS


async def _agents(operator: OperatorCredentials) -> list[_Entry]:
    async with controlling(operator) as control:
        return await list_agents(control)


async def _grants(operator: OperatorCredentials, name: str | None) -> tuple[list[_Entry], Sieve]:
    async with controlling(operator) as control:
        pairs = [(name, ANY), (ANY, name)] if name else [(ANY, ANY)]
        records = {
            place: r for pair in pairs async for place, r in control.ledger.live_grants(*pair)
        }
        revoked = await control.ledger.revoked()
    return [_grant(records[place], revoked) for place in sorted(records)], control.ledger.sieve


def _grant(record: DecisionRecord, revoked: dict[str, Revocation]) -> _Entry:
    revocations = (revoked.get(grant.grant_id) for grant in reversed(record.lineage))
    revocation = next(filter(None, revocations), None)
    return {
        "grant_id": record.id,
        "requester": record.requester,
        "provider": record.provider,
        "issued_at": record.time // 1000,
        "expires_at": record.expires_at,
        "ancestors": [ancestor.grant_id for ancestor in record.ancestors],
        "skill": record.skill,
        "agreed": plain(record.decision.agreed),
        "revocation": plain(revocation) if revocation else None,
    }


def _note(entry: _Entry) -> str:
    if revocation := entry["revocation"]:
        detail = f" ({revocation['detail']})" if revocation["detail"] else ""
        return f"revoked: {revocation['reason']}{detail}"
    if entry["skill"]:
        return f"exchanged for {entry['ancestors'][-1]}, to serve {entry['skill']}"
    return f"delegated from {entry['ancestors'][-1]}" if entry["ancestors"] else ""
