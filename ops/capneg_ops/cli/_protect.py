"""`capneg mcp protect`: put a client's servers behind `capneg mcp wrap`."""

from __future__ import annotations

import functools
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from capneg._messages import printable
from capneg_ops.cli._flags import seconds_type
from capneg_ops.output import Exit, counted
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.protect.plan import Plan


def protect_flags(command: ArgumentParser) -> None:
    command.epilog = (
        "Drafting starts the configured programs. "
        "Exit codes: 0 done, 1 declined or a server is not protected, 2 bad input."
    )
    whose = "of Claude Code, Claude Desktop, Cursor or VS Code"
    command.add_argument("config", metavar="CONFIG", type=Path, help=f"the servers' file {whose}")
    command.add_argument("--yes", action="store_true", help="do not ask")
    command.add_argument(
        "--dry-run",
        action="store_true",
        help="write nothing; with --yes, start the servers and show the drafts",
    )
    command.add_argument("--undo", action="store_true", help="take capneg out again")
    command.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds_type,
        default=60.0,
        help="how long a server may take to start; default: 60",
    )


def run_protect(arguments: Namespace) -> Exit:
    from capneg_ops.protect.plan import Plan

    plan = Plan(arguments.config, undo=arguments.undo)
    to_start = [step for step in plan.steps if step.original]
    plan.settle()
    _show_change(plan)
    if to_start:
        names = ", ".join(step.server.label for step in to_start)
        print(f"To draft their requests and maps, it starts or contacts: {names}")
    is_needed = bool(to_start or plan.amended or any(step.text for step in plan.steps))
    if is_needed and not arguments.yes and (arguments.dry_run or not _is_confirmed()):
        plan.check_twins()
        _report(plan, is_done=False)
        return _outcome(plan) if arguments.dry_run else Exit.REFUSED
    ask = functools.cache(functools.partial(_input_value, may_ask=not arguments.yes))
    for step in to_start:
        plan.draft(step, arguments.timeout, ask)
    plan.settle()
    plan.check_twins()
    if arguments.dry_run:
        drafts = {path: text for step in plan.steps for path, text in step.drafts.items()}
        for path, text in (drafts | plan.shared_files | plan.amended).items():
            print(f"\n==> {printable(str(path))}", *map(printable, text.splitlines()), sep="\n")
    else:
        plan.apply()
    _report(plan, is_done=not arguments.dry_run)
    return _outcome(plan)


def _show_change(plan: Plan) -> None:
    from capneg._readers import parse_json_file
    from capneg_ops.protect.secrets import shown_entry

    print(f"{printable(str(plan.configuration.path))}: {counted(len(plan.steps), 'server')}")
    for step in (each for each in plan.steps if each.text or each.original):
        before = shown_entry(step.server.entry)
        after = shown_entry(parse_json_file(step.text, step.server.label)) if step.text else before
        print(f"\n{step.server.label}")
        for line in before:
            print(f"  {' ' if line in after else '-'} {line}")
        for line in after:
            if line not in before:
                print(f"  + {line}")
    for path in plan.amended:
        print(f"\nIt adds to {printable(str(path))}")
    print()


def _is_confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        problem = "nothing was started or changed, as there is no terminal to ask at: give --yes"
        raise InvalidInput(problem, code="usage")
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _input_value(name: str, *, may_ask: bool) -> str | None:
    """One of VS Code's inputs, which it keeps where capneg cannot read them."""
    from getpass import getpass

    value = os.environ.get(f"CAPNEG_INPUT_{re.sub('[^A-Z0-9]', '_', name.upper())}")
    if value is None and may_ask:
        return getpass(f"The input {printable(name)}, used only now (Enter skips it): ")
    return value


def _report(plan: Plan, *, is_done: bool) -> None:
    for step in plan.steps:
        is_planned = not is_done and step.state in ("protected", "restored")
        print(f"{step.server.label}: {'would be ' * is_planned}{step.state}")
        lines = [f"drafted {path}" for path in step.drafts if is_done]
        if step.made and step.made.scope:
            how = "it may read and write" if step.made.has_paths else "its text may name files in"
            lines.append(f"{how} {', '.join(step.made.scope)}")
        for line in (*lines, *(line for note in step.notes for line in note.splitlines())):
            print(f"  {printable(line)}")
    for path in plan.shared_files if is_done else ():
        print(f"drafted {printable(str(path))}")
    for note in plan.notes:
        print(printable(note))
    if not is_done:
        print("Nothing was changed.")
    elif plan.amended or any(step.text for step in plan.steps):
        print("Restart the client for this to take effect.")


def _outcome(plan: Plan) -> Exit:
    is_done = plan.is_complete and not any("NOT" in step.state for step in plan.steps)
    return Exit.SUCCESS if is_done else Exit.REFUSED
