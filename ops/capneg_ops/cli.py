"""The `capneg` command: run what was asked, and turn each failure into a line and an exit code."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from capneg_ops.arguments import build_parser
from capneg_ops.output import Exit, print_json
from capneg_schemas.errors import Error, InvalidInput, Unavailable


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"capneg: warning: {record.getMessage()}", file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    # asyncio says this whenever a connection ends that nats-py had upgraded to TLS.
    return not str(record.msg).startswith("returning true from eof_received()")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # The readers' warnings. A service sets up logging of its own, which takes this one's place.
    logging.lastResort = _Warnings(logging.WARNING)
    logging.getLogger("asyncio").addFilter(_is_news)
    try:
        arguments = build_parser().parse_args(words)
        # Only the chosen command is imported, so `check` does not wait for the server's libraries.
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
