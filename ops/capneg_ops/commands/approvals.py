"""`capneg approvals` and `capneg approve`."""

from argparse import Namespace
from collections.abc import Sequence

from capneg._messages import printable
from capneg.engine import approval_command
from capneg_ops.commands._operating import operate
from capneg_ops.control import Control, Waiting
from capneg_ops.output import Exit, print_json
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.fields import agent_name


def approvals(arguments: Namespace) -> Exit:
    name = None if arguments.provider is None else agent_name(arguments.provider, "PROVIDER")
    waiting = operate(arguments, lambda control: control.waiting(name))
    if arguments.json:
        print_json([each._asdict() for each in waiting])
        return Exit.SUCCESS
    for each in waiting:
        print(printable(f"{each.provider}  {each.tool}  {each.change}"))
        if each.change != "new":
            print(printable(f"  was  {each.approved or 'no digest'}"))
        print(printable(f"  now  {each.digest or 'no digest'}"))
        print(printable(f"  {approval_command(each.provider, each.tool, each.digest)}"))
    if not waiting:
        print("nothing waits for approval")
    return Exit.SUCCESS


def approve(arguments: Namespace) -> Exit:
    name, tools = agent_name(arguments.provider, "PROVIDER"), arguments.tools
    if bool(tools) == arguments.all:
        raise InvalidInput("either name the tools, or give --all", code="usage")
    if arguments.digest is not None and len(tools) != 1:
        raise InvalidInput("--digest goes with exactly one tool", code="usage")

    async def action(control: Control) -> list[Waiting]:
        chosen = _chosen(await control.waiting(name), tools, arguments.digest)
        await control.approve(name, chosen)
        return chosen

    approved = operate(arguments, action)
    if arguments.json:
        print_json({"provider": name, "approved": {each.tool: each.digest for each in approved}})
        return Exit.SUCCESS
    for each in approved:
        print(printable(f"approved {each.tool} of {name} with {each.digest or 'no digest'}"))
    if not approved:
        print(f"no tool of {name} waits for approval")
    return Exit.SUCCESS


def _chosen(waiting: list[Waiting], tools: Sequence[str], digest: str | None) -> list[Waiting]:
    chosen = [each for each in waiting if not tools or each.tool in tools]
    if strays := set(tools).difference(each.tool for each in chosen):
        problem = f"{min(strays)!r} does not wait for approval; `capneg approvals` lists what does"
        raise InvalidInput(problem, code="not_found")
    for each in chosen:
        if digest not in (None, each.digest):
            problem = f"the digest of {each.tool!r} is now {each.digest!r}, so nothing was approved"
            raise Denied(problem, code="changed")
    return chosen
