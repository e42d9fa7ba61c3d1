"""The OpenAI Agents SDK: `tools(grant)` for a grant's tools, and `enforce` for an agent's own."""

import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar, Unpack

from capneg._frameworks import needs_extra

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        Handoff,
        RunContextWrapper,
        Tool,
        ToolSearchTool,
        handoff,
    )
    from agents.function_schema import FuncSchema, function_schema
    from agents.tool_context import ToolContext

from capneg._blocking import SyncGuard
from capneg._client import Guard
from capneg._frameworks.arguments import marks_of
from capneg._frameworks.enforcer import Enforcer, Held, LocalTool, Options, as_text, unguardable
from capneg._frameworks.remote import RemoteTool, ToolError, ToolFactory
from capneg_schemas.errors import InvalidInput

__all__ = ["enforce", "tools"]

A = TypeVar("A", bound=Agent[Any])


def _as_tool(remote: RemoteTool) -> FunctionTool:
    async def call(_context: ToolContext[Any], arguments: str) -> str:
        try:
            return await remote.call(_parsed(None, arguments))
        except InvalidInput as error:
            return as_text(error)
        except ToolError as error:
            return str(error)

    # Strict mode would make every optional argument required.
    return FunctionTool(
        remote.name, remote.description, remote.schema, call, strict_json_schema=False
    )


tools = ToolFactory(_as_tool)


def enforce(
    agent: A,
    grant: Held | None = None,
    guard: Guard | SyncGuard | None = None,
    **options: Unpack[Options],
) -> A:
    """Hold the agent's tools and hand-offs to a grant: that of `capneg.caller()`, unless one is
    given. A grant or a lease needs the `guard` of its provider.

    It changes the agent and returns it. It does the same to every agent that this one hands off
    to or uses as a tool, since the SDK runs those very objects.
    """
    _enforce(agent, Enforcer(grant, guard, **options))
    return agent


class _Enforced(Agent[Any]):
    """Put in front of an agent's class, so that its clones are held to the grant too."""

    enforcer: Enforcer

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """Called for each turn, so it covers MCP servers and whatever was added since set-up."""
        _secure(self, self.enforcer)
        found = [_checked(each, self.enforcer) for each in await super().get_all_tools(run_context)]
        functions = [each for each in found if isinstance(each, FunctionTool)]
        shown = await self.enforcer.shown([_describe(each) for each in functions])
        narrowed = [
            _as_shown(tool, each) for tool, each in zip(functions, shown, strict=True) if each
        ]
        searches = [each for each in found if isinstance(each, ToolSearchTool)]
        return [*narrowed, *(searches if any(each.defer_loading for each in narrowed) else ())]


def _enforce(agent: Agent[Any], enforcer: Enforcer) -> None:
    if not isinstance(agent, Agent):
        raise unguardable(f"a {type(agent).__name__}")
    if not isinstance(agent, _Enforced):
        own = type(agent)
        agent.__class__ = type(own.__name__, (_Enforced, own), {"enforcer": enforcer})
        try:
            _secure(agent, enforcer)
        except InvalidInput:
            # Or a second attempt would take it for done.
            agent.__class__ = own
            raise
    elif agent.enforcer != enforcer:
        problem = f"the agent {agent.name!r} is already held to another grant: make a new agent"
        raise InvalidInput(problem)


def _secure(agent: Agent[Any], enforcer: Enforcer) -> None:
    if agent.prompt is not None:
        raise unguardable("a stored prompt, which may bring hosted tools,")
    checked = [_checked(each, enforcer) for each in agent.tools]
    # The SDK refuses a list that is replaced during a run.
    if list(map(id, checked)) != list(map(id, agent.tools)):
        agent.tools = checked
    agent.handoffs = [_checked_handoff(each, enforcer) for each in agent.handoffs]


@dataclass
class _CheckedCall:
    """A tool's `on_invoke_tool`. Unlike a guardrail, it runs once, and after every hook."""

    enforcer: Enforcer
    tool: FunctionTool

    async def __call__(self, context: ToolContext[Any], arguments: str) -> Any:
        final = partial(_parsed, _function_of(self.tool), arguments)
        refusal = await self.enforcer.refusal(_describe(self.tool), final)
        return refusal or await self.tool.on_invoke_tool(context, arguments)


def _checked(tool: Tool, enforcer: Enforcer) -> Tool:
    if isinstance(tool, ToolSearchTool):
        return tool
    if not isinstance(tool, FunctionTool):
        raise unguardable(f"the {type(tool).__name__} {tool.name!r}")
    if isinstance(tool.on_invoke_tool, _CheckedCall) and tool.on_invoke_tool.enforcer == enforcer:
        return tool
    if tool._agent_instance is not None:
        _enforce(tool._agent_instance, enforcer)
    checked = copy.copy(tool)
    checked.on_invoke_tool = _CheckedCall(enforcer, tool)
    return checked


class _RefusedHandoff(Exception):
    pass


@dataclass
class _CheckedHandoff:
    enforcer: Enforcer
    own: Handoff[Any, Any]

    @property
    def tool(self) -> LocalTool:
        schema = {"type": "object", "properties": {}} | self.own.input_json_schema
        return LocalTool(self.own.tool_name, self.own.tool_description, schema)

    async def __call__(self, context: RunContextWrapper[Any], arguments: str) -> Any:
        if text := await self.enforcer.refusal(self.tool, partial(_parsed, None, arguments)):
            raise _RefusedHandoff(text)
        # A hand-off may choose its target only now.
        target = await self.own.on_invoke_handoff(context, arguments)
        _enforce(target, self.enforcer)
        return target

    async def is_enabled(self, context: RunContextWrapper[Any], agent: Any) -> bool:
        own = self.own.is_enabled
        is_granted = any(await self.enforcer.shown([self.tool]))
        return is_granted and bool(await _result(own(context, agent)) if callable(own) else own)

    async def on_failure(self, context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, _RefusedHandoff):
            return str(error)
        if self.own.failure_error_function is None:
            raise error
        return await _result(self.own.failure_error_function(context, error))


def _checked_handoff(given: Agent[Any] | Handoff[Any, Any], enforcer: Enforcer) -> Any:
    own = given if isinstance(given, Handoff) else handoff(given)
    if isinstance(call := own.on_invoke_handoff, _CheckedHandoff) and call.enforcer == enforcer:
        return own
    if target := own._agent_ref and own._agent_ref():
        _enforce(target, enforcer)  # type: ignore[arg-type]
    checked, check = copy.copy(own), _CheckedHandoff(enforcer, own)
    checked.on_invoke_handoff, checked.is_enabled = check, check.is_enabled
    checked.failure_error_function = check.on_failure
    return checked


def _describe(tool: FunctionTool) -> LocalTool:
    function, schema = _function_of(tool), tool.params_json_schema
    if function and tool.strict_json_schema:
        # A strict schema calls every argument required, also one that has a default.
        is_described = any("description" in each for each in schema["properties"].values())
        schema = _signature(function, is_described).params_json_schema
    return LocalTool(tool.qualified_name, tool.description, schema, partial(marks_of, function))


@lru_cache(1024)
def _signature(function: Callable[..., Any], is_described: bool = False) -> FuncSchema:
    return function_schema(function, use_docstring_info=is_described, strict_json_schema=False)


def _as_shown(tool: FunctionTool, shown: LocalTool) -> FunctionTool:
    narrowed = copy.copy(tool)
    narrowed.description = shown.description
    if shown.schema != _describe(tool).schema:
        # Strict mode takes only some of the keywords that a narrowed schema may have.
        narrowed.params_json_schema, narrowed.strict_json_schema = shown.schema, False
    return narrowed


def _function_of(tool: FunctionTool) -> Callable[..., Any] | None:
    while isinstance(tool.on_invoke_tool, _CheckedCall):
        tool = tool.on_invoke_tool.tool
    function = getattr(tool, "__wrapped__", None)
    return function if function is None or inspect.isroutine(function) else function.__call__


def _parsed(function: Callable[..., Any] | None, arguments: str) -> Any:
    """As the function will receive them."""
    model = function and _signature(function).params_pydantic_model
    try:
        given = json.loads(arguments or "{}")
        if not isinstance(given, dict):
            raise InvalidInput("the arguments must be a JSON object")
        return model(**given) if model else given
    except ValueError as error:
        raise InvalidInput(f"the arguments do not fit the tool: {error}") from None


async def _result(value: Awaitable[Any] | Any) -> Any:
    return await value if inspect.isawaitable(value) else value
