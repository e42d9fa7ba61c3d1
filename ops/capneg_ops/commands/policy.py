"""`capneg policy`: the policy that the workers decide by."""

import asyncio
from argparse import Namespace

from capneg._readers import load_as
from capneg_ops.commands import _inputs
from capneg_ops.output import Exit, print_json
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.policy import Policy
from capneg_workers.registry import Registry
from capneg_workers.store import open_store


def set_policy(arguments: Namespace) -> Exit:
    policy = load_as(arguments.file, Policy)
    digest = asyncio.run(_store(_inputs.credentials(arguments, OperatorCredentials), policy))
    if arguments.json:
        print_json({"digest": digest})
    else:
        print(f"policy {digest} is in force; earlier grants stay valid until they expire")
    return Exit.SUCCESS


async def _store(operator: OperatorCredentials, policy: Policy) -> str:
    async with open_store(operator.store, "capneg-operator") as store:
        return await Registry(store).set_policy(policy)
