"""The OpenAI Agents SDK: `tools(grant)` for a grant's tools, and `enforce` for an agent's own."""

import copy
import inspect
import json
import weakref
from collections import UserList
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Final, TypeGuard, TypeVar, Unpack

from capneg._frameworks import needs_extra

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        FunctionToolResult,
        Handoff,
        Model,
        RunContextWrapper,
        Tool,
        ToolSearchTool,
        ToolsToFinalOutputResult,
        handoff,
        tool_namespace,
    )
    from agents.function_schema import FuncSchema, function_schema
    from agents.tool_context import ToolContext

from capneg._blocking import SyncGuard
from capneg._client import Guard
from capneg._frameworks.arguments import marks_of
from capneg._frameworks.enforcer import Enforcer, Held, LocalTool, Options, as_text, unguardable
from capneg._frameworks.remote import RemoteTool, ToolError, ToolFactory
from capneg_schemas.errors import Denied, InvalidInput

__all__ = ["enforce", "tools"]

A = TypeVar("A", bound=Agent[Any])
_Enforcers = tuple[Enforcer, ...]

_WITHHELD: Final = "Not granted. A call of it is denied."
_inherited: ContextVar[_Enforcers] = ContextVar("capneg.enforcers", default=())
"""Those of the agent that is running another as its tool."""
_views: weakref.WeakValueDictionary[object, Agent[Any]] = weakref.WeakValueDictionary()
"""One for each agent and set of grants, since the SDK tells agents apart by identity."""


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

    It changes the agent and returns it. The agents that this one hands off to or uses as tools are
    held to the grant only when it reaches them, so that others can share them. A grant names a
    hand-off as `transfer_to_NAME`.
    """
    enforcers = (Enforcer(grant, guard, **options),)
    if getattr(agent, "enforcers", ()) not in ((), enforcers):
        problem = f"the agent {agent.name!r} is already held to another grant: make a new agent"
        raise InvalidInput(problem)
    reached = [_enforce(agent, enforcers)]
    for each in reached:
        targets = [way.on_invoke_handoff.held for way in each.handoffs]
        for other in filter(None, (*_prepare(each), *targets)):
            if all(other is not known for known in reached):
                reached.append(other)
    return agent


class _Enforced(Agent[Any]):
    """Put in front of an agent's class, so that its clones are held to the grant too."""

    enforcers: _Enforcers
    """Empty in one that is only some other agent's tool."""
    own_class: type
    _checked_handoffs: list[Any]

    @property
    def handoffs(self) -> Any:
        return _Handoffs(self)

    @handoffs.setter
    def handoffs(self, given: Any) -> None:
        vars(self)["handoffs"] = given.data if isinstance(given, _Handoffs) else given

    @property
    def tool_use_behavior(self) -> Any:
        own = vars(self)["tool_use_behavior"]
        return own if own == "run_llm_again" else _UnlessRefused(own)

    @tool_use_behavior.setter
    def tool_use_behavior(self, given: Any) -> None:
        vars(self)["tool_use_behavior"] = given.own if isinstance(given, _UnlessRefused) else given

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """Called for each turn, so it covers MCP servers and whatever was added since set-up."""
        _prepare(self)
        own, found = self.enforcers, await super().get_all_tools(run_context)
        functions = [each for each in found if _is_function(each)]
        shown = await _shown(own, [_describe(each) for each in functions])
        listed: list[Tool] = []
        for tool, narrowed in zip(functions, shown, strict=True):
            checked = copy.copy(tool)
            checked.on_invoke_tool = _CheckedCall(own, tool)
            listed.append(_as_shown(checked, narrowed) if narrowed else _withheld(own, tool))
        handoffs = [each.on_invoke_handoff.tool for each in self.handoffs]
        for each, narrowed in zip(handoffs, await _shown(own, handoffs), strict=True):
            if not narrowed:
                listed.append(_withheld(own, FunctionTool(each.name, "", {}, _result)))  # type: ignore[arg-type]
        return [*listed, *(each for each in found if isinstance(each, ToolSearchTool))]


class _Handoffs(UserList[Any]):
    """The agent's own list, which gives checked hand-offs to whoever iterates over it. So the SDK
    finds only agents that are held, also when it restores a run before any turn."""

    def __init__(self, agent: _Enforced) -> None:
        self.data, self._agent = vars(agent)["handoffs"], agent

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An agent's constructor insists on a list."""
        return list

    def __copy__(self) -> Any:
        return list(self.data)

    def __iter__(self) -> Iterator[Any]:
        _prepare(self._agent)  # Or a restored graph would differ from the one that has run.
        checked = [_checked_handoff(each, self._agent.enforcers) for each in self.data]
        self._agent._checked_handoffs = checked  # They keep the views of their targets alive.
        return iter(checked)


def _held_class(agent: Agent[Any], enforcers: _Enforcers, **members: object) -> type[Any]:
    if not isinstance(agent, Agent):
        raise unguardable(f"a {type(agent).__name__}")
    own = getattr(agent, "own_class", type(agent))
    members |= {"enforcers": enforcers, "own_class": own}
    # A saved run tells an agent from its views by this.
    members["__qualname__"] = f"{own.__qualname__}[{len(enforcers)}]"
    return type(own.__name__, (_Enforced, own), members)


def _enforce(agent: Agent[Any], enforcers: _Enforcers) -> Any:
    if getattr(agent, "enforcers", None) != enforcers:
        agent.__class__ = _held_class(agent, enforcers)
    return agent


def _held(target: Agent[Any], enforcers: _Enforcers) -> Any:
    """The agent itself if it needs no further grant, and otherwise a view of it: an object of
    another class with the very same attributes, so that it is never out of date."""
    own = getattr(target, "enforcers", ())
    if (both := _union(own, enforcers)) == own:
        return _enforce(target, own)
    key = id(vars(target)), frozenset(map(id, both))
    if (view := _views.get(key)) is None:
        view = object.__new__(_held_class(target, both, __slots__=("_checked_handoffs",)))
        object.__setattr__(view, "__dict__", vars(target))
    return _views.setdefault(key, view)


def _prepare(agent: Agent[Any]) -> list[Agent[Any]]:
    """Refuses what cannot be checked. Returns the agents that are its tools."""
    if agent.prompt is not None:
        raise unguardable("a stored prompt, which may bring hosted tools,")
    if isinstance(model := agent.model, Model) and "get_response" not in vars(model):
        for name in ("get_response", "stream_response"):
            setattr(model, name, partial(_without_withheld, getattr(model, name)))
    # The SDK runs those very objects, so they get their grant from each call.
    inner = (tool._agent_instance for tool in filter(_is_function, agent.tools))
    return [_held(each, ()) for each in inner if each is not None]


def _is_function(tool: Tool) -> TypeGuard[FunctionTool]:
    if not isinstance(tool, FunctionTool | ToolSearchTool):
        raise unguardable(f"the {type(tool).__name__} {tool.name!r}")
    return isinstance(tool, FunctionTool)


def _union(first: _Enforcers, second: _Enforcers) -> _Enforcers:
    return (*first, *(each for each in second if each not in first))


async def _shown(own: _Enforcers, tools: Iterable[LocalTool]) -> list[LocalTool | None]:
    shown: list[LocalTool | None] = list(tools)
    for enforcer in _union(own, _inherited.get()):
        narrowed = iter(await enforcer.shown([each for each in shown if each]))
        shown = [each and next(narrowed) for each in shown]
    return shown


async def _refusal(own: _Enforcers, tool: LocalTool, final: Callable[[], object]) -> str | None:
    for enforcer in _union(own, _inherited.get()):
        if text := await enforcer.refusal(tool, final):
            return text
    return None


@dataclass
class _CheckedCall:
    """A tool's `on_invoke_tool`. Unlike a guardrail, it runs once, and after every hook."""

    enforcers: _Enforcers
    tool: FunctionTool
    is_withheld: bool = False
    refusals: list[str] = field(default_factory=list)
    """Of this turn, as each turn lists its tools anew."""

    def _final(self, arguments: str) -> object:
        if self.is_withheld:
            raise Denied("the tool was not granted when this turn began", code="not_granted")
        return _parsed(_function_of(self.tool), arguments)

    async def __call__(self, context: ToolContext[Any], arguments: str) -> Any:
        final = partial(self._final, arguments)
        refusal = await _refusal(self.enforcers, _describe(self.tool), final)
        if refusal or self.is_withheld:
            self.refusals.append(refusal or _WITHHELD)
            return self.refusals[-1]
        if self.tool._agent_instance is None:
            return await self.tool.on_invoke_tool(context, arguments)
        earlier = _inherited.set(_union(self.enforcers, _inherited.get()))
        try:
            return await self.tool.on_invoke_tool(context, arguments)
        finally:
            _inherited.reset(earlier)


def _withheld(enforcers: _Enforcers, tool: FunctionTool) -> FunctionTool:
    """Stands in for a tool that is not granted: the SDK ends a run that names an unlisted one."""
    call = _CheckedCall(enforcers, tool, is_withheld=True)
    schema = {"type": "object", "properties": {}}
    stub = FunctionTool(tool.name, _WITHHELD, schema, call, strict_json_schema=False)
    stub.defer_loading = tool.defer_loading
    if namespace := tool.qualified_name.removesuffix(tool.name).removesuffix("."):
        about = tool._tool_namespace_description
        (stub,) = tool_namespace(name=namespace, description=about, tools=[stub])
    return stub


def _without_withheld(request: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Around a `Model`'s methods. Its class is kept, since the SDK goes by that."""
    listed = given[3] if len(given) > 3 else named.get("tools", ())
    kept = [each for each in listed if getattr(each, "description", None) != _WITHHELD]
    if len(kept) < len(listed) and not any(getattr(each, "defer_loading", False) for each in kept):
        kept = [each for each in kept if not isinstance(each, ToolSearchTool)]
    if "tools" in named:
        return request(*given, **named | {"tools": kept})
    return request(*(kept if each is listed else each for each in given), **named)


@dataclass
class _UnlessRefused:
    """An agent's `tool_use_behavior`, under which a denial is never the final output."""

    own: Any

    async def __call__(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> ToolsToFinalOutputResult:
        ran = [each for each in results if not _is_refusal(each)]
        if ran and callable(self.own):
            return await _result(self.own(context, ran))  # type: ignore[no-any-return]
        if isinstance(self.own, dict):
            names = set(self.own.get("stop_at_tool_names", ()))
            ran = [each for each in ran if names & {each.tool.name, each.tool.qualified_name}]
        return ToolsToFinalOutputResult(bool(ran), ran[0].output if ran else None)


def _is_refusal(result: FunctionToolResult) -> bool:
    return any(
        result.output is each for each in getattr(result.tool.on_invoke_tool, "refusals", ())
    )


class _RefusedHandoff(Exception):
    pass


@dataclass(eq=False)
class _CheckedHandoff:
    enforcers: _Enforcers
    own: Handoff[Any, Any]
    held: Any
    """What runs in place of the agent that it names, if it names one."""

    @property
    def tool(self) -> LocalTool:
        schema = {"type": "object", "properties": {}} | self.own.input_json_schema
        return LocalTool(self.own.tool_name, self.own.tool_description, schema)

    async def __call__(self, context: RunContextWrapper[Any], arguments: str) -> Any:
        if text := await _refusal(self.enforcers, self.tool, partial(_parsed, None, arguments)):
            raise _RefusedHandoff(text)
        # A hand-off may choose its target only now.
        target = await self.own.on_invoke_handoff(context, arguments)
        held = _held(target, self.enforcers)
        if (
            held is not target
            and held is not self.held
            and getattr(target, "enforcers", None) == ()
        ):
            # A restored run would find it by its name, as the tool, which has no grant.
            problem = f"{target.name!r} is also a tool, so hand off to it with handoff(agent)"
            raise InvalidInput(problem, code="unguardable")
        return held

    async def is_enabled(self, context: RunContextWrapper[Any], agent: Any) -> bool:
        own = self.own.is_enabled
        is_granted = any(await _shown(self.enforcers, [self.tool]))
        return is_granted and bool(await _result(own(context, agent)) if callable(own) else own)

    async def on_failure(self, context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, _RefusedHandoff):
            return str(error)
        if self.own.failure_error_function is None:
            raise error
        return await _result(self.own.failure_error_function(context, error))


def _checked_handoff(given: Any, enforcers: _Enforcers) -> Any:
    own = given if isinstance(given, Handoff) else handoff(given)
    if isinstance(call := own.on_invoke_handoff, _CheckedHandoff):
        own = call.own
    target: Any = own._agent_ref and own._agent_ref()
    check = _CheckedHandoff(enforcers, own, target and _held(target, enforcers))
    checked = copy.copy(own)
    checked.on_invoke_handoff, checked.is_enabled = check, check.is_enabled
    checked.failure_error_function = check.on_failure
    # A run that is resumed finds its agents by this.
    checked._agent_ref = check.held and weakref.ref(check.held)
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
