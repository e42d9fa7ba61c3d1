"""The `capneg` command: run what was asked, and turn each failure into a line and an exit code."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Final

from capneg import _messages
from capneg_ops.arguments import build_parser
from capneg_ops.output import Exit, print_json, show_warnings
from capneg_schemas.errors import Error, InvalidInput, Unavailable

_BRIEF: Final = ("check", "hook", "manifest", "negotiate")
"""Scripts run these for each step, and their start-up is most of their time."""
_OBJECTS_BETWEEN_COLLECTIONS: Final = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    name = words[0] if words else None
    if name in _BRIEF:
        _messages.before_warning.add(show_warnings)
    else:
        show_warnings()
    try:
        # With no `argv` the process is ours, and so is its garbage collector.
        with _starting_up(name) if argv is None else contextlib.nullcontext():
            arguments = build_parser(name).parse_args(words)
            # Only the chosen command is imported, so `check` does not wait for the server's.
            module, function = arguments.run.split(":")
            command = getattr(importlib.import_module(f"capneg_ops.commands.{module}"), function)
        return int(command(arguments))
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


@contextlib.contextmanager
def _starting_up(name: str | None) -> Iterator[None]:
    """What is imported stays to the end, so to look for garbage in it is time lost."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if name in _BRIEF:
            # These import more as they go.
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            atexit.register(gc.freeze)
        gc.enable()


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
