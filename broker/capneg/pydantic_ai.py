"""pydantic-ai: `tools(grant)` for a grant's tools, and `GrantCapability` for an agent's own."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from capneg._frameworks import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import ModelRetry, RunContext, Tool, ToolDefinition, ToolFailed
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.output import OutputContext
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from capneg._blocking import SyncGuard
from capneg._client import Guard
from capneg._frameworks.arguments import Marks, marks_of, plain
from capneg._frameworks.enforcer import Enforcer, Held, LocalTool, Options, unguardable
from capneg._frameworks.remote import RemoteTool, ToolError, ToolFactory
from capneg._paths import Schema

__all__ = ["GrantCapability", "tools"]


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
    one is given. A grant or a lease needs the `guard` of its provider."""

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
        """A toolset is called after every hook that may rewrite the arguments."""
        return _CheckedToolset(toolset, self._enforcer)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Hides tools only from the model, so that a call of one is denied and recorded."""
        parameters = request_context.model_request_parameters
        for native in parameters.native_tools:
            if native.kind != "tool_search":
                raise unguardable(f"the native tool {native.kind!r}")
        ours = [each for each in parameters.function_tools if _is_checked(each)]
        shown = iter(await self._enforcer.shown([_describe(each) for each in ours]))
        listed = []
        for each in parameters.function_tools:
            if not _is_checked(each):
                listed.append(each)
            elif tool := next(shown):
                listed.append(
                    replace(each, description=tool.description, parameters_json_schema=tool.schema)
                )
        narrowed = replace(parameters, function_tools=listed)
        return replace(request_context, model_request_parameters=narrowed)

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        """An output function is how an agent hands off, and is checked as a tool of its name."""
        if not output_context.has_function:
            return output
        if output_context.function_name is None:
            raise unguardable("an output function with no name, or one in a union of outputs,")
        definition = output_context.object_def
        schema = definition.json_schema if definition else {"properties": {"text": {}}}
        tool = LocalTool(output_context.function_name, "", schema)
        if text := await self._enforcer.refusal(tool, partial(_output_arguments, output, schema)):
            raise ModelRetry(text)
        return output


@dataclass
class _CheckedToolset(WrapperToolset[Any]):
    enforcer: Enforcer

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        found = {}
        for name, tool in (await super().get_tools(ctx)).items():
            if tool.tool_def.kind == "external":
                raise unguardable(f"the external tool {name!r}")
            metadata = (tool.tool_def.metadata or {}) | {"capneg": True}
            found[name] = replace(tool, tool_def=replace(tool.tool_def, metadata=metadata))
        return found

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        function = _function_schema(tool)
        whole = function and function.single_arg_name
        described = _describe(tool.tool_def)._replace(marks=partial(_marks, function))
        if text := await self.enforcer.refusal(
            described, lambda: tool_args[whole] if whole else tool_args
        ):
            raise ToolFailed(text)
        return await super().call_tool(name, tool_args, ctx, tool)


def _is_checked(definition: ToolDefinition) -> bool:
    """False for what another capability puts in front of the tools, such as a search of them."""
    return "capneg" in (definition.metadata or {})


def _describe(definition: ToolDefinition) -> LocalTool:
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
