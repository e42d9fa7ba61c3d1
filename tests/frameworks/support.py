from dataclasses import dataclass

import capneg

OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
}
"""So that no framework exports a trace, or looks for a new version."""


@dataclass
class Provider:
    agent: capneg.Agent
    requester: capneg.Agent
    guard: capneg.Guard

    async def grant(self, *tools, skills=(), scope=None, **terms):
        """Of those tools, to the requester."""
        everywhere = {"scope": {"read": ["/**"], "write": ["/**"]}} if scope else {}
        await self.agent.advertise({"tools": list(tools), "skills": list(skills)} | everywhere)
        needs = {"tools": list(tools), "skills": list(skills)} | ({"scope": scope} if scope else {})
        return await self.requester.negotiate(self.agent.name, {"require": needs} | terms)

    async def caller(self, *tools, **terms):
        self.latest = await self.grant(*tools, **terms)
        return capneg.Caller(self.requester.name, self.latest.token, self.guard)
