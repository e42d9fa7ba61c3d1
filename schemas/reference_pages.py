"""Fill the parts of the manual between `<!--generated:NAME-->` and `<!--end-->`, for generate.py.

Nothing here uses argparse's formatting, which varies with the terminal and the Python version.
"""

import re
from argparse import SUPPRESS, Action, ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from capneg_ops.cli import AUDIENCES, build_parser
from capneg_ops.output import Exit
from capneg_schemas.error_codes import SECTIONS

_DOCS: Final = Path(__file__).resolve().parent.parent / "docs"
_PART: Final = re.compile(r"(<!--generated:(\w+)-->\n).*?(<!--end-->)", re.DOTALL)

_SHARED: Final = {
    "broker": ("--dir", "--creds"),
    "join": ("--join", "--token-file", "--join-ca"),
    "filter": ("--agent", "--requester", "--provider", "--instance", "--outcome"),
    "period": ("--since", "--until"),
    "offline": ("--policy", "--requester-label", "--provider-label"),
    "secret": ("--secret-key", "--secret-key-file"),
    "listen": ("--listen", "--public-url", "--tls-cert", "--tls-key", "--behind-tls"),
    "paths": ("--overlay", "--paths", "--no-files", "--same-machine"),
}
"""Sets of flags that many commands take. A command that has a whole set shows its name."""

_EXITS: Final = {
    Exit.SUCCESS: "Success, or a `partial` agreement",
    Exit.REFUSED: "A refusal, a failed call, or a check that found a problem",
    Exit.BAD_INPUT: "Bad input or usage. From `hook`, it blocks the call.",
    Exit.UNAVAILABLE: "Something is unavailable; try again",
    Exit.INTERRUPTED: "Interrupted",
    Exit.PIPE_CLOSED: "Standard output was closed",
}


def pages() -> dict[Path, str]:
    """Each page, as it should be."""
    commands = _subcommands(build_parser())
    actions = [
        action for name in commands for leaf in _leaves(commands[name]) for action in _of(leaf)
    ]
    parts = {
        "commands": _commands(commands),
        "shared": _shared_flags(commands),
        "exits": _table(("Code", "Meaning"), ((str(code.value), _EXITS[code]) for code in Exit)),
        "variables": _variables(actions),
        "errors": _errors(),
    }
    return {
        page: _PART.sub(
            lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}",
            page.read_text(encoding="utf-8"),
        )
        for page in (_DOCS / "cli.md", _DOCS / "errors.md")
    }


def _of(parser: ArgumentParser) -> list[Action]:
    # argparse has no public way to list a parser's arguments.
    return [each for each in parser._actions if each.dest != "help" and each.help != SUPPRESS]


def _subcommands(parser: ArgumentParser) -> dict[str, ArgumentParser]:
    return next((each.choices for each in _of(parser) if isinstance(each.choices, dict)), {})


def _leaves(parser: ArgumentParser) -> Iterator[ArgumentParser]:
    if not (subcommands := _subcommands(parser)):
        yield parser
    for subcommand in subcommands.values():
        yield from _leaves(subcommand)


def _commands(commands: dict[str, ArgumentParser]) -> str:
    sections = []
    for audience, names in AUDIENCES.items():
        rows = (row for name in names for row in _rows(name, commands[name]))
        sections += [f"## {_capital(audience)}", _table(("Command", "Purpose", "Flags"), rows)]
    return "\n\n".join(sections)


def _rows(name: str, parser: ArgumentParser) -> Iterator[tuple[str, ...]]:
    for child, subcommand in (subcommands := _subcommands(parser)).items():
        yield from _rows(f"{name} {child}", subcommand)
    if subcommands:
        return
    flags = _flags(parser)
    shared = [title for title, members in _SHARED.items() if flags.keys() >= set(members)]
    for title in shared:
        for member in _SHARED[title]:
            del flags[member]
    # A flag with a variable is required only while that is unset.
    needed = [flag for flag, action in flags.items() if action.required and not _variable(action)]
    words = [name, *(_written(action) for action in _of(parser) if not action.option_strings)]
    words += [_written(flags.pop(flag)) for flag in needed]
    if "[COMMAND…]" in words:
        words.remove("[COMMAND…]")
        words.append("[-- COMMAND…]")
    shown = [f"`{_written(action)}`" for action in flags.values()]
    shown += [f"*{title}*" for title in shared]
    yield f"`{' '.join(words)}`", _capital(parser.description or ""), ", ".join(shown)


def _flags(parser: ArgumentParser) -> dict[str, Action]:
    return {action.option_strings[0]: action for action in _of(parser) if action.option_strings}


def _written(action: Action) -> str:
    choices = "|".join(map(str, action.choices or ()))
    named = action.metavar or choices or action.dest.upper()
    value = named if isinstance(named, str) else " ".join(named)
    if action.option_strings:
        flag = "/".join(action.option_strings)
        return flag if action.nargs == 0 else f"{flag} {value}{'…' * (action.nargs in ('*', '+'))}"
    return {"?": f"[{value}]", "*": f"[{value}…]", "...": f"[{value}…]", "+": f"{value}…"}.get(
        str(action.nargs), value
    )


def _shared_flags(commands: dict[str, ArgumentParser]) -> str:
    every = [_flags(leaf) for command in commands.values() for leaf in _leaves(command)]
    lines = []
    for title, members in _SHARED.items():
        flags = next(flags for flags in every if flags.keys() >= set(members))
        lines.append(f"- *{title}*: " + ", ".join(f"`{_written(flags[m])}`" for m in members))
    return "\n".join(lines)


def _variable(action: Action) -> str | None:
    found = re.search(r"\[(CAPNEG_\w+)", action.help or "")
    return found[1] if found else None


def _variables(actions: list[Action]) -> str:
    """Most are named after their flag, and the page says so."""
    flags = defaultdict(set)
    for action in actions:
        if variable := _variable(action):
            flags[variable].add(action.option_strings[0])
    shown = []
    for variable in sorted(flags):
        own = "--" + variable.removeprefix("CAPNEG_").lower().replace("_", "-")
        others = ", ".join(f"`{flag}`" for flag in sorted(flags[variable] - {own}))
        shown.append(f"`{variable}`" + (f" ({others})" if others else ""))
    return ", ".join(shown)


def _errors() -> str:
    parts = []
    for section in SECTIONS:
        lines = []
        for entry in section.entries:
            codes = ", ".join(f"`{code}`" for code in entry.codes.split())
            raised = f" ({'/'.join(entry.exceptions.split())})" if entry.exceptions else ""
            lines.append(f"- {codes}{raised}: {entry.cause} {entry.remedy}")
        parts += [f"## {section.title} ({section.exceptions})", "\n".join(lines)]
    return "\n\n".join(parts)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    head, *body = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([head, "|---" * len(header) + "|", *body])


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
