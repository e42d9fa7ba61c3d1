"""`capneg rotate`: a new key for an agent or for the broker."""

from argparse import Namespace

from capneg_ops import rotation
from capneg_ops.commands import _inputs
from capneg_ops.commands._operating import operate
from capneg_ops.output import Exit, print_json
from capneg_ops.stack.folder import Folder
from capneg_schemas import moments
from capneg_schemas.convert import convert
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import Duration, agent_name
from capneg_schemas.signing import PublicKey


def agent(arguments: Namespace) -> Exit:
    name, grace = agent_name(arguments.name, "NAME"), _seconds(arguments.grace, "--grace")
    path = _inputs.agents_folder(arguments) / f"{name}.creds"
    operator = _inputs.credentials(arguments, OperatorCredentials)
    key = _inputs.public_key(arguments)
    operate(arguments, lambda c: rotation.rotate_agent(c, operator, name, path, grace, key))
    if arguments.json:
        print_json({"name": name, "credentials": str(path)})
    else:
        old = f"works for {grace} s more" if grace else "no longer works"
        print(f"{name} has a new key: {path}; the old one {old}")
    return Exit.SUCCESS


def broker(arguments: Namespace) -> Exit:
    path = _inputs.deployment_folder(arguments)
    if path is None:
        raise InvalidInput("the broker's keys are in its folder, so give --dir", code="usage")
    folder, delay = Folder(path), _seconds(arguments.after, "--after")
    if arguments.retire:
        key = operate(
            arguments, lambda c: rotation.retire_broker_keys(c, folder, force=arguments.force)
        )
        news = "is the only key; an agent whose credentials lack it is cut off"
    else:
        key = operate(arguments, lambda control: rotation.add_broker_key(control, folder, delay))
        when = moments.spell(key.signs_from)
        news = f"signs grants from {when}; copy worker.creds to workers on other machines"
    kid = PublicKey(key.key).thumbprint
    if arguments.json:
        print_json({"kid": kid, "signs_from": key.signs_from})
    else:
        print(kid, news)
    return Exit.SUCCESS


def _seconds(text: str, flag: str) -> int:
    return 0 if text in ("0", "0s") else convert(text, Duration, flag)
