"""`capneg revoke`, `lift` and `remove`."""

from argparse import Namespace

from capneg._client.inputs import check_grant_id, check_reason
from capneg_ops.commands._operating import operate, report
from capneg_ops.output import Exit, print_json
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import agent_name


def revoke(arguments: Namespace) -> Exit:
    reason = check_reason(arguments.reason)
    if arguments.agent is None:
        grant_id, block = check_grant_id(arguments.id), arguments.block
        effect = operate(arguments, lambda control: control.revoke(grant_id, reason, block=block))
        news = (
            "the pair is blocked until `capneg lift REQUESTER PROVIDER`"
            if block
            else "it is revoked"
        )
        return report(arguments, effect, news)
    if arguments.block:
        raise InvalidInput("--block takes a grant; --agent suspends by itself", code="usage")
    name = agent_name(arguments.agent, "--agent")
    effect = operate(arguments, lambda control: control.hold(name, None, reason))
    return report(arguments, effect, f"{name} is suspended until `capneg lift {name}`")


def lift(arguments: Namespace) -> Exit:
    name = agent_name(arguments.agent, "AGENT")
    provider = None if arguments.provider is None else agent_name(arguments.provider, "PROVIDER")
    operate(arguments, lambda control: control.lift(name, provider))
    if arguments.json:
        print_json({"agent": name, "provider": provider})
    else:
        print(f"{name} is no longer {f'blocked from {provider}' if provider else 'suspended'}")
    return Exit.SUCCESS


def remove(arguments: Namespace) -> Exit:
    name, reason = agent_name(arguments.agent, "AGENT"), check_reason(arguments.reason)
    effect = operate(arguments, lambda control: control.remove(name, reason))
    return report(arguments, effect, f"{name} is removed, and its name cannot be used again")
