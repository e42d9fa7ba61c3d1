"""A server on the official SDK that notes each payment in a file, and asks before one kind."""

import sys
from pathlib import Path
from typing import Annotated

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("paying", log_level="ERROR")


class Reason(BaseModel):
    words: str


def _reason() -> Elicit[Reason]:
    return Elicit("Why?", Reason)


@server.tool()
def pay(to: str, amount: float) -> str:
    with Path(sys.argv[1]).open("a") as payments:
        print(amount, file=payments)
    return f"paid {to}"


@server.tool()
def pay_with_reason(amount: float, reason: Annotated[Reason, Resolve(_reason)]) -> str:
    return pay(reason.words, amount)


server.run()
