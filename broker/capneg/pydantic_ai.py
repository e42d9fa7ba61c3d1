"""pydantic-ai: `tools(grant)` for a grant's tools, and `GrantCapability` for an agent's own."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, Final, Unpack

from capneg._frameworks import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import ModelRetry, RunContext, Tool, ToolDefinition, ToolFailed
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.output import NativeOutput, OutputContext, PromptedOutput, TextOutput
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from capneg._blocking import SyncGuard
from capneg._client import Guard
from capneg._frameworks.arguments import Marks, marks_of, plain
from capneg._frameworks.enforcer import Enforcer, Held, LocalTool, Options, unguardable
from capneg._frameworks.remote import RemoteTool, ToolError, ToolFactory
from capneg._paths import Schema
from capneg_schemas.errors import InvalidInput

__all__ = ["GrantCapability", "tools"]

_OWN_KINDS: Final = ("tool-search", "capability-load")
"""The framework's tools that only reveal other tools."""
_passed: ContextVar[list[object]] = ContextVar("capneg.passed")
"""What the running call has been checked as, until it reaches the toolset."""


def _as_tool(remote: RemoteTool) -> Tool[Any]:
    async def call(**arguments: Any) -> str:
        try:
            return await remote.call(arguments)
        except ToolError as error:
            raise ToolFailed(str(error)) from error

    return Tool.from_schema(call, remote.name, remote.description, remote.schema)


tools = ToolFactory(_as_tool)


class GrantCapability(AbstractCapability[Any]):
    """Holds an agent's tools and output functions to a grant: that of `capneg.caller()`, unless
    one is given. A grant or a lease needs the `guard` of its provider.

    A grant names a tool as the model sees it, with any prefix, and an output function by the
    function's name. A denied output function uses up one of the output's retries. With none left,
    and in `run_stream`, the run raises `UnexpectedModelBehavior`.
    """

    def __init__(
        self,
        grant: Held | None = None,
        guard: Guard | SyncGuard | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self._enforcer = Enforcer(grant, guard, **options)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Another capability's toolset may change a call on its way here, or make its own."""
        return _CheckedToolset(toolset, self._enforcer)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Hides tools only from the model, so that a call of one is denied and recorded."""
        parameters = request_context.model_request_parameters
        for native in parameters.native_tools:
            if native.kind != "tool_search":
                raise unguardable(f"the native tool {native.kind!r}")
        ours = [each for each in parameters.function_tools if each.tool_kind not in _OWN_KINDS]
        shown = iter(await self._enforcer.shown([_describe(each) for each in ours]))
        listed = []
        for each in parameters.function_tools:
            if each.tool_kind in _OWN_KINDS:
                listed.append(each)
            elif tool := next(shown):
                listed.append(
                    replace(each, description=tool.description, parameters_json_schema=tool.schema)
                )
        narrowed = replace(parameters, function_tools=listed)
        return replace(request_context, model_request_parameters=narrowed)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: Callable[[Any], Awaitable[Any]], **_: Any
    ) -> Any:
        earlier = _passed.set([])
        try:
            return await handler(args)
        finally:
            _passed.reset(earlier)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        """Every call passes here, by the name that the model knows, whichever toolset serves it."""
        if tool_def.tool_kind not in _OWN_KINDS:
            self._require_last(ctx, "before_tool_execute")
            listed = (ctx.tool_manager and ctx.tool_manager.tools) or {}
            function = _function_schema(tool := listed.get(call.tool_name))
            await _authorize(self._enforcer, tool_def, function, args)
            _passed.get().append(_as_checked(self._enforcer, tool, args))
        return args

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """A stream would run an output function on each prefix of its arguments, and each run
        would be a call to check and to pay for. It skips a partial output that is refused."""
        if ctx.partial_output and output_context.has_function:
            raise ModelRetry("an output function runs only on the whole output")
        return await handler(output)

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        """An output function is how an agent hands off, and is checked as a tool of its name."""
        if not output_context.has_function:
            return output
        if output_context.function_name is None:
            raise unguardable("an output function with no name, or one in a union of outputs,")
        self._require_last(ctx, "before_output_process")
        function, definition = _output_function(ctx, output_context), output_context.object_def
        schema = definition.json_schema if definition else function.json_schema
        tool = LocalTool(output_context.function_name, "", schema, partial(_marks, function))
        if text := await self._enforcer.refusal(tool, partial(_output_arguments, output, schema)):
            raise ModelRetry(text)
        return output

    def _require_last(self, ctx: RunContext[Any], hook: str) -> None:
        """Another capability that is innermost could change the arguments after the check."""
        chain: list[AbstractCapability[Any]] = []
        if ctx.root_capability:
            ctx.root_capability.apply(chain.append)
        for each in takewhile(lambda each: each is not self, reversed(chain)):
            has_hook = getattr(type(each), hook) is not getattr(AbstractCapability, hook)
            if has_hook and not isinstance(each, GrantCapability):
                problem = f"list GrantCapability after {type(each).__name__}, which has {hook}"
                raise InvalidInput(problem, code="unguardable")


@dataclass
class _CheckedToolset(WrapperToolset[Any]):
    enforcer: Enforcer

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        function, passed = _function_schema(tool), _passed.get([])
        if (call := _as_checked(self.enforcer, tool, tool_args)) in passed:
            passed.remove(call)
        else:
            await _authorize(self.enforcer, tool.tool_def, function, tool_args)
        return await super().call_tool(name, tool_args, ctx, tool)


def _as_checked(enforcer: Enforcer, tool: Any, arguments: dict[str, Any]) -> object:
    """The arguments are kept as text, since a toolset may change them in place."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    which = id(function) if (function := _function_schema(tool)) else tool and tool.tool_def.name
    return id(enforcer), which, repr(plain(arguments))


async def _authorize(
    enforcer: Enforcer, definition: ToolDefinition, function: Any, arguments: dict[str, Any]
) -> None:
    whole = function and function.single_arg_name
    described = _describe(definition)._replace(marks=partial(_marks, function))
    if text := await enforcer.refusal(described, lambda: arguments[whole] if whole else arguments):
        raise ToolFailed(text)


def _tool_named(ctx: RunContext[Any], name: str) -> Any:
    if not (ctx.tool_manager and ctx.tool_manager.tools and name in ctx.tool_manager.tools):
        raise unguardable(f"the tool {name!r}, which the run does not list,")
    return ctx.tool_manager.tools[name]


def _output_function(ctx: RunContext[Any], output: OutputContext) -> Any:
    """Its `FunctionSchema`. The hooks are given only its name."""
    if output.tool_call:
        name = output.tool_call.tool_name
        return _tool_named(ctx, name).toolset.processors[name]._function_schema
    for function in _functions_in(ctx.agent and ctx.agent.output_type):
        if function.__name__ == output.function_name:
            return Tool(function).function_schema
    raise unguardable(f"{output.function_name!r}, an output of this run alone that is no tool,")


def _functions_in(output: Any) -> Iterator[Any]:
    if inspect.isroutine(output):
        yield output
    elif isinstance(output, TextOutput):
        yield output.output_function
    elif isinstance(output, NativeOutput | PromptedOutput):
        yield from _functions_in(output.outputs)
    elif isinstance(output, list | tuple):
        for each in output:
            yield from _functions_in(each)


def _describe(definition: ToolDefinition) -> LocalTool:
    if definition.kind == "external":
        raise unguardable(f"the external tool {definition.name!r}")
    return LocalTool(
        definition.name, definition.description or "", definition.parameters_json_schema
    )


def _function_schema(tool: Any) -> Any:
    """None for a tool that is no Python function, such as an MCP server's."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return getattr(getattr(tool, "call_func", None), "__self__", None)


def _marks(function: Any) -> Marks:
    """The fields of a lone parameter that is a model are the tool's arguments."""
    marks = marks_of(function and function.function)
    if function and function.single_arg_name:
        return {place[1:]: each for place, each in marks.items()}
    return marks


def _output_arguments(output: object, schema: dict[str, Any]) -> object:
    """The hook is given a lone argument without its name."""
    value, names = plain(output), Schema(schema).names or []
    is_named = isinstance(value, dict) and list(value) == names
    return {names[0]: value} if len(names) == 1 and not is_named else value
