"""Find what is at a URL: an A2A card, an agent that publishes one, or an MCP endpoint."""

import contextlib
import time
from typing import Any, Final

import httpx

from capneg._live.http import over_either_transport
from capneg._live.probe import probe_server
from capneg._live.rpc import METHOD_NOT_FOUND, Failed, Refused, Silent
from capneg._live.web import Site, is_event_stream, shown
from capneg._readers import formats
from capneg._readers.files import decode
from capneg._readers.foreign import Origin
from capneg._readers.json_text import parse_json_file
from capneg._readers.providers import Reading, from_card
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import Error, InvalidInput

_WELL_KNOWN: Final = ("/.well-known/agent-card.json", "/.well-known/agent.json")


def discover(site: Site, reading: Reading, *, only_mcp: bool) -> Descriptor:
    try:
        return _ask_mcp(site, reading) if only_mcp else _try_each(site, reading)
    except Refused as refusal:
        if refusal.status is None or _may_pass(refusal):
            raise
        raise InvalidInput(str(refusal)) from None


def _try_each(site: Site, reading: Reading) -> Descriptor:
    if site.url.path.endswith(".json"):
        return from_card(_fetch_card(site, site.url), site.origin, reading)
    failures: list[Error] = []
    base = site.url.path.rstrip("/")
    if found := _first_card(site, [*_card_urls(site, base), site.url], failures):
        return from_card(*found, reading)
    if reading.keys is None:
        try:
            return _ask_mcp(site, reading)
        except Failed as failure:
            failures.append(failure)
    if base and (found := _first_card(site, _card_urls(site, ""), [])):
        card, origin = found
        origin.warn(f"assuming that this card, at the root, describes {site.origin.source}")
        return from_card(card, origin, reading)
    raise _most_telling(site, failures)


def _card_urls(site: Site, base: str) -> list[httpx.URL]:
    return [site.url.copy_with(path=base + path) for path in _WELL_KNOWN]


def _first_card(
    site: Site, urls: list[httpx.URL], failures: list[Error]
) -> tuple[dict[str, Any], Origin] | None:
    for url in urls:
        try:
            return _fetch_card(site, url), Origin(shown(url))
        except Silent:
            raise
        except (Failed, InvalidInput) as failure:
            failures.append(failure)
    return None


def _fetch_card(site: Site, url: httpx.URL) -> dict[str, Any]:
    origin, deadline = Origin(shown(url)), time.monotonic() + site.timeout
    try:
        response = site.open("GET", url, {"accept": "application/json"}, deadline)
        with contextlib.closing(response):
            if not response.is_success:
                raise site.refusal(response)
            body = b"" if is_event_stream(response) else b"".join(site.chunks(response, deadline))
    except TimeoutError:
        problem = f"no answer within the timeout of {site.timeout:g} s"
        raise Silent(f"{origin.source}: {problem}") from None
    text = decode(body, origin.source)
    data = parse_json_file(text, origin.source) if text.lstrip().startswith(("{", "/")) else None
    if card := formats.find_card(data):
        return card
    raise origin.error(f"is not an A2A agent card ({formats.what_a_card_lacks(data)})")


def _ask_mcp(site: Site, reading: Reading) -> Descriptor:
    origin = site.origin
    reading.check_verifiable("an MCP server", origin)
    server, _ = over_either_transport(site, lambda each: probe_server(each, origin, site.timeout))
    if site.url.query:
        origin.warn("the URL's query may be a secret, so the endpoint is given without it")
    endpoint = {"url": str(site.url.copy_with(query=None)), "protocol": "mcp"}
    return reading.descriptor(server.descriptor_fields() | {"endpoints": [endpoint]}, origin)


def _most_telling(site: Site, failures: list[Error]) -> Error:
    """Unavailable if trying again may help; otherwise the URL is the wrong one."""
    causes = "".join(f"\n  {cause}" for cause in dict.fromkeys(map(str, failures)))
    problem = f"found no A2A agent card and no MCP server there:{causes}"
    if any(map(_may_pass, failures)):
        return Failed(f"{site.origin.source}: {problem}")
    return InvalidInput(problem, source=site.origin.source, code="unknown_format")


def _may_pass(failure: Error) -> bool:
    if isinstance(failure, Refused):
        is_mcp_error = failure.rpc_code not in (None, METHOD_NOT_FOUND)
        return is_mcp_error or failure.status in (408, 429, 500, 502, 503, 504)
    return isinstance(failure, Failed)
