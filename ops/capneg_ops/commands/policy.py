"""`capneg policy`: the policy that the workers decide by."""

from argparse import Namespace

from capneg._readers import load_as
from capneg_ops.commands._operating import operate, report
from capneg_ops.output import Exit
from capneg_schemas.policy import Policy


def set_policy(arguments: Namespace) -> Exit:
    policy = load_as(arguments.file, Policy)
    digest, effect = operate(arguments, lambda control: control.set_policy(policy))
    return report(arguments, effect, f"policy {digest} is in force", digest=digest)
