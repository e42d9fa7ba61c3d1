"""An orchestrator in LangChain, whose tools are the two workers. See docs/agents.md."""

import asyncio
from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langsmith import tracing_context

import capneg.langchain


class OfflineModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self


def use(tool: str, **arguments: str) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": tool}])


PLAN = [
    use("settle", complaint="Order A-1, of $80, came broken."),
    use("notify", news="We have dealt with order A-1."),
    AIMessage("Done."),
]


async def work(tools: list[Any]) -> None:
    agent = create_agent(OfflineModel(messages=iter(PLAN)), tools)
    with tracing_context(enabled=False):
        result = await agent.ainvoke({"messages": "Deal with Ada's complaint."})
    for message in result["messages"]:
        if message.type == "tool":
            print(*(f"{message.name}: {line}" for line in message.text.splitlines()), sep="\n")


async def main() -> None:
    async with capneg.connect() as orchestrator:
        billing = await orchestrator.negotiate("billing", {"want": {"tools": "*"}})
        mailer = await orchestrator.negotiate("mailer", {"want": {"tools": "*"}})
        await work(await capneg.langchain.tools(billing) + await capneg.langchain.tools(mailer))


asyncio.run(main())
