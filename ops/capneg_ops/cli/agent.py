"""`capneg advertise`, `capneg request` and `capneg call`: be an agent from a shell."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import capneg
from capneg_ops.cli._flags import (
    AddCommand,
    deployment_flags,
    json_flag,
    provider_flags,
    read_provider,
    seconds_type,
)
from capneg_ops.cli._serving import agent_folder, connect_agent, join_flags
from capneg_ops.output import Exit, describe_decision, describe_findings, print_json
from capneg_ops.process import run_async, run_until_stopped
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.cli._call_arguments import TypedArguments
    from capneg_schemas.documents import Descriptor, Request


def add_commands(add: AddCommand) -> None:
    _advertise_flags(add("advertise", "offer a descriptor, until interrupted", run_advertise))
    _request_flags(add("request", "negotiate a grant", run_request))
    _call_flags(add("call", "negotiate for a tool, and call it", run_call))


def _advertise_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="any file that `describe` reads")
    provider_flags(command)
    _agent_flags(command)


def run_advertise(arguments: Namespace) -> Exit:
    agent = _sole_agent(arguments, arguments.timeout)
    if agent and arguments.agent is None:
        # A card or a server has a name of its own, which is seldom the enrolled one.
        arguments.agent = agent.name
    descriptor = read_provider(arguments, arguments.provider)
    agent = agent or _connect(arguments, descriptor.agent, arguments.timeout)
    run_until_stopped(_advertise(arguments, agent, descriptor))
    return Exit.SUCCESS


async def _advertise(arguments: Namespace, agent: capneg.Agent, descriptor: Descriptor) -> None:
    import asyncio

    from capneg_schemas.encoding import plain

    async with agent:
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

    async with _connect(arguments, asking.agent, arguments.timeout) as agent:
        return await agent.negotiate(arguments.provider, plain(asking))


def _call_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="the provider's name")
    command.add_argument("tool", metavar="TOOL", help="a tool that it serves")
    command.add_argument(
        "pairs",
        metavar="NAME=VALUE",
        nargs="*",
        help="text, unless the tool's schema takes none there; NAME:=JSON is always JSON",
    )
    command.add_argument("--arguments", metavar="JSON", help="an object, or - for standard input")
    either = command.add_mutually_exclusive_group()
    either.add_argument("--request", metavar="FILE", help="what to ask for; default: the tool")
    either.add_argument("--token", metavar="FILE", help="use the grant whose token is in it")
    command.add_argument(
        "--wait", metavar="SECONDS", type=seconds_type, default=0, help="for a confirmation"
    )
    command.add_argument("--agent", metavar="NAME", help="with --dir, the agent that calls")
    _agent_flags(command, "for the call; default: as long as its grant lasts")


def run_call(arguments: Namespace) -> Exit:
    from capneg._client import unverified_claims
    from capneg._readers import load_as, read_text
    from capneg_ops.cli._call_arguments import TypedArguments
    from capneg_schemas.documents import Request
    from capneg_schemas.encoding import plain

    if [arguments.arguments, arguments.request, arguments.token].count("-") > 1:
        raise InvalidInput("only one flag can read standard input", code="usage")
    typed = TypedArguments(arguments.pairs, arguments.arguments)
    agent = _sole_agent(arguments, None)
    caller, token, request = _named_caller(arguments, agent), None, None
    if arguments.token is not None:
        claims = unverified_claims(token := read_text(arguments.token)[0].strip())
        if claims.aud != arguments.provider:
            problem = f"is for {claims.aud!r}, not {arguments.provider!r}"
            raise InvalidInput(problem, field="--token")
        caller = caller or claims.sub
    elif arguments.request is not None:
        asking = load_as(arguments.request, Request, **({"agent": caller} if caller else {}))
        caller, request = caller or asking.agent, plain(asking)
    if not caller:
        raise InvalidInput("with --dir, name the agent that calls: --agent NAME", code="usage")
    agent = agent or _connect(arguments, caller, None)
    try:
        finished = run_until_stopped(_call(arguments, agent, typed, token, request))
    except capneg.Rejected as refusal:
        print(*describe_decision(refusal.decision), sep="\n", file=sys.stderr)
        raise
    return Exit.SUCCESS if finished else Exit.INTERRUPTED


async def _call(
    arguments: Namespace,
    agent: capneg.Agent,
    typed: TypedArguments,
    token: str | None,
    request: dict[str, Any] | None,
) -> None:
    import asyncio
    import contextlib

    from capneg_ops.cli._call_arguments import scope_for

    provider, name = arguments.provider, arguments.tool
    asking = request or {"require": {"tools": [name]}}
    async with agent:
        grant = await (agent.accept(token) if token else agent.negotiate(provider, asking))
        listed = await grant.tools(timeout=arguments.timeout)
        # If it is not listed, the call itself brings the provider's reason.
        tool = next((each for each in listed if each.name == name), None)
        schema = tool.input_schema if tool else {}
        given = typed.read(schema)
        if not (token or request) and (scope := scope_for(schema, given)):
            grant = await agent.negotiate(provider, asking | {"want": {"scope": scope}})
        options = {"timeout": arguments.timeout, "wait": arguments.wait}
        if not (tool and tool.streams):
            print_json(await grant.call(name, given, **options))
            return
        async with contextlib.aclosing(grant.stream(name, given, **options)) as items:
            async for item in items:
                # A slow reader must not keep the provider from hearing that we are still here.
                await asyncio.to_thread(print, json.dumps(item))


def _named_caller(arguments: Namespace, agent: capneg.Agent | None) -> str | None:
    from capneg_schemas.documents import agent_name

    if agent is None:
        return None if arguments.agent is None else agent_name(arguments.agent, "--agent")
    name = agent.name
    if arguments.agent not in (None, name):
        raise InvalidInput(f"the credentials are those of {name}", field="--agent")
    return name


def _agent_flags(command: ArgumentParser, timeout: str = "default: 10") -> None:
    deployment_flags(command, "the agent's .creds")
    command.add_argument("--key", metavar="FILE", help="its private key, if it enrolled its own")
    join_flags(command)
    command.add_argument("--timeout", metavar="SECONDS", type=float, help=timeout)
    json_flag(command)


def _sole_agent(arguments: Namespace, timeout: float | None) -> capneg.Agent | None:
    """None with a deployment's folder, where a name has yet to choose the credentials."""
    return None if agent_folder(arguments) else connect_agent(arguments, None, timeout)


def _connect(arguments: Namespace, name: str, timeout: float | None) -> capneg.Agent:
    folder = agent_folder(arguments)
    return connect_agent(arguments, folder and folder / "agents" / f"{name}.creds", timeout)
