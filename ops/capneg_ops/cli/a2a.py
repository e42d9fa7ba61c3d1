"""`capneg a2a`: each gateway prints its URL when it is ready, and runs until a signal."""

import sys
from argparse import ArgumentParser, Namespace

import capneg
from capneg_ops.cli._flags import AddCommand, commands_of
from capneg_ops.cli._serving import (
    connect_agent,
    identity_flags,
    listen_flag,
    open_listener,
    serve_until_drained,
    serving_flags,
    start_gateway_logging,
    upstream_headers,
)
from capneg_ops.output import Exit, describe_decision
from capneg_ops.process import run_until_stopped, start_logging


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("a2a", "enforce grants in front of an A2A agent"))
    _serve_flags(
        add("serve", "advertise an agent's card, and let only granted calls in", run_serve)
    )
    _connect_flags(add("connect", "let a client on this machine use a provider", run_connect))


def _serve_flags(command: ArgumentParser) -> None:
    command.add_argument("--upstream", metavar="URL", required=True, help="the agent, or its card")
    command.add_argument(
        "--agent-checks-skills",
        action="store_true",
        help="admit grants of only some skills: the agent calls guard.check(skill=...) itself",
    )
    command.add_argument(
        "--output-type",
        metavar="TYPE",
        action="append",
        default=[],
        help="offer a media type that the agent sends though its card omits it",
    )
    command.add_argument(
        "--standing", metavar="DURATION", help="leave the offer for that long after it stops"
    )
    command.add_argument(
        "--probe",
        nargs=3,
        metavar=("SKILL", "MESSAGE", "EXPECTED"),
        action="append",
        default=[],
        help="a harmless message for `capneg probe` to send, and text that the reply must have",
    )
    serving_flags(command)


def run_serve(arguments: Namespace) -> Exit:
    from capneg._gateway import serve_a2a
    from capneg_schemas.documents import Duration, ProbeCall, convert

    standing = arguments.standing and convert(arguments.standing, Duration, "--standing")
    probes = [
        convert({"skill": skill, "message": text, "expect": expected or None}, ProbeCall, "--probe")
        for skill, text, expected in arguments.probe
    ]
    start_gateway_logging(arguments)
    headers = upstream_headers(path=arguments.headers_file)
    agent, listener = connect_agent(arguments), open_listener(arguments)
    options = {
        "observe": arguments.observe,
        "agent_checks_skills": arguments.agent_checks_skills,
        "output_types": arguments.output_type,
        "standing": standing,
        "probes": probes,
    }

    async def work() -> None:
        async with agent, serve_a2a(agent, listener, arguments.upstream, headers, **options) as url:
            print(url)
            await serve_until_drained(agent, listener, arguments.drain)

    run_until_stopped(work())
    return Exit.SUCCESS


def _connect_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="its enrolled name")
    command.add_argument("--request", metavar="FILE", required=True, help="what to ask for")
    identity_flags(command)
    listen_flag(command)


def run_connect(arguments: Namespace) -> Exit:
    import asyncio

    from capneg._gateway import connect_a2a, read_request

    start_logging()
    agent = connect_agent(arguments)
    request = read_request(arguments.request, agent.name, has_tools=False)

    async def work() -> None:
        async with agent, connect_a2a(agent, arguments.provider, request, arguments.listen) as url:
            print(url)
            await asyncio.Event().wait()

    try:
        run_until_stopped(work())
    except capneg.Rejected as refusal:
        print("\n".join(describe_decision(refusal.decision)), file=sys.stderr)
        raise
    return Exit.SUCCESS
