"""Ask a running MCP server or A2A agent what it offers. No other reader touches the network."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from capneg._live.probe import probe_server
from capneg._live.stdio import StdioTransport
from capneg._messages import printable
from capneg._readers.foreign import Origin
from capneg._readers.providers import Reading
from capneg_schemas.documents import Descriptor


def describe_command(command: Sequence[str], reading: Reading, timeout: float) -> Descriptor:
    # Only the program is named in messages: its arguments may hold secrets.
    origin = Origin(printable(PurePath(command[0]).name))
    reading.check_verifiable("an MCP server", origin)
    server = probe_server(lambda: StdioTransport(command, origin), origin, timeout)
    return reading.descriptor(server.descriptor_fields(), origin)


def describe_url(
    url: str, reading: Reading, timeout: float, headers: Mapping[str, str], *, only_mcp: bool
) -> Descriptor:
    # Imported on use: a server on standard input and output needs no HTTP library.
    from capneg._live.discovery import discover
    from capneg._live.web import Site

    with Site(url, headers, timeout) as site:
        return discover(site, reading, only_mcp=only_mcp)
