"""What the commands that change a running broker have in common."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import TypeVar

from capneg_ops.commands import _inputs
from capneg_ops.control import Control, Effect, controlling
from capneg_ops.output import Exit, print_json
from capneg_schemas.credentials import OperatorCredentials

T = TypeVar("T")


def operate(arguments: Namespace, action: Callable[[Control], Awaitable[T]]) -> T:
    async def connected(operator: OperatorCredentials) -> T:
        async with controlling(operator) as control:
            return await action(control)

    return asyncio.run(connected(_inputs.credentials(arguments, OperatorCredentials)))


def report(arguments: Namespace, effect: Effect, news: str, **facts: str) -> Exit:
    revoked = [revocation.grant_id for revocation in effect.revoked]
    if not effect.is_settled:
        print("capneg: warning: no worker has followed this up yet; one will", file=sys.stderr)
    if arguments.json:
        print_json({**facts, "revoked": revoked, "settled": effect.is_settled})
    else:
        print(f"{news}; {len(revoked)} grant{'' if len(revoked) == 1 else 's'} ended")
    return Exit.SUCCESS
