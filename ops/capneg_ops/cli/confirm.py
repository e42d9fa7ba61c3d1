"""`capneg confirmations` and `capneg confirm`: the calls that wait for a person, and the answer."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import AddCommand, operator_flags
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, clock_time, print_json

if TYPE_CHECKING:
    from capneg_ops.admin.control import Control
    from capneg_schemas.records import Confirmation
    from capneg_workers import Waiting


def add_commands(add: AddCommand) -> None:
    operator_flags(add("confirmations", "list the calls that wait for a person", run_confirmations))
    command = add("confirm", "let a waiting call pass once, or refuse it", run_confirm)
    command.add_argument("id", metavar="ID", help="from `capneg confirmations`")
    command.add_argument("--refuse", action="store_true", help="deny the call, even if confirmed")
    operator_flags(command)


def run_confirmations(arguments: Namespace) -> Exit:
    from capneg_schemas.confirmations import show_call

    async def read(control: Control) -> list[Waiting]:
        await control.confirmations.refresh()
        return await control.confirmations.with_arguments(control.confirmations.requests)

    waiting = operate(arguments, read)
    if arguments.json:
        print_json(
            [
                _row(request) | {"arguments": json.loads(text), "context": json.loads(context)}
                for request, text, context in waiting
            ]
        )
        return Exit.SUCCESS
    blocks = [
        f"{request.id}  until {clock_time(request.expires_at)}\n"
        f"{_call(request)} with {show_call(text, context)}"
        for request, text, context in waiting
    ]
    print("\n\n".join(blocks) or "no call waits for confirmation")
    return Exit.SUCCESS


def run_confirm(arguments: Namespace) -> Exit:
    answer = operate(
        arguments, lambda control: control.answer(arguments.id, confirms=not arguments.refuse)
    )
    if arguments.json:
        print_json(_row(answer) | {"state": answer.state, "by": answer.by})
    elif arguments.refuse:
        print(f"refused: {_call(answer)}")
    else:
        print(f"confirmed: {_call(answer)}, once and before {clock_time(answer.expires_at)}")
    return Exit.SUCCESS


def _call(request: Confirmation) -> str:
    from capneg_schemas.confirmations import show_holders, visible

    who = show_holders(request.callers, request.subject)
    return f"{who} calls {visible(request.tool)} on {request.provider}"


def _row(request: Confirmation) -> dict[str, object]:
    names = ("id", "holder", "provider", "tool", "digest", "grant_id", "requested_at", "expires_at")
    return {
        name: getattr(request, name) for name in (*names, "on_behalf_of", "instance", "subject")
    }
