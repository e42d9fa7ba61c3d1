"""Decide on one call. It must pass the session's authority, and its subagent's too."""

import json
import os
import re
from pathlib import Path
from typing import Final

from capneg._hook.authority import Authority, Verifier
from capneg._hook.call import ToolCall
from capneg._hook.files import ProjectFiles
from capneg._hook.settings import Settings
from capneg._hook.tools import check_tool, delegate_of, name_of, summary_of
from capneg_schemas.errors import Denied, Error

_SUBAGENT_TYPE: Final = re.compile(r"\w[\w .:-]{0,127}")


def check_call(call: ToolCall, settings: Settings) -> str | None:
    """Returns what the user must be asked, if anything. After any exception, it must not run."""
    verifier = _verifier(call, settings)
    denial: str | None = "internal"
    question = None
    used = [*summary_of(call).items()]
    try:
        where = settings.request or settings.binding or settings.grant or ""
        authorities = {where: verifier.verify(where, None)}
        if settings.subagents and call.subagent is not None:
            authorities |= _of_subagent(verifier, settings.subagents, call.subagent)
        protected = settings.protected(call.cwd)
        name, owed = name_of(call, authorities.values()), {}
        for source, authority in authorities.items():
            files = ProjectFiles(authority.scope, protected, call.cwd, settings.project)
            if authority.documents:
                from capneg._hook.terms import check_terms

                if dues := check_terms(call, name, authority, files, used):
                    owed[source] = dues
            if not _passes_as_wrapped(call, authority, files, settings):
                question = check_tool(call, name, authority, files, settings) or question
        if settings.subagents and (delegate := delegate_of(call)):
            # A call does not say who started its subagent, so the starter's bounds would be lost.
            if call.subagent not in (None, delegate):
                problem = "a subagent can start only another of its own type"
                raise Denied(problem, code="not_granted")
            _of_subagent(verifier, settings.subagents, delegate)
        # A call that the user is asked about is counted too: the hook never learns the answer.
        needs_confirmation = bool(owed) and verifier.settle(name, call.arguments, owed)
        denial = None
    except Error as error:
        denial = error.code
        raise
    finally:
        verifier.finish(used + [("paths", "not-checked")] * bool(question), denial)
    return _confirmation(call, question) if needs_confirmation else question


def _confirmation(call: ToolCall, question: str | None) -> str:
    """The shortest arguments come first, so that a long text cannot push them out of sight."""
    arguments = dict(sorted(call.arguments.items(), key=lambda item: len(str(item[1]))))
    shown = json.dumps(arguments, ensure_ascii=False)
    also = f"{question} Also, " if question else ""
    return f"{also}the grant needs you to confirm this call: {call.tool} {shown}"


def _passes_as_wrapped(
    call: ToolCall, authority: Authority, files: ProjectFiles, settings: Settings
) -> bool:
    is_resource = call.tool == "ReadMcpResourceTool"
    if not ((is_resource or call.tool.startswith("mcp__")) and authority.has_tool(call.tool)):
        return False
    from capneg._hook.wrapped import check_if_wrapped

    return check_if_wrapped(call, authority.scope, files, settings.project)


def _verifier(call: ToolCall, settings: Settings) -> Verifier:
    # Imported on use: the hook starts anew for every call.
    if settings.request:
        from capneg._hook.requests import Requests

        return Requests(settings, call, name_of(call))
    if settings.binding:
        from capneg._hook.bindings import Bindings

        return Bindings(settings.secret_key or "")
    if settings.creds:
        from capneg._hook.broker import Broker

        return Broker(settings.creds, settings.key, settings.broker_seconds, call)
    from capneg._hook.saved_keys import SavedKeys

    return SavedKeys(settings.jwks or "")


def _of_subagent(verifier: Verifier, folder: str, subagent: str) -> dict[str, Authority]:
    """By the file's path."""
    path = Path(folder, subagent + verifier.suffix)
    if not (_SUBAGENT_TYPE.fullmatch(subagent) and os.path.lexists(path)):
        known = sorted(each.stem for each in Path(folder).glob(f"*{verifier.suffix}"))
        problem = (
            f"nothing is granted to the subagent {subagent[:128]!r}; "
            f"those with a {verifier.suffix} file in {folder} are: {', '.join(known) or 'none'}"
        )
        raise Denied(problem, code="not_granted")
    try:
        return {str(path): verifier.verify(str(path), subagent)}
    except Denied as error:
        raise Denied(f"the subagent {subagent!r}: {error}", code=error.code) from None
