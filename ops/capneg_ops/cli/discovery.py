"""`capneg find` and `capneg probe`: look for providers, and check what they claim."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any, Final

import capneg
from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    count_type,
    deployment_flags,
    json_flag,
    seconds_type,
)
from capneg_ops.cli._serving import agent_folder, connect_agent, join_flags
from capneg_ops.output import Exit, clock_time, counted, describe_findings, print_json, table
from capneg_ops.process import run_async, run_until_stopped
from capneg_schemas.errors import Error, InvalidInput, Unavailable

if TYPE_CHECKING:
    from capneg._client import Matches
    from capneg_ops.probe.endpoints import KnownEndpoints
    from capneg_ops.probe.prober import Outcome, Prober

_PROVIDERS_AT_ONCE: Final = 8
_MOST_LINES: Final = 20


def add_commands(add: AddCommand) -> None:
    _find_flags(add("find", "list the providers that could meet a request", run_find))
    _probe_flags(add("probe", "check that providers serve what they advertise", run_probe))


def _find_flags(command: ArgumentParser) -> None:
    command.add_argument("request", metavar="REQUEST", help="a file, or - for standard input")
    command.add_argument("--limit", type=count_type(100), default=20, help="default: 20")
    _agent_flags(command, "with --dir, if the request names none: the agent that asks")


def run_find(arguments: Namespace) -> Exit:
    from capneg._readers import load_as
    from capneg_schemas.documents import Request
    from capneg_schemas.encoding import plain

    is_known = arguments.agent or agent_folder(arguments) is None
    agent = _agent(arguments, arguments.agent) if is_known else None
    request = load_as(arguments.request, Request, **({"agent": agent.name} if agent else {}))

    async def find() -> Matches:
        async with agent or _agent(arguments, request.agent) as asking:
            return await asking.find(plain(request), limit=arguments.limit)

    found = run_async(find())
    if arguments.json:
        print_json(plain({"matches": list(found), "why": found.why, "refusals": found.refusals}))
    elif found:
        heading = "PROVIDER", "OUTCOME", "TIER", "PROBE", "REPORTED"
        rows = [
            (m.provider, m.decision.outcome, str(m.decision.tier), m.probe, "yes" * m.reported)
            for m in found
        ]
        print(*table([heading, *rows], wrap=False), sep="\n")
    else:
        print(printable(found.why or "no provider meets the request"))
        for each in found.refusals:
            findings = each.decision.findings
            lines = describe_findings(findings, tiered=any(f.tier for f in findings))
            print(f"{each.provider}:", *lines, sep="\n")
    return Exit.SUCCESS if found else Exit.REFUSED


def _probe_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "providers", metavar="PROVIDER", nargs="*", help="default: all that policy lets it probe"
    )
    command.add_argument("--every", metavar="DURATION", help="repeat, until interrupted")
    command.add_argument(
        "--valid",
        metavar="DURATION",
        help="how long a result counts; default: 1h, or three times --every if that is longer",
    )
    command.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds_type,
        default=30.0,
        help="for all of one endpoint, and for a provider to wake; default: 30",
    )
    command.add_argument(
        "--endpoint",
        metavar="PROVIDER=URL",
        action="append",
        default=[],
        help="that URL is that provider's, though the server does not say so; repeatable",
    )
    command.add_argument(
        "--headers-file", metavar="FILE", help="'NAME: VALUE' lines for the one --endpoint"
    )
    _agent_flags(command, "with --dir: the agent that probes; default: prober")


def run_probe(arguments: Namespace) -> Exit:
    from capneg_ops.probe.prober import Prober
    from capneg_schemas.documents import Duration, agent_name, convert
    from capneg_schemas.wire import MAX_PROBE_SECONDS

    names = list(dict.fromkeys(agent_name(each, "PROVIDER") for each in arguments.providers))
    every = 0 if arguments.every is None else convert(arguments.every, Duration, "--every")
    usual = min(max(3600, 3 * every), MAX_PROBE_SECONDS)
    valid = usual if arguments.valid is None else convert(arguments.valid, Duration, "--valid")
    if not every < valid <= MAX_PROBE_SECONDS:
        problem = f"must be longer than --every, and at most {MAX_PROBE_SECONDS // 86400}d"
        raise InvalidInput(problem, field="--valid", code="usage")
    agent = _agent(arguments, arguments.agent or "prober")
    prober = Prober(agent, _known_endpoints(arguments), valid, arguments.timeout, every)
    if every:
        run_until_stopped(_keep_probing(arguments, prober, names, every))
        return Exit.SUCCESS
    return run_async(_probe_once(arguments, prober, names))


def _known_endpoints(arguments: Namespace) -> KnownEndpoints:
    from capneg._urls import parse_url
    from capneg_ops.cli._serving import upstream_headers
    from capneg_schemas.documents import agent_name

    path = arguments.headers_file
    if path is not None and len(arguments.endpoint) != 1:
        problem = "needs exactly one --endpoint, as credentials are for one server"
        raise InvalidInput(problem, field="--headers-file", code="usage")
    known, headers = {}, {} if path is None else upstream_headers(path=path)
    for name, _, url in (each.partition("=") for each in arguments.endpoint):
        parse_url(url, "the URL in --endpoint PROVIDER=URL")
        known[agent_name(name, "--endpoint"), url] = headers
    return known


async def _probe_once(arguments: Namespace, prober: Prober, names: list[str]) -> Exit:
    import asyncio

    from capneg_workers import MAX_STALE_SECONDS

    async with prober.agent:
        rows = await _round(arguments, prober, names)
    # By then every worker decides by the new results.
    await asyncio.sleep(MAX_STALE_SECONDS if rows else 0)
    if arguments.json:
        print_json({"providers": rows})
    elif not rows:
        print(f"no provider that {prober.agent.name} may probe is present, or due to be woken")
    states = {row["state"] for row in rows}
    if states & {"failed", "incomplete"}:
        return Exit.REFUSED
    return Exit.SUCCESS if states == {"verified"} else Exit.UNAVAILABLE


async def _keep_probing(arguments: Namespace, prober: Prober, names: list[str], every: int) -> None:
    import asyncio
    import time

    async with prober.agent:
        while True:
            began = time.monotonic()
            try:
                rows = await _round(arguments, prober, names)
                if arguments.json:
                    print(json.dumps({"providers": rows}))
            except Unavailable as error:
                print(f"capneg: warning: {error}", file=sys.stderr)
            await asyncio.sleep(began + every - time.monotonic())


async def _round(arguments: Namespace, prober: Prober, names: list[str]) -> list[dict[str, Any]]:
    """One provider's trouble does not keep the others from being probed."""
    import asyncio

    turns = asyncio.Semaphore(_PROVIDERS_AT_ONCE)

    async def probe(name: str) -> dict[str, Any] | None:
        try:
            async with turns:
                row = _row(await prober.probe(name, always_wakes=bool(names) and not prober.every))
        except Error as error:
            if error.code == "provider_absent" and not names:
                return None
            if error.code == "not_prober" and names and not arguments.every:
                raise
            cause = {"code": error.code, "message": str(error)}
            row = {"provider": name, "state": "unprobed", "error": cause}
        if not arguments.json:
            print(*map(printable, _lines(row)), sep="\n")
        return row

    return list(filter(None, await asyncio.gather(*map(probe, names or await prober.providers()))))


def _row(outcome: Outcome) -> dict[str, Any]:
    from msgspec.structs import asdict

    facts = {"failures": outcome.failures, "skipped": outcome.skipped}
    return {"provider": outcome.provider, "state": outcome.state} | asdict(outcome.verified) | facts


def _lines(row: dict[str, Any]) -> list[str]:
    heading = f"{row['provider']}: {row['state']}"
    if "error" in row:
        return [f"{heading}: {row['error']['message']}"]
    kinds = ("tool", "skill", "endpoint")
    if passed := [counted(len(row[f"{kind}s"]), kind) for kind in kinds if row[f"{kind}s"]]:
        heading += f"; {', '.join(passed)} verified until {clock_time(row['expires_at'])}"
    notes = [f"  failed   {each}" for each in row["failures"]]
    notes += [f"  skipped  {each}" for each in row["skipped"]]
    more = [f"  and {len(notes) - _MOST_LINES} more"] if notes[_MOST_LINES:] else []
    return [heading, *notes[:_MOST_LINES], *more]


def _agent_flags(command: ArgumentParser, who: str) -> None:
    deployment_flags(command, "the agent's .creds")
    command.add_argument("--agent", metavar="NAME", help=who)
    command.add_argument("--key", metavar="FILE", help="its private key, if it enrolled its own")
    join_flags(command)
    json_flag(command)


def _agent(arguments: Namespace, name: str | None) -> capneg.Agent:
    from capneg_schemas.documents import agent_name

    folder = agent_folder(arguments)
    where = folder and folder / "agents" / f"{agent_name(name, '--agent')}.creds"
    return connect_agent(arguments, where)
