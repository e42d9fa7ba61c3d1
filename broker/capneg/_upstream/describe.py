"""Ask a running MCP server or A2A agent what it offers, for `capneg describe`."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Final

import httpx

from capneg._readers import (
    Origin,
    ReadOptions,
    decode,
    find_card,
    from_card,
    parse_json_file,
    what_a_card_lacks,
)
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, for_operator
from capneg._upstream.http import HttpClient, shown
from capneg._upstream.jsonrpc import METHOD_NOT_FOUND, Message
from capneg._upstream.mcp.http import HttpUpstream
from capneg._upstream.mcp.probe import Probe
from capneg._upstream.mcp.stdio import CommandUpstream
from capneg._urls import parse_url
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import Error, InvalidInput, Unavailable

CARD_PATHS: Final = ("/.well-known/agent-card.json", "/.well-known/agent.json")


def describe_command(command: Sequence[str], reading: ReadOptions, timeout: float) -> Descriptor:
    upstream = CommandUpstream(command, timeout, is_local=None)
    reading.check_verifiable("an MCP server", upstream.origin)
    server = asyncio.run(upstream.survey(Probe.run))
    return reading.descriptor(server.descriptor_fields(), upstream.origin)


def describe_url(
    url: str, reading: ReadOptions, timeout: float, headers: Mapping[str, str], *, only_mcp: bool
) -> Descriptor:
    async def describe() -> Descriptor:
        upstream = HttpUpstream(url, headers, timeout, is_local=None)
        async with contextlib.aclosing(upstream):
            return await (_as_mcp if only_mcp else _as_card_or_mcp)(upstream, reading)

    try:
        parse_url(url, "URL")
    except InvalidInput:
        raise InvalidInput("the URL has no valid host and port", code="usage") from None
    try:
        return asyncio.run(describe())
    except ErrorAnswer as refusal:
        if refusal.status is None or _is_temporary(refusal):
            raise
        raise InvalidInput(str(refusal)) from None


async def fetch_json(http: HttpClient, url: httpx.URL, *, may_leave_origin: bool = False) -> object:
    """The JSON document there, or None if the body is no JSON object. Raises `ErrorAnswer`."""
    headers = {"accept": "application/json"}
    async with http.open("GET", headers, url=url, may_leave_origin=may_leave_origin) as response:
        if not response.is_success:
            raise response.refusal()
        text = "" if response.is_event_stream else decode(await response.read(), shown(url))
    # A comment may come first.
    return parse_json_file(text, shown(url)) if text.lstrip().startswith(("{", "/")) else None


async def _as_card_or_mcp(upstream: HttpUpstream, reading: ReadOptions) -> Descriptor:
    url, source = upstream.http.url, upstream.origin.source
    if url.path.endswith(".json"):
        return from_card(await _card_at(upstream, url), upstream.origin, reading)
    failures: list[Error] = []
    base = url.path.rstrip("/")
    beneath = [url.copy_with(path=base + path) for path in CARD_PATHS]
    if found := await _first_card(upstream, [*beneath, url], failures):
        return from_card(*found, reading)
    if reading.keys is None:
        try:
            return await _as_mcp(upstream, reading)
        except ExchangeFailed as failure:
            failures.append(failure)
    at_root = [url.copy_with(path=path) for path in CARD_PATHS]
    if base and (found := await _first_card(upstream, at_root, [])):
        card, origin = found
        origin.warn(f"assuming that this card, at the root, describes {source}")
        return from_card(card, origin, reading)
    causes = "".join(f"\n  {cause}" for cause in dict.fromkeys(map(str, failures)))
    problem = f"found no A2A agent card and no MCP server there:{causes}"
    if any(map(_is_temporary, failures)):
        raise Unavailable(f"{source}: {problem}")
    raise InvalidInput(problem, source=source, code="unknown_format")


async def _first_card(
    upstream: HttpUpstream, urls: list[httpx.URL], failures: list[Error]
) -> tuple[Message, Origin] | None:
    for url in urls:
        try:
            return await _card_at(upstream, url), Origin(shown(url))
        except NoReply:
            raise
        except (ExchangeFailed, InvalidInput) as failure:
            failures.append(failure)
    return None


async def _card_at(upstream: HttpUpstream, url: httpx.URL) -> Message:
    with for_operator(shown(url)):
        try:
            async with asyncio.timeout(upstream.timeout):
                data = await fetch_json(upstream.http, url, may_leave_origin=True)
        except TimeoutError:
            raise NoReply(f"no answer within the timeout of {upstream.timeout:g} s") from None
    if card := find_card(data):
        return card
    raise Origin(shown(url)).error(f"is not an A2A agent card ({what_a_card_lacks(data)})")


async def _as_mcp(upstream: HttpUpstream, reading: ReadOptions) -> Descriptor:
    url, origin = upstream.http.url, upstream.origin
    reading.check_verifiable("an MCP server", origin)
    server = await upstream.survey(Probe.run)
    if url.query:
        origin.warn("the URL's query may be a secret, so the endpoint is given without it")
    endpoint = {"url": str(url.copy_with(query=None)), "protocol": "mcp"}
    return reading.descriptor(server.descriptor_fields() | {"endpoints": [endpoint]}, origin)


def _is_temporary(failure: Error) -> bool:
    """Whether trying again may help. Otherwise the URL is the wrong one."""
    if isinstance(failure, ErrorAnswer):
        is_mcp_error = failure.rpc_code not in (None, METHOD_NOT_FOUND)
        is_busy = failure.is_overload or failure.status in (408, 500)
        return is_busy or (is_mcp_error and failure.status in (None, 400))
    return isinstance(failure, ExchangeFailed)
