"""`capneg policy suggest`: what was granted against what was used, and the policy that follows."""

import asyncio
import sqlite3
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Final

import yaml

from capneg._messages import printable
from capneg_ops.commands import _inputs
from capneg_ops.commands._audit import exit_after
from capneg_ops.output import Exit, print_json
from capneg_ops.suggest.evidence import Evidence
from capneg_ops.suggest.gather import gather
from capneg_ops.suggest.tighten import suggest
from capneg_schemas.canonical import Canonical, plain
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import Unavailable
from capneg_schemas.policy import Policy
from capneg_workers.ledger import Sieve
from capneg_workers.registry import Registry
from capneg_workers.store import open_store

_MOST_ON_A_LINE: Final = 12
_REASONS: Final = {
    "required": "a request requires it, and would be rejected without",
    "covers_a_call": "it was asked for whole, though only a qualified form was called",
    "constraint": "a constraint needs it",
    "delegated": "a delegate needs it",
    "exchanged": "it was exchanged for a tool grant",
    "no_reports": "the provider reports no calls",
    "lost_calls": "call records were lost",
    "clipped": "a call's record was cut short",
    "not_path_checked": "a call's paths were not checked",
    "relative_path": "a call named a relative path",
    "not_recorded": "a gateway or the hook checks it without recording it",
    "folded": "too many paths to list",
    "as_in_force": "no narrower pattern is sure to pass and to lie within the policy",
}
_NOTES: Final = {
    "idle_rejected": "grants had no call, and their requests would be rejected; see --keep-idle",
    "rejected_now": "grants are left aside, as the policy in force would not issue them",
    "denied_now": "calls are left aside, as the policy in force would not pass them",
    "no_reports": "grants are kept as granted, as the provider reports no calls",
    "lost_calls": "grants are kept as granted, as records of their calls may be lost",
    "not_tightened": "grants passed under nothing tighter, so the allows in force stay",
}


def run(arguments: Namespace) -> Exit:
    operator = _inputs.credentials(arguments, OperatorCredentials)
    sieve = Sieve()
    try:
        with closing(Evidence()) as evidence:
            in_force = asyncio.run(_read(operator, evidence, sieve))
            policy, pairs = suggest(in_force.value, evidence, keep_idle=arguments.keep_idle)
            totals = {"calls": evidence.calls, "lost_calls": evidence.lost}
    except sqlite3.OperationalError as error:
        problem = f"the temporary database failed: {error}; set TMPDIR to a folder with room"
        raise Unavailable(problem, code="store_unavailable") from None
    totals["grants"] = sum(pair["grants"] for pair in pairs)
    totals["unmatched_calls"] = totals["calls"] - sum(sum(p["calls"].values()) for p in pairs)
    if all(pair["suggested"] is None for pair in pairs):
        print("capneg: warning: the audit shows no use, so this admits nobody", file=sys.stderr)
    fields: dict[str, Any] = {"rules": []} | plain(policy)
    if arguments.json:
        facts = {"format": 1, "based_on": in_force.digest, **totals}
        print_json(facts | {"pairs": pairs, "policy": fields})
        return exit_after(sieve)
    for line in _describe(pairs, totals):
        print(printable(line), file=sys.stderr)
    print(f"# Suggested by capneg, within the policy {in_force.digest}.")
    # With escapes for all but ASCII, it reads back the same whatever the terminal's encoding.
    print(yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=100), end="")
    return exit_after(sieve)


async def _read(
    operator: OperatorCredentials, evidence: Evidence, sieve: Sieve
) -> Canonical[Policy]:
    async with open_store(operator.store, "capneg-operator") as store:
        await gather(store, evidence, sieve)
        return await Registry(store).policy(fresh=True)


def _describe(pairs: Sequence[dict[str, Any]], totals: dict[str, int]) -> Iterator[str]:
    for pair in pairs:
        serving = f", serving {pair['skill']}" if pair["skill"] else ""
        calls = ", ".join(f"{count} {result}" for result, count in pair["calls"].items())
        dropped = "; no longer admitted" if pair["suggested"] is None else ""
        agents = f"{pair['requester']} -> {pair['provider']}{serving}"
        yield f"{agents}: grants: {pair['grants']}; calls: {calls}{dropped}"
        for key in ("granted", "used", "unused"):
            yield f"  {key:<8} {_listed(pair[key])}"
        told: set[str] = set()
        for reason, words in _REASONS.items():
            if items := [item for item in pair["kept"].get(reason, ()) if item not in told]:
                told.update(items)
                yield f"  {'kept':<8} {_listed(items)} ({words})"
        for note in pair["notes"]:
            yield f"  {'note':<8} {note['count']} of its {_NOTES[note['code']]} ({note['example']})"
    yield (
        "in all: grants: {grants}; calls: {calls}, of which {unmatched_calls} name no recorded "
        "grant; lost calls: {lost_calls}".format(**totals)
    )


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_ON_A_LINE
    return (", ".join(items[:_MOST_ON_A_LINE]) or "-") + (f" and {more} more" if more > 0 else "")
