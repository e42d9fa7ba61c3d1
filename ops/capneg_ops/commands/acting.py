"""`capneg advertise` and `capneg request`: be an agent from a shell."""

import asyncio
import sys
from argparse import Namespace

import capneg
from capneg._readers import load_as
from capneg._readers.credentials import read_credentials
from capneg_ops.commands import _inputs, _providers
from capneg_ops.commands._service import until_stopped
from capneg_ops.output import Exit, describe_decision, print_json
from capneg_schemas import moments
from capneg_schemas.canonical import plain
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.documents import Descriptor, Request


def advertise(arguments: Namespace) -> Exit:
    if arguments.agent is None and _inputs.deployment_folder(arguments) is None:
        # A card or a server has a name of its own, which is seldom the enrolled one.
        arguments.agent = read_credentials(arguments.creds, AgentCredentials).name
    asyncio.run(
        until_stopped(_advertise(arguments, _providers.provider(arguments, arguments.provider)))
    )
    return Exit.SUCCESS


def request(arguments: Namespace) -> Exit:
    try:
        grant = asyncio.run(_negotiate(arguments, load_as(arguments.request, Request)))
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
        print(grant.token)
    else:
        print(*describe_decision(grant.decision), sep="\n")
        print(f"  {'grant':<9} {grant.id}, until {moments.spell(grant.expires_at)}")
        print(f"  {'token':<9} {grant.token}")
    return Exit.SUCCESS


def _connect(arguments: Namespace, name: str) -> "capneg.Agent":
    folder = _inputs.deployment_folder(arguments)
    where = folder / "agents" / f"{name}.creds" if folder else arguments.creds
    return capneg.connect(where, key=arguments.key, timeout=arguments.timeout)


async def _advertise(arguments: Namespace, descriptor: Descriptor) -> None:
    async with _connect(arguments, descriptor.agent) as agent:
        await agent.advertise(plain(descriptor))
        if arguments.json:
            print_json({"agent": agent.name, "advertising": True})
        else:
            print(f"{agent.name} is advertising; Ctrl-C withdraws it")
        await asyncio.Event().wait()


async def _negotiate(arguments: Namespace, asking: Request) -> "capneg.Grant":
    async with _connect(arguments, asking.agent) as agent:
        return await agent.negotiate(arguments.provider, plain(asking))
