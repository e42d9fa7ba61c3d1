"""`capneg rotate` for the deployment's own keys, and `capneg cutoff`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Final

from capneg_ops.cli._flags import AddCommand, commands_of, deployment_folder, operator_flags
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, counted, print_json
from capneg_ops.process import run_async
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.admin.recovery import Rotated, Service

_SERVICES: Final[dict[Service, str]] = {
    "worker": "replace worker.creds at once, with the broker's key; every grant ends",
    "archiver": "replace archiver.creds",
    "operator": "replace root's operator.creds, and every NATS user",
    "controller": "replace controller.creds, root's too, and every NATS user",
}
_PUSH: Final = "nsc push --account capneg"


def add_rotations(add: AddCommand) -> None:
    _broker_flags(add("broker", "add a key for the broker, or retire its older ones", run_broker))
    for service, summary in _SERVICES.items():
        operator_flags(add(service, summary, partial(run_rotate, service)))


def add_cutoff(add: AddCommand) -> None:
    add = commands_of(add("cutoff", "end NATS users where NATS has an operator of its own"))
    operator_flags(add("list", "print the nsc commands for users not yet ended", run_list))
    command = add("done", "say that NATS refuses these users now", run_done)
    command.add_argument("users", metavar="USER", nargs="+", help="a public key")
    operator_flags(command)


def _folder(arguments: Namespace) -> Folder:
    from capneg_ops.admin.folder import Folder

    if (path := deployment_folder(arguments)) is None:
        raise InvalidInput("the broker's keys are in its folder, so give --dir", code="usage")
    return Folder(path)


def _broker_flags(command: ArgumentParser) -> None:
    step = command.add_mutually_exclusive_group()
    delay = "how long guards have to hear of the key before it signs; default: 20s"
    step.add_argument("--after", metavar="DURATION", default="20s", help=delay)
    step.add_argument("--retire", action="store_true", help="keep only the newest key")
    command.add_argument("--force", action="store_true", help="retire keys that live grants need")
    operator_flags(command)


def run_broker(arguments: Namespace) -> Exit:
    from capneg_ops.admin.broker_keys import add_broker_key, retire_broker_keys
    from capneg_schemas.documents import Duration, convert, format_moment
    from capneg_schemas.signing import PublicKey

    folder, after = _folder(arguments), arguments.after
    delay = 0 if after in ("0", "0s") else convert(after, Duration, "--after")
    if arguments.retire:
        key = operate(arguments, lambda c: retire_broker_keys(c, folder, force=arguments.force))
        news = "is the only key; an agent whose credentials lack it is cut off"
    else:
        key = operate(arguments, lambda control: add_broker_key(control, folder, delay))
        when = format_moment(key.signs_from)
        news = f"signs grants from {when}; copy worker.creds to workers on other machines"
    kid = PublicKey(key.key).thumbprint
    if arguments.json:
        print_json({"kid": kid, "signs_from": key.signs_from})
    else:
        print(kid, news)
    return Exit.SUCCESS


def run_rotate(service: Service, arguments: Namespace) -> Exit:
    from capneg_ops.admin.recovery import rotate

    folder = _folder(arguments)
    done = run_async(rotate(folder, service))
    steps = list(_steps(folder, service, done))
    for finding in done.suspect:
        print(f"capneg: warning: {finding}", file=sys.stderr)
    if arguments.json:
        facts = ("rewritten", "stale_agents", "stale_operators", "suspect")
        print_json({"service": service, "next": steps} | {k: getattr(done, k) for k in facts})
    else:
        print(f"replaced {service}.creds in {folder.path}")
        print(*(f"next: {step}" for step in steps), sep="\n")
    return Exit.SUCCESS


def _steps(folder: Folder, service: Service, done: Rotated) -> Iterator[str]:
    """What is left for the operator to do."""
    from capneg._readers import read_credentials
    from capneg_ops.admin.nats_auth import public_key
    from capneg_schemas.credentials import WorkerCredentials

    old, new = done.old, done.new
    has_new_signer = new.user_signer != old.user_signer
    if new.nats_account:
        keys = f"--sk {public_key(new.user_signer)} --rm-sk {public_key(old.user_signer)}"
        commands = [f"nsc edit account capneg {keys}", _PUSH]
        commands = commands if has_new_signer else _revoking(list(old.users_of(service)))
        yield f"NATS admits the old credentials until you run: {' && '.join(commands)}"
    elif not new.ports and (service == "controller" or not old.is_strict):
        yield (
            "a thief of the old credentials is not shut out until you give each NATS server "
            f"{folder.nats_accounts}, stop them all, and start them again"
        )
    if not new.ports:
        which = "each service its new" if has_new_signer else f"each {service} the new"
        yield f"give {which} credentials (with --secrets, run `capneg setup` again), and restart it"
        if new.redis_password != old.redis_password:
            url = read_credentials(folder.worker_credentials, WorkerCredentials).redis_url
            if new.redis_password in url:
                yield "restart Redis, whose password is new"
            else:
                yield "change Redis's password, and give the new --redis-url to `capneg setup`"
    if has_new_signer or service == "worker":
        yield (
            f"restart the agents, and those that join too; {folder.agents} has new credentials "
            f"for {counted(len(done.rewritten), 'agent')}"
        )
    if done.stale_agents:
        how = (
            "rotate agent NAME"
            if new.signing_key != old.signing_key
            else "reissue NAME --file FILE"
        )
        yield f"run `capneg {how}` for: {', '.join(done.stale_agents)}"
    if done.stale_operators:
        names = ", ".join(done.stale_operators)
        yield f"run `capneg operator rotate NAME`, or remove any that you do not know: {names}"
        if "dashboard" in done.stale_operators and not new.ports:
            yield "with --secrets, skip dashboard there: `capneg setup` replaces it"
    yield "check what a thief may have changed, starting with `capneg audit changes`"


def _revoking(users: list[str]) -> list[str]:
    revoke = "nsc revocations add-user --account capneg --user-public-key"
    return [*(f"{revoke} {user}" for user in users), _PUSH, f"capneg cutoff done {' '.join(users)}"]


def run_list(arguments: Namespace) -> Exit:
    from capneg_ops.admin.nsc import waiting_users

    users = operate(arguments, waiting_users)
    if arguments.json:
        print_json(users)
    else:
        print(*(_revoking(users) if users else ["# NATS refuses every ended user"]), sep="\n")
    return Exit.SUCCESS


def run_done(arguments: Namespace) -> Exit:
    from capneg_ops.admin.nsc import confirm_ended

    operate(arguments, lambda control: confirm_ended(control, arguments.users))
    if arguments.json:
        print_json(arguments.users)
    else:
        print(f"noted that NATS refuses {counted(len(arguments.users), 'user')}")
    return Exit.SUCCESS
