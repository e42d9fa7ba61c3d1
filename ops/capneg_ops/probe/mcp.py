"""Survey an MCP endpoint, with or without `capneg mcp serve` in front of it."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, Final

from capneg import Grant
from capneg._gateway import DENIED_KEY, WORDINGS_KEY
from capneg._readers import (
    HANDSHAKE_REVISIONS,
    MAX_TOOLS,
    META,
    STATELESS_REVISION,
    order_free_digest,
    tool_digest,
)
from capneg._upstream import (
    CAPABILITIES_KEY,
    DENIED,
    INITIALIZED,
    VERSION_KEY,
    ErrorAnswer,
    McpClient,
    Message,
    StreamableHttpTransport,
    UpstreamError,
    mirrored_arguments,
)
from capneg.engine import speaks
from capneg_ops.probe.endpoints import OwnEndpoint
from capneg_ops.probe.outages import is_outage, is_outage_code
from capneg_ops.probe.survey import NotProbed, Severity, Survey, is_server_error, item_of
from capneg_schemas.documents import ProbeCall
from capneg_schemas.encoding import digest, encode

_ALL_CAPABILITIES: Final[Message] = {"roots": {}, "sampling": {}, "elicitation": {"form": {}}}


async def survey_mcp(survey: Survey, endpoint: OwnEndpoint, timeout: float) -> None:
    """A server may list other tools for another kind of client, so it tries several."""
    stated = survey.offer.protocols
    spoken = [r for r in (STATELESS_REVISION, *HANDSHAKE_REVISIONS) if speaks(stated, "mcp", r)]
    if not (spoken := spoken if stated else [HANDSHAKE_REVISIONS[0]]):
        raise NotProbed("the descriptor states no revision of MCP that capneg knows")
    clients = [(spoken[0], {}), *((r, _ALL_CAPABILITIES) for r in spoken)]
    served: defaultdict[str, set[str]] = defaultdict(set)
    listed_by: dict[str, _Session] = {}
    grants: dict[str, Grant] = {}
    has_list = False

    def note(session: _Session, listed: dict[str, set[str]]) -> None:
        for name, digests in listed.items():
            served[name] |= digests
            listed_by.setdefault(name, session)
        survey.compare_listed({name: served[name] for name in listed})

    async with contextlib.AsyncExitStack() as stack:
        for revision, capabilities in clients:
            try:
                asked = [{"name": "mcp", "versions": [revision]}] if stated else None
                grants[revision] = grants.get(revision) or await survey.negotiate(asked)
            except NotProbed:
                if grants or revision != spoken[-1]:
                    continue  # Policy may allow another revision.
                raise
            session = _Session(endpoint, grants[revision], revision, timeout)
            stack.push_async_callback(session.aclose)
            grant = next(iter(grants.values()))
            try:
                await session.open(capabilities, partial(note, session))
            except UpstreamError:
                if not has_list:
                    raise
                continue  # A further look can only clear what the first has found.
            has_list = True
            survey.note_unlisted(served, grant)
            if not survey.items_with(Severity.DOUBT):
                break
        await survey.make_calls(grant, lambda call: listed_by[call.tool or ""].call(survey, call))


class _Session:
    def __init__(self, endpoint: OwnEndpoint, grant: Grant, revision: str, timeout: float) -> None:
        self.grant = grant
        self._revision = revision
        self._meta: Message = {}
        self._schemas: dict[str, Any] = {}
        destination = endpoint.under(grant)

        async def connect(receiver: Any) -> StreamableHttpTransport:
            return StreamableHttpTransport(destination, receiver, revision, may_be_sse=True)

        self._client = McpClient(connect, timeout)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def open(
        self, capabilities: Message, note: Callable[[dict[str, set[str]]], None]
    ) -> None:
        """`note` gets, page by page, the digests that may stand for each tool that it lists."""

        def on_page(entries: list[Any]) -> None:
            tools = {str(each.get("name")): each for each in entries if isinstance(each, dict)}
            self._schemas |= {name: each.get("inputSchema") for name, each in tools.items()}
            note({name: _digests_of(each) for name, each in tools.items()})

        identity = {"name": "capneg", "version": version("capneg")}
        if self._revision == STATELESS_REVISION:
            self._meta = {
                VERSION_KEY: self._revision,
                CAPABILITIES_KEY: capabilities,
                f"{META}clientInfo": identity,
            }
        else:
            hello = {"capabilities": capabilities, "clientInfo": identity}
            await self._client.request("initialize", hello | {"protocolVersion": self._revision})
            await self._client.send(INITIALIZED)
        params = {"_meta": self._meta | {WORDINGS_KEY: True}}
        await self._client.read_list("tools", params, MAX_TOOLS, on_page)

    async def call(self, survey: Survey, call: ProbeCall) -> None:
        params = {"name": call.tool, "arguments": call.arguments, "_meta": self._meta}
        schema = self._schemas[call.tool or ""]
        headers = dict(mirrored_arguments(schema, call.arguments)) if self._meta else None
        try:
            result = await self._client.request("tools/call", params, headers=headers)
        except ErrorAnswer as error:
            # A gateway words its denials so, and also that its server is down.
            is_gateways = str(error.rpc_error.get("message")).startswith("capneg: ")
            is_refused = error.rpc_code == DENIED or error.status in (401, 403) or is_gateways
            if is_refused or is_server_error(error) or is_outage(error):
                raise
            survey.fail(item_of(call), f"its probe call was refused: {error.detail}")
            return
        text, meta = _text_of(result), result.get("_meta")
        if isinstance(meta, dict) and DENIED_KEY in meta:
            note = survey.excuse if is_outage_code(meta[DENIED_KEY]) else survey.doubt
            note(item_of(call), f"its probe call was denied: {text[:200]}")
        elif result.get("isError") or not ("content" in result or "structuredContent" in result):
            survey.fail(item_of(call), f"its probe call failed: {text[:200]}")
        else:
            survey.check_result(call, text)


def _digests_of(listed: Message) -> set[str]:
    """Its own, and that of each list of wordings which has it, as a gateway may pin those."""
    definition = dict(listed)
    lists = definition.pop(WORDINGS_KEY, None)
    own = {tool_digest(definition), order_free_digest(definition)}
    wordings = [set(map(str, each)) for each in _as_list(lists)[:2] if isinstance(each, list)]
    return own | {digest(encode(sorted(each))) for each in wordings if each & own}


def _text_of(result: Message) -> str:
    blocks = (each for each in _as_list(result.get("content")) if isinstance(each, dict))
    texts = [str(each["text"]) for each in blocks if "text" in each]
    if (data := result.get("structuredContent")) is not None:
        texts.append(json.dumps(data, ensure_ascii=False))
    return "\n".join(texts)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
