"""What the `capneg mcp` commands have in common."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capneg_ops.commands import _upstream
from capneg_ops.output import describe_decision
from capneg_schemas.decision import Decision
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._gateway.mcp.offer import Tailoring
    from capneg._gateway.mcp.upstream import Upstream

_SCRIPTS: Final = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


def server(arguments: Namespace) -> "Upstream":
    from capneg._gateway.mcp.http_upstream import HttpUpstream
    from capneg._gateway.mcp.upstream import Command

    if bool(arguments.command) == bool(arguments.upstream):
        raise InvalidInput("give either -- COMMAND or --upstream URL", code="usage")
    timeout, is_local = arguments.timeout, arguments.same_machine
    if arguments.upstream:
        headers = _upstream.headers(path=arguments.headers_file)
        return HttpUpstream(arguments.upstream, headers, timeout, is_local=is_local)
    if arguments.headers_file:
        raise InvalidInput("goes only with --upstream", field="--headers-file", code="usage")
    return Command(arguments.command, timeout, is_local=is_local)


def tailoring(
    arguments: Namespace,
    name: str | None,
    own: Iterable[str | Path | None] = (),
    secret: Iterable[str | Path | None] = (),
) -> "Tailoring":
    """`own` and `secret` are the command's further files, as `Protected` takes them."""
    from capneg._gateway.mcp.offer import Tailoring, read_overlay
    from capneg._paths.maps import PathMap, read_path_map
    from capneg._paths.protected import Protected

    own = (*own, arguments.overlay, arguments.paths, *_programs(arguments.command))
    return Tailoring(
        Protected(filter(None, own), filter(None, secret), str(Path.cwd())),
        name,
        read_overlay(arguments.overlay) if arguments.overlay else {},
        read_path_map(arguments.paths) if arguments.paths else PathMap(),
        arguments.paths,
        arguments.no_files,
    )


def _programs(words: list[str]) -> Iterator[str | None]:
    """The server's own code, as far as its command shows it. It is run anew for each session."""
    yield from map(shutil.which, words[:1])
    yield from (word for word in words if word.endswith(_SCRIPTS) and Path(word).is_file())


def report(pair: str, decision: Decision) -> None:
    """On standard error, since standard output carries MCP."""
    print(f"capneg: {pair}:", "\n".join(describe_decision(decision)), file=sys.stderr)
