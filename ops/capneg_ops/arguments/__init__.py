"""Every command's arguments. `run` names the function in `capneg_ops.commands` that does it."""

import argparse
import importlib
from typing import Any, Final, NoReturn

from capneg_ops.arguments.shared import commands_of
from capneg_schemas.errors import InvalidInput

GROUPS: Final = {
    "first_steps": ("demo", "init", "check", "matrix"),
    "providers": ("describe",),
    "manifests": ("manifest", "negotiate"),
    "mcp": ("mcp",),
    "a2a": ("a2a",),
    "hook": ("hook",),
    "stack": ("up", "enroll"),
    "dashboard": ("dashboard",),
    "operating": (
        *("agents", "grants", "watch", "revoke", "lift", "remove", "approvals", "approve"),
        *("rotate", "advertise", "request"),
    ),
    "audit": ("audit", "replay"),
    "policy": ("policy",),
    "servers": ("setup", "store"),
    "bench": ("bench",),
    "worker": ("worker",),
}
"""The modules of this package that have an `add_commands`, and the commands that each adds."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InvalidInput(f"{message}\n{self.format_usage().strip()}", code="usage")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"capneg {version('capneg')}")
        parser.exit()


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """If the command is known, only its group is built."""
    parser = _Parser(
        prog="capneg",
        description="Negotiate what one agent may do with another, as a signed grant.",
        epilog="Exit codes: 0 agreed or partial, 1 refused, 2 bad input, 3 unavailable.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    add = commands_of(parser)
    for group in [group for group, names in GROUPS.items() if command in names] or GROUPS:
        importlib.import_module(f"{__name__}.{group}").add_commands(add)
    return parser
