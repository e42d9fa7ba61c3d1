"""Saved MCP replies: bare results, JSON-RPC messages, captures by method, and catalogues."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Final

from capneg._readers.foreign import Origin, camel_case, quoted
from capneg._readers.formats import is_catalogue
from capneg._readers.mcp.server import Server, describe_error

_METHODS: Final = ("server/discover", "initialize", "tools/list")
_GREETING: Final = {"protocolVersion", "supportedVersions", "capabilities"}
_OF_A_CLIENT: Final = {"method", "clientInfo", "client_info"}
_IS_REPLY: Final = "is a reply"


def describe_saved(data: object, origin: Origin) -> dict[str, Any]:
    server = Server(origin)
    failures: list[str] = []
    results = list(_results(data, failures))
    greetings = [result for result in results if _GREETING & result.keys()]
    pages = _last_listing([result for result in results if "tools" in result], origin)
    if not (greetings or pages):
        found = f"holds only the {failures[0]}, and " if failures else "has "
        raise origin.error(f"{found}no result of initialize, server/discover or tools/list")
    for failure in failures:
        origin.warn(f"a reply is left out, as it is the {failure}")
    # Those that state a revision come first, so that none is assumed while one is known.
    for result in sorted(greetings, key=lambda result: not _revisions(result)):
        server.greeted(result, _revisions(result))
    for page in pages:
        server.identified(page)
        if not isinstance(page["tools"], list | None):
            raise origin.error("is not a list of definitions", "tools")
        server.tools += page["tools"] or []
    if not server.tools:
        origin.warn("lists no tools" if pages else "has no result of tools/list, and so no tools")
    if pages and pages[-1].get("nextCursor") is not None:
        origin.warn("is incomplete: its last page of tools has a nextCursor, so more pages follow")
    if not server.info:
        # A catalogue may name its server beside the tools or the capabilities.
        server.info = (pages or greetings)[0]
    return server.descriptor_fields()


def _last_listing(pages: list[dict[str, Any]], origin: Origin) -> list[dict[str, Any]]:
    """In a log, a reply that follows a last page starts the list anew."""
    names = dict.fromkeys(page["name"] for page in pages if isinstance(page.get("name"), str))
    if len(names) > 1:
        first, second, *_ = map(quoted, names)
        raise origin.error(f"has the tools of two servers, {first} and {second}")
    start = 0
    for index, (page, following) in enumerate(pairwise(pages), start=1):
        if _IS_REPLY in page and _IS_REPLY in following and page.get("nextCursor") is None:
            origin.warn("lists its tools more than once; only the last list is used")
            start = index
    return pages[start:]


def _revisions(result: dict[str, Any]) -> list[Any]:
    stated = result.get("supportedVersions") or result.get("protocolVersion") or []
    return stated if isinstance(stated, list) else [stated]


def _results(data: object, failures: list[str]) -> Iterator[dict[str, Any]]:
    if isinstance(data, list):
        if is_catalogue(data):
            yield {"tools": data}
        else:
            for entry in data:
                yield from _results(entry, failures)
    elif isinstance(data, dict):
        yield from _results_in_object(data, failures)


def _results_in_object(data: dict[str, Any], failures: list[str]) -> Iterator[dict[str, Any]]:
    if methods := [method for method in _METHODS if method in data]:
        for method in methods:
            yield from _results(data[method], failures)
        if "tools" in data and "tools/list" not in data:
            tools = data["tools"]
            yield from _results(tools if isinstance(tools, dict) else {"tools": tools}, failures)
    elif data.get("error") is not None:
        failures.append(describe_error(data["error"]))
    elif "result" in data:
        yield from (result | {_IS_REPLY: True} for result in _results(data["result"], failures))
    elif "name" in data and "tools" not in data and is_catalogue([data]):
        yield {"tools": [data]}
    elif not _OF_A_CLIENT & data.keys():
        yield {camel_case(key): value for key, value in data.items()}
