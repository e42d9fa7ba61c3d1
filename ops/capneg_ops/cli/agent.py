"""`capneg advertise` and `capneg request`: be an agent from a shell."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import capneg
from capneg_ops.cli._flags import (
    AddCommand,
    deployment_flags,
    deployment_folder,
    json_flag,
    provider_flags,
    read_provider,
)
from capneg_ops.output import Exit, describe_decision, describe_findings, print_json
from capneg_ops.process import run_async, run_until_stopped

if TYPE_CHECKING:
    from capneg_schemas.documents import Descriptor, Request


def add_commands(add: AddCommand) -> None:
    _advertise_flags(add("advertise", "offer a descriptor, until interrupted", run_advertise))
    _request_flags(add("request", "negotiate a grant", run_request))


def _advertise_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="any file that `describe` reads")
    provider_flags(command)
    _agent_flags(command)


def run_advertise(arguments: Namespace) -> Exit:
    from capneg._readers import read_credentials
    from capneg_schemas.credentials import AgentCredentials

    if arguments.agent is None and deployment_folder(arguments) is None:
        # A card or a server has a name of its own, which is seldom the enrolled one.
        arguments.agent = read_credentials(arguments.creds, AgentCredentials).name
    run_until_stopped(_advertise(arguments, read_provider(arguments, arguments.provider)))
    return Exit.SUCCESS


async def _advertise(arguments: Namespace, descriptor: Descriptor) -> None:
    import asyncio

    from capneg_schemas.encoding import plain

    async with _connect(arguments, descriptor.agent) as agent:
        await agent.advertise(plain(descriptor))
        if arguments.json:
            print_json({"agent": agent.name, "advertising": True})
        else:
            print(f"{agent.name} is advertising; Ctrl-C withdraws it")
        await asyncio.Event().wait()


def _request_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="the provider's name")
    command.add_argument("request", metavar="REQUEST", help="a file, or - for standard input")
    command.add_argument(
        "--token", action="store_true", help="print only the token; warnings go to stderr"
    )
    _agent_flags(command)


def run_request(arguments: Namespace) -> Exit:
    from capneg._readers import load_as
    from capneg_schemas.documents import Request, format_moment

    try:
        grant = run_async(_negotiate(arguments, load_as(arguments.request, Request)))
    except capneg.Rejected as refusal:
        if arguments.json:
            print_json({"id": refusal.id, "token": None, **refusal.decision.to_dict()})
        else:
            stream = sys.stderr if arguments.token else sys.stdout
            print(*describe_decision(refusal.decision), sep="\n", file=stream)
        return Exit.REFUSED
    if arguments.json:
        facts = {"id": grant.id, "token": grant.token, "expires_at": grant.expires_at}
        print_json(facts | grant.decision.to_dict())
    elif arguments.token:
        decision = grant.decision
        warnings = [*describe_findings(decision.findings, tiered=bool(decision.tier))]
        if warnings or decision.outcome != "agreed":
            print(next(describe_decision(decision)), *warnings, sep="\n", file=sys.stderr)
        print(grant.token)
    else:
        print(*describe_decision(grant.decision), sep="\n")
        print(f"  {'grant':<9} {grant.id}, until {format_moment(grant.expires_at)}")
        print(f"  {'token':<9} {grant.token}")
    return Exit.SUCCESS


async def _negotiate(arguments: Namespace, asking: Request) -> capneg.Grant:
    from capneg_schemas.encoding import plain

    async with _connect(arguments, asking.agent) as agent:
        return await agent.negotiate(arguments.provider, plain(asking))


def _agent_flags(command: ArgumentParser) -> None:
    deployment_flags(command, "the agent's .creds")
    command.add_argument("--key", metavar="FILE", help="its private key, if it enrolled its own")
    command.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=10.0, help="default: 10"
    )
    json_flag(command)


def _connect(arguments: Namespace, name: str) -> capneg.Agent:
    folder = deployment_folder(arguments)
    where = folder / "agents" / f"{name}.creds" if folder else arguments.creds
    return capneg.connect(where, key=arguments.key, timeout=arguments.timeout)
