"""`capneg mcp approve`: the approvals of a wrapped server, which no broker keeps."""

import json
import shlex
from argparse import Namespace

from capneg._gateway.mcp.approvals import ApprovalFile
from capneg._messages import printable
from capneg_ops.output import Exit, print_json
from capneg_schemas.errors import InvalidInput


def run(arguments: Namespace) -> Exit:
    approvals = ApprovalFile(arguments.file)
    if arguments.digest and len(arguments.tools) != 1:
        raise InvalidInput("goes with exactly one TOOL", field="--digest", code="usage")
    if arguments.tools:
        approvals.approve(arguments.tools, arguments.digest)
        if arguments.json:
            print_json({"approved": arguments.tools})
        else:
            print(f"approved {printable(', '.join(arguments.tools))}, from the next decision on")
        return Exit.SUCCESS
    waiting = [
        {"tool": tool, "digest": entry.digest, "definition": json.loads(entry.definition)}
        for tool, entry in approvals.waiting().items()
    ]
    if arguments.json:
        print_json(waiting)
        return Exit.SUCCESS
    for entry in waiting:
        words = [f"--digest={entry['digest']}", "--", str(arguments.file), entry["tool"]]
        print_json(entry["definition"])
        print(printable(f"to approve it: capneg mcp approve {shlex.join(words)}"))
    if not waiting:
        print("nothing waits for approval")
    return Exit.SUCCESS
