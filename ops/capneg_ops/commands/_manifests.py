"""What `capneg manifest` and `capneg negotiate` share.

They keep the conventions that scripts know from `agent-capability-negotiation`: sorted JSON in
UTF-8, and exit code 1 for every failure but wrong usage.
"""

import functools
import io
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeVar

from capneg._readers.files import read_text
from capneg._readers.syntax import parse_json_file
from capneg.manifest import CapabilityManifest, manifest_from_dict
from capneg.manifest._descriptor import ignored_members
from capneg_ops.output import Exit
from capneg_schemas.errors import Error, InvalidInput

Command = Callable[[Namespace], Exit]
T = TypeVar("T")

_FILE_FLAGS: Final = (
    *("manifest", "manifest_a", "manifest_b", "negotiation"),
    *("requirements", "token_file", "secret_key_file"),
)
_SIGNS: Final = re.compile(r"\[[^][/]*]|[{,}]")


def show_help(arguments: Namespace) -> Exit:
    arguments.show_help()
    return Exit.SUCCESS


def command(run: Command) -> Command:
    @functools.wraps(run)
    def reporting(arguments: Namespace) -> Exit:
        if [getattr(arguments, flag, None) for flag in _FILE_FLAGS].count("-") > 1:
            raise usage("only one file can come from standard input")
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        try:
            return run(arguments)
        except Error as error:
            if error.code == "usage":
                raise
            print(f"error: {error}", file=sys.stderr)
            if arguments.json:
                print(as_json({"error": {"code": error.code, "message": str(error)}}))
            return Exit.REFUSED

    return reporting


def usage(problem: str) -> InvalidInput:
    return InvalidInput(problem, code="usage")


def as_json(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)


def show(value: object, *, failed: bool = False) -> Exit:
    print(as_json(value))
    return Exit.REFUSED if failed else Exit.SUCCESS


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def read_file(path: str, build: Callable[[Any], T]) -> T:
    text, source = read_text(path)
    data = parse_json_file(text, source)
    try:
        return build(data)
    except Error as error:
        raise InvalidInput(str(error), source=source, code=error.code) from None


def read_manifest(path: str) -> CapabilityManifest:
    def build(data: Any) -> CapabilityManifest:
        manifest = manifest_from_dict(data)
        warn(*ignored_members(data))
        return manifest

    return read_file(path, build)


def last_list(values: list[str], flag: str) -> list[str]:
    """A repeated flag that grants replaces the earlier one: adding them up would widen."""
    if len(values) > 1:
        warn(f"only the last {flag} adds anything; separate several items with commas")
    return all_lists(values[-1:]) + [item for item in all_lists(values[:-1]) if item[0] == "!"]


def all_lists(values: Iterable[str]) -> list[str]:
    return [item for value in values for item in map(str.strip, _split(value)) if item]


def _split(text: str) -> list[str]:
    """At each comma that no pair of braces or brackets encloses."""
    # The commas seen so far, at the top and in each brace that is still open.
    commas: list[list[int]] = [[]]
    for sign in _SIGNS.finditer(text):
        if sign[0] == "{":
            commas.append([])
        elif sign[0] == ",":
            commas[-1].append(sign.start())
        elif sign[0] == "}" and len(commas) > 1:
            commas.pop()
    cuts = [position for level in commas for position in level]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
