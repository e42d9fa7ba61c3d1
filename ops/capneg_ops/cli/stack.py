"""`capneg up` and `capneg enroll`: a local stack in the foreground, and its agents."""

from __future__ import annotations

import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import (
    AddCommand,
    agents_folder,
    count_type,
    label_flag,
    operator_credentials,
    operator_flags,
    read_labels,
    read_policy,
    read_public_key,
)
from capneg_ops.output import Exit, print_json
from capneg_ops.process import run_async, run_until_stopped, start_logging
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.stack.network import Exposure
    from capneg_schemas.documents import Policy


def add_commands(add: AddCommand) -> None:
    _up_flags(add("up", "run NATS, Redis, workers and the dashboard until interrupted", run_up))
    _enroll_flags(add("enroll", "give agents their keys and credentials", run_enroll))


def _up_flags(command: ArgumentParser) -> None:
    command.add_argument("--dir", type=Path, required=True, help="where keys and data are kept")
    command.add_argument("--policy", metavar="FILE", help="the policy, if none is stored yet")
    command.add_argument(
        "--workers", metavar="N", type=count_type(64), default=2, help="default: 2"
    )
    where = "a folder, or s3://, gs:// or az:// and a bucket; default: as before, or in --dir"
    command.add_argument("--archive", metavar="WHERE", help=where)
    apart = "leave it to a `capneg archiver` of your own"
    command.add_argument("--no-archiver", action="store_true", help=apart)
    remote = command.add_argument_group("to admit agents on other machines")
    remote.add_argument("--listen", metavar="IP", default="127.0.0.1", help="NATS's address")
    remote.add_argument("--public-host", metavar="HOST", help="the name that agents connect to")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="NATS's certificate")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
    remote.add_argument("--tls-ca", metavar="FILE", type=Path, help="the authority that signed it")
    remote.add_argument(
        "--nats-is-patched",
        action="store_true",
        help="your nats-server has the security fixes, though its version does not show it",
    )


def run_up(arguments: Namespace) -> Exit:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.stack.network import Exposure

    folder, policy = Folder(arguments.dir), read_policy(arguments)
    if policy is None and not folder.state.exists():
        raise InvalidInput("a new stack needs a policy; `capneg init` writes one", field="--policy")
    exposure = Exposure(
        arguments.listen,
        arguments.public_host,
        arguments.tls_cert,
        arguments.tls_key,
        arguments.tls_ca,
        arguments.nats_is_patched,
    )
    start_logging()
    run_until_stopped(_serve_stack(arguments, folder, policy, exposure))
    return Exit.SUCCESS


async def _serve_stack(
    arguments: Namespace, folder: Folder, policy: Policy | None, exposure: Exposure
) -> None:
    from capneg_ops.archive.storage import checked_location
    from capneg_ops.stack.supervisor import Archiving, running_stack
    from capneg_workers import METRICS_PATH

    location = (
        None if arguments.archive is None else checked_location(arguments.archive, "--archive")
    )
    archiving = Archiving(not arguments.no_archiver, location)
    async with running_stack(
        folder, policy, arguments.workers, exposure, dashboard=True, archiving=archiving
    ) as stack:
        print("capneg is up; Ctrl-C stops it")
        # The token outlasts this run, so it goes to a terminal and never to a log.
        kept = f"{stack.dashboard_address}/ (with its token: dashboard_url in {folder.running})"
        print(f"  dashboard  {stack.dashboard_url if sys.stdout.isatty() else kept}")
        print(f"  NATS       {stack.nats_url}")
        print(f"  join       {stack.join_url}")
        for url in stack.worker_urls:
            print(f"  worker     {url}{METRICS_PATH}")
        print(f"  archive    {stack.archive}")
        print(f"  logs       {folder.logs}")
        print(f"next: capneg enroll NAME --dir {shlex.quote(str(arguments.dir))}")
        await stack.supervise()


def _enroll_flags(command: ArgumentParser) -> None:
    command.add_argument("names", metavar="NAME", nargs="+")
    label_flag(command, "--label", "a label that policy can match")
    command.add_argument("--public-key", metavar="FILE", help="the agent's own Ed25519 key, as PEM")
    command.add_argument(
        "--out", metavar="FOLDER", type=Path, help="default: DIR/agents, or agents"
    )
    doubt = "reuse a removed name, though an older capneg may have left a NATS user on it"
    command.add_argument("--force", action="store_true", help=doubt)
    operator_flags(command)


def run_enroll(arguments: Namespace) -> Exit:
    from capneg_ops.admin.enrolment import enrol
    from capneg_schemas.documents import agent_name

    names = [agent_name(name, "NAME") for name in arguments.names]
    labels = read_labels(arguments.label, "--label")
    public_key = read_public_key(arguments)
    if public_key and len(names) > 1:
        raise InvalidInput("a key belongs to one agent, so give one name", field="--public-key")
    operator = operator_credentials(arguments)
    folder = agents_folder(arguments)

    async def enrol_all() -> list[dict[str, str]]:
        enrolled = []
        enrolling = enrol(operator, names, folder, labels, public_key, force=arguments.force)
        async for name, path in enrolling:
            enrolled.append({"name": name, "credentials": str(path)})
            if not arguments.json:
                print(f"enrolled {name}: {path}")
        return enrolled

    enrolled = run_async(enrol_all())
    if arguments.json:
        print_json(enrolled)
    return Exit.SUCCESS
