"""The arguments of the commands that watch and change a running broker, or act as an agent."""

import argparse
from pathlib import Path

from capneg_ops.arguments.providers import provider_flags
from capneg_ops.arguments.shared import Add, commands_of, deployment, json_flag, operator_flags


def add_commands(add: Add) -> None:
    operator_flags(
        add("agents", "list the agents, with their replicas and holds", "listing:agents")
    )
    _grants(add("grants", "list the live grants", "listing:grants"))
    _watch(add("watch", "show events as they happen, until interrupted", "watch:run"))
    _revoke(add("revoke", "end a grant, or suspend an agent", "revoke:revoke"))
    _lift(add("lift", "end a suspension or a block", "revoke:lift"))
    _remove(add("remove", "cut an agent off for good, and revoke its grants", "revoke:remove"))
    _approvals(add("approvals", "list the tools that wait for approval", "approvals:approvals"))
    _approve(add("approve", "accept a tool's new or changed definition", "approvals:approve"))
    _rotate(commands_of(add("rotate", "replace a key")))
    _advertise(add("advertise", "offer a descriptor, until interrupted", "acting:advertise"))
    _request(add("request", "negotiate a grant", "acting:request"))


def _grants(command: argparse.ArgumentParser) -> None:
    command.add_argument("--agent", metavar="NAME", help="only those that it holds or provides")
    command.add_argument("--all", action="store_true", help="the revoked ones too")
    operator_flags(command)


def _watch(command: argparse.ArgumentParser) -> None:
    command.add_argument("--agent", metavar="NAME", help="only its events, as it gets them")
    start = command.add_mutually_exclusive_group()
    start.add_argument("--after", metavar="CURSOR", help="go on after an event's cursor")
    start.add_argument("--since", metavar="DURATION", help="start that long ago, such as 10m")
    operator_flags(command)


def _revoke(command: argparse.ArgumentParser) -> None:
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("id", metavar="GRANT", nargs="?", help="a grant's id")
    what.add_argument("--agent", metavar="NAME", help="all its grants; it stays suspended")
    blocking = "all the grants of that pair, which cannot negotiate until lifted"
    command.add_argument("--block", action="store_true", help=blocking)
    _reason(command, "revoked by the operator")


def _lift(command: argparse.ArgumentParser) -> None:
    command.add_argument("agent", metavar="AGENT")
    command.add_argument("provider", metavar="PROVIDER", nargs="?", help="for a block")
    operator_flags(command)


def _remove(command: argparse.ArgumentParser) -> None:
    command.add_argument("agent", metavar="AGENT")
    _reason(command, "the agent was removed")


def _approvals(command: argparse.ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", nargs="?", help="only its tools")
    operator_flags(command)


def _approve(command: argparse.ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER")
    command.add_argument("tools", metavar="TOOL", nargs="*")
    exactly = "only if this is still the tool's digest, as `approvals` showed it"
    command.add_argument("--digest", metavar="DIGEST", help=exactly)
    command.add_argument("--all", action="store_true", help="all of its tools that wait")
    operator_flags(command)


def _reason(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("--reason", metavar="TEXT", default=default, help="told to both parties")
    operator_flags(command)


def _rotate(add: Add) -> None:
    agent = add("agent", "give an agent a new key and new credentials", "rotate:agent")
    agent.add_argument("name", metavar="NAME")
    lasting = "how long its old key still works; default: 1d, and 0 ends it now"
    agent.add_argument("--grace", metavar="DURATION", default="1d", help=lasting)
    agent.add_argument("--public-key", metavar="FILE", help="its own new Ed25519 key, as PEM")
    agent.add_argument("--out", metavar="FOLDER", type=Path, help="default: DIR/agents, or agents")
    operator_flags(agent)

    broker = add("broker", "add a key for the broker, or retire its older ones", "rotate:broker")
    step = broker.add_mutually_exclusive_group()
    delay = "how long guards have to hear of the key before it signs; default: 20s"
    step.add_argument("--after", metavar="DURATION", default="20s", help=delay)
    step.add_argument("--retire", action="store_true", help="keep only the newest key")
    broker.add_argument("--force", action="store_true", help="retire keys that live grants need")
    operator_flags(broker)


def _advertise(command: argparse.ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="any file that `describe` reads")
    provider_flags(command)
    _as_agent(command)


def _request(command: argparse.ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="the provider's name")
    command.add_argument("request", metavar="REQUEST", help="a file, or - for standard input")
    command.add_argument("--token", action="store_true", help="print only the grant's token")
    _as_agent(command)


def _as_agent(command: argparse.ArgumentParser) -> None:
    deployment(command, "the agent's .creds")
    command.add_argument("--key", metavar="FILE", help="its private key, if it enrolled its own")
    command.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=10.0, help="default: 10"
    )
    json_flag(command)
