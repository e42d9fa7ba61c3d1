"""`capneg describe`: the descriptor for a file, or for a server that is asked now."""

import re
from argparse import Namespace
from typing import Final

import yaml

from capneg_ops.commands import _providers, _upstream
from capneg_ops.output import Exit, print_json
from capneg_schemas.canonical import plain
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput

_MAX_TIMEOUT: Final = 3600


class _IndentingDumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def run(arguments: Namespace) -> Exit:
    fields = plain(_descriptor(arguments))
    if arguments.json:
        print_json(fields)
    else:
        # With escapes for all but ASCII, it reads back the same whatever the terminal's encoding.
        print(yaml.dump(fields, Dumper=_IndentingDumper, sort_keys=False, width=4096), end="")
    return Exit.SUCCESS


def _descriptor(arguments: Namespace) -> Descriptor:
    target, *more = arguments.target
    is_url = re.match("https?://", target, re.IGNORECASE) is not None
    if more and (is_url or not arguments.mcp):
        problem = "describe takes one FILE or URL; to start a server, write --mcp -- COMMAND"
        raise InvalidInput(problem, code="usage")
    if arguments.header and not is_url:
        raise InvalidInput("goes only with a URL", field="--header", code="usage")
    if not 0 < arguments.timeout <= _MAX_TIMEOUT:
        problem = f"must be above 0 and at most {_MAX_TIMEOUT} seconds"
        raise InvalidInput(problem, field="--timeout", code="usage")
    if not (is_url or arguments.mcp):
        return _providers.provider(arguments, target)

    from capneg._live import describe_command, describe_url

    reading = _providers.reading(arguments)
    if not is_url:
        return describe_command(arguments.target, reading, arguments.timeout)
    headers = _upstream.headers(arguments.header)
    return describe_url(target, reading, arguments.timeout, headers, only_mcp=arguments.mcp)
