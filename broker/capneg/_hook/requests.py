"""A request file as the authority. It is decided anew for each call, so it never expires."""

import time
from collections.abc import Mapping
from typing import Final

from msgspec.structs import replace

from capneg._hook.authority import Authority
from capneg._hook.call import ToolCall
from capneg._hook.settings import Settings
from capneg._local import read_local_documents
from capneg.engine import judge, tiers
from capneg_schemas.decision import AgreedScope
from capneg_schemas.documents import Descriptor, Fallback, Request, Requirements, convert
from capneg_schemas.errors import Denied

PROVIDER: Final = "claude-code"
"""The hook's name in a policy."""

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
        self._tools = [*_USUAL_TOOLS, tool]
        self._skills = [call.text("skill")] if call.tool == "Skill" else []

    def verify(self, where: str, subagent: str | None) -> Authority:
        settings, now = self._settings, int(time.time())
        documents = read_local_documents(where, settings.policy, settings.labels, is_named=True)
        request = _names_and_paths(documents.request)
        verdict = judge(request, self._offer(request), documents.rules(PROVIDER), now)
        decision = verdict.at(now).decision
        if (agreed := decision.agreed) is None:
            first = next(each for each in decision.findings if each.severity == "error")
            problem = f"{where}: the request is rejected: {first.item}: {first.message}"
            raise Denied(problem, code="rejected")
        return Authority(agreed.tools, agreed.skills, _with_causes(agreed.scope, request))

    def finish(self, used: Mapping[str, str], denial: str | None) -> None:
        pass

    def _offer(self, request: Request) -> Descriptor:
        parts = [part for tier, _ in tiers(request) for part in (tier.require, tier.want)]
        offer = {
            "agent": PROVIDER,
            "tools": _exact([*self._tools, *(name for part in parts for name in part.tools)]),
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


def _names_and_paths(request: Request) -> Request:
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
    )


def _exact(names: list[str]) -> list[str]:
    return sorted({name for name in names if "*" not in name})
