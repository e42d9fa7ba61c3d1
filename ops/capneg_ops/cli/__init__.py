"""The `capneg` command. Each module here is a group of commands, with their flags and handlers.

`capneg hook` starts for every tool call, so start-up time matters. Only the chosen group's module
is loaded, and `--help` loads them all. Hence a group imports only light modules at its top, and
the rest inside the function that needs it.
"""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, Final, NoReturn

from capneg import _messages
from capneg_ops.cli._flags import commands_of
from capneg_ops.output import Exit, print_json
from capneg_schemas.errors import Error, InvalidInput, Unavailable

GROUPS: Final = {
    "demo": ("demo", "init"),
    "check": ("check", "matrix", "describe"),
    "manifest": ("manifest", "negotiate"),
    "mcp": ("mcp",),
    "a2a": ("a2a",),
    "hook": ("hook",),
    "stack": ("up", "enroll"),
    "dashboard": ("dashboard",),
    "admin": (
        *("agents", "grants", "watch", "revoke", "lift", "remove", "label"),
        *("approvals", "approve", "reissue", "cutoff", "rotate"),
    ),
    "operators": ("operator",),
    "instances": ("instances",),
    "confirm": ("confirmations", "confirm"),
    "agent": ("advertise", "request", "call"),
    "discovery": ("find", "probe"),
    "sidecar": ("sidecar",),
    "budgets": ("budgets",),
    "audit": ("audit",),
    "replay": ("replay",),
    "policy": ("policy",),
    "servers": ("setup", "store"),
    "bench": ("bench",),
    "worker": ("worker",),
    "archiver": ("archiver",),
    "controller": ("controller",),
    "trust": ("trust",),
}
"""The modules that have an `add_commands`, and the commands that each adds."""

AUDIENCES: Final = {
    "for newcomers": ("demo", "init", "up"),
    "for users of MCP, A2A and Claude Code": ("mcp", "a2a", "hook"),
    "for authors of agents": (
        *("describe", "advertise", "find", "request", "call", "sidecar", "manifest", "negotiate"),
    ),
    "for authors of policies": ("check", "matrix", "policy"),
    "for operators who manage access": (
        *("enroll", "label", "trust", "operator", "approvals", "approve", "confirmations"),
        *("confirm", "revoke", "lift", "remove", "rotate", "reissue", "cutoff"),
    ),
    "for operators who monitor and audit": (
        *("dashboard", "agents", "instances", "grants", "budgets", "watch", "probe", "audit"),
        "replay",
    ),
    "for operators who run the servers": (
        *("setup", "worker", "controller", "archiver", "store", "bench"),
    ),
}
"""The headings of `--help` and of docs/cli.md, and the commands under each."""

_BRIEF: Final = ("check", "hook", "manifest", "negotiate")
"""Commands that scripts run at every step. They load `logging` only to show a warning."""
_OBJECTS_BETWEEN_COLLECTIONS: Final = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and turn each failure into a line and an exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    name = words[0] if words else None
    if name in _BRIEF:
        _messages.before_warning.add(_show_warnings)
    elif any(name in names for names in GROUPS.values()):
        _show_warnings()
    if argv is None:
        _collect_garbage_rarely()
    try:
        arguments = build_parser(name).parse_args(words)
        return int(arguments.handler(arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.PIPE_CLOSED
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except OSError as error:
        source = str(error.filename) if error.filename else None
        return _report(InvalidInput(error.strerror or str(error), source=source), words)
    except Error as error:
        return _report(error, words)


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """With a known command, only its group is loaded and built."""
    parser = _Parser(
        prog="capneg",
        description="Negotiate what one agent may do with another, as a signed grant.",
        epilog="Exit codes: 0 agreed or partial, 1 refused, 2 bad input, 3 unavailable.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    summaries: dict[str, str] = {}
    add = commands_of(parser, summaries)
    for group in [group for group, names in GROUPS.items() if command in names] or GROUPS:
        importlib.import_module(f"{__name__}.{group}").add_commands(add)
    for audience, names in AUDIENCES.items():
        if lines := [f"{name:<15}{summaries[name]}" for name in names if name in summaries]:
            parser.add_argument_group(audience, "\n".join(lines))
    return parser


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        found, rest = super().parse_known_args(args, namespace)
        if hasattr(found, "pairs"):
            # argparse leaves over any NAME=VALUE of `call` that comes after a flag.
            found.pairs = [*found.pairs, *(word for word in rest if not word.startswith("-"))]
            rest = [word for word in rest if word.startswith("-")]
        return found, rest

    def error(self, message: str) -> NoReturn:
        raise InvalidInput(f"{message}\n{self.format_usage().strip()}", code="usage")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"capneg {version('capneg')}")
        parser.exit()


def _show_warnings() -> None:
    from capneg_ops.process import show_warnings

    show_warnings()


def _collect_garbage_rarely() -> None:
    """Most of what a command makes is modules, which are never garbage.

    A command that goes on running sets its own threshold once it has started.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _report(error: Error, words: list[str]) -> Exit:
    print(f"capneg: {error}", file=sys.stderr)
    details: dict[str, str | None] = {"code": error.code, "message": str(error)}
    if isinstance(error, InvalidInput):
        details |= {"source": error.source, "field": error.field}
    if "--json" in words:
        print_json({"error": details})
    if isinstance(error, InvalidInput):
        return Exit.BAD_INPUT
    return Exit.UNAVAILABLE if isinstance(error, Unavailable) else Exit.REFUSED
