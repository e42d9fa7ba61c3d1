"""Run a scripted model in each framework, and collect what it was shown and told."""

import asyncio
from itertools import count
from typing import NamedTuple

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import capneg.langchain
import capneg.openai_agents
import capneg.pydantic_ai

_ids = map(str, count())


class Run(NamedTuple):
    shown: dict
    """The schema of each tool that the model was first offered."""
    told: list
    """The text that each call brought."""


class ChatModel(GenericFakeChatModel):
    shown: list = []

    def bind_tools(self, tools, **_):
        described = map(convert_to_openai_function, tools)
        self.shown.append({each["name"]: each["parameters"] for each in described})
        return self


def tool_call(name, arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": next(_ids)}])


class LangChain:
    tools = capneg.langchain.tools
    context = ToolRuntime

    def __init__(self, *, is_sync=False):
        self.is_sync = is_sync

    async def run(self, tools, calls, *held, enforced=True, later=(), **options):
        model = ChatModel(messages=iter([*(tool_call(*each) for each in calls), "done"]))
        own = [capneg.langchain.GrantMiddleware(*held, **options)] if enforced else []
        made = [
            each if isinstance(each, BaseTool | dict) else tool(each, description="A tool.")
            for each in tools
        ]
        agent, prompt = create_agent(model, made, middleware=[*own, *later]), {"messages": "go"}
        ran = asyncio.to_thread(agent.invoke, prompt) if self.is_sync else agent.ainvoke(prompt)
        told = [each.text for each in (await ran)["messages"] if each.type == "tool"]
        return Run(model.shown[0] if model.shown else {}, told)


class PydanticAI:
    tools = capneg.pydantic_ai.tools
    context = pydantic_ai.RunContext

    async def run(self, tools, calls, *held, enforced=True, later=(), settings=None, **options):
        steps, shown, told = iter(calls), [], []

        def model(messages, info):
            shown.append({each.name: each.parameters_json_schema for each in info.function_tools})
            told.extend(str(p.content) for p in messages[-1].parts if hasattr(p, "tool_call_id"))
            call = next(steps, None)
            return ModelResponse([ToolCallPart(*call) if call else TextPart("done")])

        own = [capneg.pydantic_ai.GrantCapability(*held, **options)] if enforced else []
        agent = pydantic_ai.Agent(
            FunctionModel(model), tools=tools, capabilities=[*own, *later], **settings or {}
        )
        await agent.run("go")
        return Run(shown[0], told)


def scripted(*calls):
    steps = ([function_call(*each, call_id=next(_ids))] for each in calls)
    return ScriptedModel([*steps, [assistant_message("done")]])


class OpenAIAgents:
    tools = capneg.openai_agents.tools
    context = agents.RunContextWrapper[None]

    async def run(self, tools, calls, *held, enforced=True, settings=None, **options):
        model = scripted(*calls)
        made = [agents.function_tool(each) if callable(each) else each for each in tools]
        agent = agents.Agent("tested", model=model, tools=made, **settings or {})
        if enforced:
            capneg.openai_agents.enforce(agent, *held, **options)
        result = await agents.Runner.run(agent, "go", max_turns=20)
        shown = {each.name: each.params_json_schema for each in model.first_call.tools}
        shown |= {each.tool_name: each.input_json_schema for each in model.first_call.handoffs}
        items = result.to_input_list()
        return Run(shown, [i["output"] for i in items if i.get("type") == "function_call_output"])


DRIVERS = {
    "langchain": LangChain(),
    "langchain-sync": LangChain(is_sync=True),
    "pydantic-ai": PydanticAI(),
    "openai-agents": OpenAIAgents(),
}
