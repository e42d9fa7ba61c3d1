"""A request file as the authority. It is decided anew for each call, so it never expires."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from capneg._hook.authority import PROVIDER, Authority
from capneg._hook.call import ToolCall
from capneg._hook.settings import DEFAULT_REQUEST, Settings
from capneg._local import read_local_documents
from capneg._readers import find_in_project
from capneg.engine import judge, tiers
from capneg_schemas.decision import AgreedScope
from capneg_schemas.documents import Descriptor, Fallback, Request, Requirements, convert
from capneg_schemas.errors import Denied

if TYPE_CHECKING:
    from capneg_schemas.calls import Dues

_USUAL_TOOLS: Final = (
    *("agent", "bash", "bash:git", "glob", "grep"),
    *("read_file", "web_fetch", "web_search", "write_file"),
)


class Requests:
    """No list of a session's tools exists, so the offer is the usual ones and those in use.

    `tool` is the name that this call needs, which a pattern in the request may then match.
    """

    suffix = ".yaml"

    def __init__(self, settings: Settings, call: ToolCall, tool: str) -> None:
        self._settings = settings
        self._tool = tool
        self._skills = [call.text("skill")] if call.tool == "Skill" else []

    def verify(self, where: str, subagent: str | None) -> Authority:
        settings, now = self._settings, int(time.time())
        documents = read_local_documents(where, settings.policy, settings.labels, is_named=True)
        request, rules = _for_the_hook(documents.request), documents.rules(PROVIDER)
        decision = judge(request, self._offer(request), rules, now).at(now).decision
        if (agreed := decision.agreed) is None:
            first = next(each for each in decision.findings if each.severity == "error")
            problem = f"{where}: the request is rejected: {first.item}: {first.message}"
            raise Denied(problem, code="rejected")
        policy = ((f"{settings.policy}: rule {rule.name!r}", rule) for rule in rules.matching)
        authority = Authority.of(agreed, (where, documents.request), *policy)
        # A slip in the name of one of Claude Code's own tools is better explained with the terms.
        causes = "no_arguments_pass", *["misspelt"] * self._tool.startswith("mcp__")
        for each in decision.findings if not authority.has_tool(self._tool) else ():
            if each.item == f"tool:{self._tool}" and each.code in causes:
                raise Denied(f"{self._tool} is not granted: {each.message}", code="not_granted")
        patterns = tuple(name for name in request.want.tools if "*" in name)
        return authority._replace(scope=_with_causes(agreed.scope, request), patterns=patterns)

    def settle(self, tool: str, arguments: object, owed: Mapping[str, "Dues"]) -> bool:
        if any(dues.budgets for dues in owed.values()):
            from capneg._ledger import Account, Ledger

            charges = [(Account.of_request(w, self._server(w)), dues) for w, dues in owed.items()]
            Ledger().spend(tool, charges)
        return any(dues.needs_confirmation for dues in owed.values())

    def finish(self, used: list[tuple[str, str]], denial: str | None) -> None:
        pass

    def _server(self, where: str) -> str:
        """A request that several projects use has an account for each repository."""
        if not self._settings.project:
            return PROVIDER
        project = Path(self._settings.project).resolve()
        top = next((f for f in (project, *project.parents) if (f / ".git").exists()), project)
        folder = Path(where).parent
        # The default request may lie above a project that is in no repository.
        is_found = where == find_in_project(DEFAULT_REQUEST) and folder.parent != Path.home()
        is_own = is_found or folder.resolve().is_relative_to(top)
        return PROVIDER if is_own else f"{PROVIDER} in {top}"

    def _offer(self, request: Request) -> Descriptor:
        parts = [part for tier, _ in tiers(request) for part in (tier.require, tier.want)]
        offer = {
            "agent": PROVIDER,
            "tools": _exact(
                [*_USUAL_TOOLS, self._tool, *(n for each in parts for n in each.tools)]
            ),
            "skills": _exact([*self._skills, *(name for part in parts for name in part.skills)]),
            "scope": {"read": ["/**"], "write": ["/**"]},
        }
        return convert(offer, Descriptor, "the call")


def _with_causes(scope: AgreedScope, request: Request) -> AgreedScope:
    """A scope that is left with no path has lost its forbids, which a denial is to name."""
    read, write = (
        replace(paths, except_=(*paths.except_, *request.forbid))
        if "/**" in paths.except_
        else paths
        for paths in (scope.read, scope.write)
    )
    return AgreedScope(read, write)


def _for_the_hook(request: Request) -> Request:
    """The other terms mean nothing here, and must not reject a file that a gateway shares."""
    first, *later = (
        (
            Requirements(tools=need.tools, skills=need.skills, scope=need.scope),
            replace(tier.want, features=()),
        )
        for tier, _ in tiers(request)
        for need in [tier.require]
    )
    return Request(
        request.agent,
        require=first[0],
        want=first[1],
        fallback=tuple(Fallback(*tier) for tier in later),
        forbid=request.forbid,
        arguments=request.arguments,
        budgets=request.budgets,
        confirm=request.confirm,
    )


def _exact(names: list[str]) -> list[str]:
    return sorted({name for name in names if "*" not in name})
