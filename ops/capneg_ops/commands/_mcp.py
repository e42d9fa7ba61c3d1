"""What the `capneg mcp` commands have in common."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from capneg_ops.output import describe_decision
from capneg_schemas.decision import Decision

if TYPE_CHECKING:
    from capneg._gateway.mcp.offer import Tailoring


def tailoring(arguments: Namespace, name: str | None) -> "Tailoring":
    from capneg._gateway.mcp.offer import Tailoring, read_overlay
    from capneg._gateway.mcp.path_maps import read_path_map

    overlay = read_overlay(arguments.overlay) if arguments.overlay else {}
    return Tailoring(name, overlay, read_path_map(arguments.paths) if arguments.paths else {})


def report(pair: str, decision: Decision) -> None:
    """On standard error, since standard output carries MCP."""
    print(f"capneg: {pair}:", "\n".join(describe_decision(decision)), file=sys.stderr)
