"""Hold what a client's message names, and what it might name, to the grant's scope."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Final

from capneg._client import note_path
from capneg._gateway.mcp.offer import REMEDY, ServerOffer
from capneg._gateway.mcp.rule_maps import objects_among, ruled_entry
from capneg._gateway.permit import Item, Permit
from capneg._paths import (
    ASK_TOOL,
    CWD,
    TEXT,
    Argument,
    CallPaths,
    Entry,
    Files,
    Schema,
    allows_path,
    check_call_with_paths,
    check_guesses,
    check_paths,
    file_path,
    is_brief,
    likely_paths,
    make_absolute,
    may_be_path,
    named_by,
    path_arguments,
    relative_paths,
    unmapped,
    unmapped_denial,
    with_link_targets,
    with_other_text,
)
from capneg._upstream import McpClient, McpUpstream, Message, refuse_lookalikes
from capneg_schemas.calls import Dues
from capneg_schemas.decision import AgreedScope, Agreement
from capneg_schemas.documents import Statement
from capneg_schemas.errors import Unavailable

_MOST_RESOURCES: Final = 100_000
_NO_SCOPE: Final = "A request that asks for no scope needs no map, unless a path is forbidden"
_NO_SCHEMA: Final = Schema(None)


class PathChecks:
    """Each check raises `Denied`, and adds to `used` what the audit is to show.

    A relative path is made absolute in the message itself, so a wrong base opens nothing.
    """

    def __init__(
        self,
        offer: Callable[[], ServerOffer],
        server: McpClient,
        upstream: McpUpstream,
        envelope: Message,
    ) -> None:
        """`envelope` is what a request of the gateway's own carries, to pass for the client's."""
        self._offer = offer
        self._server = server
        self._envelope = envelope
        self._is_local = upstream.is_local
        self._is_child = upstream.is_local and upstream.is_program
        """Whether the server has this process's working directory and home."""
        self._home = str(Path.home()) if self._is_child else None
        self._listed: set[str] = set()
        self._narrowed: tuple[tuple[str, AgreedScope], AgreedScope] | None = None

    async def place(self, tool: str, given: Message, schema: Schema) -> bool:
        """Make the call's relative paths absolute, before it is checked. Whether there were any."""
        return await self._place(self._offer().paths.tools.get(tool, {}), given, schema)

    async def terms(
        self, terms: Agreement, tool: str, given: Message, permit: Permit, used: list[Item]
    ) -> Dues | None:
        """Aside, as it may wait for the disk, and a caller chooses how much there is to parse."""
        noted: dict[tuple[str, str], None] = {}
        allows = partial(note_path, noted, partial(allows_path, await self._files(permit)))
        offer, project = self._offer(), str(Path.cwd()) if self._is_local else None
        entry = offer.paths.tools.get(tool, {})

        def check() -> Dues | None:
            bases = dict(_bases(entry, given))
            if project and not offer.settings.touches_no_files:
                named = named_by(entry)
                unmapped = {key: each for key, each in given.items() if key not in named}
                bases = dict.fromkeys(likely_paths(unmapped, project), project) | bases
            return check_call_with_paths(terms, tool, given, allows, CallPaths(bases, project))

        try:
            return await asyncio.to_thread(check)
        finally:
            used += noted

    async def tool(
        self,
        name: str,
        given: Message,
        schema: Schema,
        statements: Sequence[Statement],
        permit: Permit,
        used: list[Item],
    ) -> None:
        """`statements` are those of whoever runs the gateway. The call has passed them."""
        offer = self._offer()
        ruled: Entry = {}
        for statement in statements:
            ruled |= ruled_entry(name, statement, [given], schema)
        entry = offer.paths.tools.get(name)
        if offer.settings.touches_no_files or not permit.agreed.scope.is_restricted:
            # No text needs a map then, so a rule is no reason to guess at it.
            ruled = {key: each for key, each in ruled.items() if _has_path(each)}
        if ruled:
            mapped = named_by(entry or {})
            entry = {key: each for key, each in ruled.items() if key not in mapped} | (entry or {})
        await self._arguments("tool", name, entry, given, schema, permit, used)

    async def prompt(self, name: str, given: Message, permit: Permit, used: list[Item]) -> None:
        entry = self._offer().paths.prompts.get(name, {})
        await self._place(entry, given, _NO_SCHEMA)
        await self._arguments("prompt", name, entry, given, _NO_SCHEMA, permit, used)

    def completion(self, prompt: str, given: Message, permit: Permit, used: list[Item]) -> None:
        """The start of a path cannot be checked, and completing it would list a folder."""
        entry = self._offer().paths.prompts.get(prompt, {})
        texts = {name: argument for name, argument in entry.items() if argument.text}
        texts = with_other_text(self._offer().paths, texts, given, _NO_SCHEMA) or {}
        if name := next(unmapped(texts, given, _NO_SCHEMA), None):
            self._unchecked(f"what is completed for {name[:80]!r}", permit, used)

    async def resource(self, uri: str, permit: Permit, used: list[Item]) -> None:
        if file_path(uri) is not None:
            await asyncio.to_thread((await self._files(permit)).check_uri, uri)
        elif self._is_declared(uri):
            return
        elif await self._is_listed(uri, permit):
            used.append(("paths", "not-checked"))
        else:
            self._unchecked(f"the resource {uri[:200]!r}", permit, used)

    def template(self, uri: str, permit: Permit, used: list[Item]) -> None:
        if not self._is_declared(uri):
            self._unchecked(f"what is completed for {uri[:200]!r}", permit, used)

    def _is_declared(self, uri: str) -> bool:
        offer = self._offer()
        if offer.paths.others == TEXT and not uri.lower().startswith(("file:", "{")):
            return True
        return offer.settings.touches_no_files or uri.startswith(offer.paths.resources)

    async def _is_listed(self, uri: str, permit: Permit) -> bool:
        """A URI that the server lists is like a choice in a schema, and no free text."""
        if may_be_path("", uri.partition(":")[2].removeprefix("//")):
            return False
        if uri not in self._listed and permit.agreed.scope.is_restricted:
            with contextlib.suppress(Unavailable):
                found = await self._server.list_all("resources", self._envelope, _MOST_RESOURCES)
                self._listed = {str(each.get("uri")) for each in found if isinstance(each, dict)}
        return uri in self._listed

    async def _arguments(
        self,
        kind: str,
        called: str,
        entry: Entry | None,
        given: Message,
        schema: Schema,
        permit: Permit,
        used: list[Item],
    ) -> None:
        refuse_lookalikes(given, named_by(entry or {}))
        entry = with_other_text(self._offer().paths, entry, given, schema)
        if name := next(unmapped(entry or {}, given, schema), None):
            what = f"the argument {name[:80]!r} of the {kind} {called[:200]!r}"
            self._unchecked(what, permit, used)
        elif entry is None and not self._offer().settings.touches_no_files:
            used.append(("paths", "not-checked"))
        if entry:
            files = await self._files(permit)
            if is_brief(entry, given, files):
                check_paths(entry, given, schema, files, used)
            else:
                await asyncio.to_thread(check_paths, entry, given, schema, files, used)
            await self._guesses(called, entry, given, files)

    async def _guesses(self, called: str, entry: Entry, given: Message, files: Files) -> None:
        if any(argument.guess and name in given for name, argument in entry.items()):
            cwd = str(Path.cwd()) if self._is_local else None
            source = self._offer().settings.paths_source or "of --paths"
            await asyncio.to_thread(check_guesses, called, entry, given, files, cwd, source)
        for name, argument in entry.items():
            for member in objects_among([given.get(name)]) if argument.fields else ():
                await self._guesses(called, argument.fields, member, files)

    async def _place(self, entry: Entry, given: Message, schema: Schema) -> bool:
        # Arguments that were left out are no part of the message, and cannot be replaced in it.
        if not (entry and given):
            return False
        starts = relative_paths(entry, given, schema)
        folders = {start: found for start in starts if (found := await self._folder(start))}
        placed = make_absolute(entry, given, schema, folders, self._home)
        is_changed = any(given.get(name) != value for name, value in placed.items())
        given |= placed
        return is_changed

    async def _folder(self, start: str) -> str | None:
        """Asked anew for each call, as the client's roots can change it."""
        if start == CWD:
            return str(Path.cwd()) if self._is_child else None
        if not start.startswith(ASK_TOOL):
            return start
        call = {"name": start.removeprefix(ASK_TOOL), "arguments": {}}
        try:
            answer = await self._server.request("tools/call", call | self._envelope)
        except Unavailable:
            return None
        blocks = answer.get("content") if not answer.get("isError") else None
        first = blocks[0] if isinstance(blocks, list) and blocks else None
        found = re.search(r"(?m)^/.*", str(first.get("text")) if isinstance(first, dict) else "")
        return found[0] if found else None

    def _unchecked(self, what: str, permit: Permit, used: list[Item]) -> None:
        if not self._offer().settings.touches_no_files:
            used.append(("paths", "not-checked"))
            if permit.agreed.scope.is_restricted:
                raise unmapped_denial(what, f"{REMEDY}. {_NO_SCOPE}")

    async def _files(self, permit: Permit) -> Files:
        protected, agreed = self._offer().settings.protected, permit.agreed.scope
        if (narrowed := self._narrowed) is None or narrowed[0] != (permit.grant_id, agreed):
            scope = await asyncio.to_thread(with_link_targets, agreed) if self._is_local else agreed
            narrowed = self._narrowed = (permit.grant_id, agreed), scope
        return Files(narrowed[1], protected, local=self._is_local)


def _bases(entry: Entry, given: Message, within: str = "") -> Iterator[tuple[str, str | None]]:
    for name, argument in path_arguments(entry).items():
        if argument.fields:
            yield from _bases(argument.fields, {}, f"{within}{name}.")
        else:
            base = given.get(argument.base) if argument.base else None
            yield within + name, base if isinstance(base, str) else None


def _has_path(argument: Argument) -> bool:
    return bool(argument.read or argument.write) or any(map(_has_path, argument.fields.values()))
