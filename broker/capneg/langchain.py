"""LangChain and LangGraph: `tools(grant)` for a grant's tools, `GrantMiddleware` for one's own."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any, Unpack

from capneg._frameworks import needs_extra

with needs_extra("langchain"):
    from langchain.agents import create_agent
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
    from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool, ToolException
    from langchain_core.tools import tool as as_base_tool
    from langchain_core.tracers.context import register_configure_hook
    from langchain_core.utils.function_calling import convert_to_openai_function
    from langgraph.prebuilt import ToolNode
    from pydantic import ValidationError

from capneg._blocking import SyncGuard
from capneg._client import Guard
from capneg._frameworks.arguments import Marks, marks_of, public_name
from capneg._frameworks.enforcer import Enforcer, Held, LocalTool, Options, unguardable
from capneg._frameworks.remote import RemoteTool, ToolError, ToolFactory
from capneg_schemas.errors import Denied, InvalidInput

__all__ = ["GrantMiddleware", "tools"]


@as_base_tool("capneg_denied")
def _denied() -> None:
    """Never offered to a model. The graph ends a run on a result from a `return_direct` tool, so
    the denial of such a tool is given as this one's result."""


def _as_tool(remote: RemoteTool) -> BaseTool:
    return _Remote(
        name=remote.name,
        description=remote.description,
        args_schema=remote.schema,
        handle_tool_error=True,
        remote=remote,
    )


class _Remote(BaseTool):
    """`StructuredTool` would take arguments named `config` or `run_manager` for its own."""

    remote: RemoteTool

    def _to_args_and_kwargs(self, tool_input: Any, _id: Any) -> tuple[Any, dict[str, Any]]:
        return (self._parse_input(tool_input, None),), {}

    def _run(self, arguments: dict[str, Any]) -> str:
        try:
            return self.remote.call_sync(arguments)
        except ToolError as error:
            raise ToolException(str(error)) from error

    async def _arun(self, arguments: dict[str, Any]) -> str:
        try:
            return await self.remote.call(arguments)
        except ToolError as error:
            raise ToolException(str(error)) from error


tools = ToolFactory(_as_tool)


class GrantMiddleware(AgentMiddleware[Any, Any]):
    """Holds an agent's tools to a grant: that of `capneg.caller()`, unless one is given.

    A grant or a lease needs the `guard` of its provider. The middleware must come before any other
    that wraps tool calls: what it hands on checks whatever those put into it. They must change a
    call with `request.override`. A tool that they add is checked, but not hidden or narrowed.

    To give an agent two of these, subclass it: LangChain needs their names to differ.
    """

    tools = (_denied,)

    def __init__(
        self,
        grant: Held | None = None,
        guard: Guard | SyncGuard | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._enforcer = Enforcer(grant, guard, **options)

    @property
    def name(self) -> str:
        """An agent may have one for its caller and one for a lease, and their names must differ."""
        self._require_first()
        grant = self._enforcer.grant
        return super().name + (f"[{type(grant).__name__}]" if grant else "")

    def _require_first(self) -> None:
        """Earlier middleware could run a tool and never call this one. No hook is told of the
        list, so it is read from the call of `create_agent`, as that asks for `name`."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        building = next(
            (f for f in frames if f.f_code is inspect.unwrap(create_agent).__code__), None
        )
        for each in building.f_locals["middleware"] if building else ():
            if each is self:
                return
            if not isinstance(each, GrantMiddleware) and any(
                getattr(type(each), hook) is not getattr(AgentMiddleware, hook)
                for hook in ("wrap_tool_call", "awrap_tool_call")
            ):
                problem = f"list GrantMiddleware before {each.name}, which wraps tool calls"
                raise InvalidInput(problem, code="unguardable")

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """A LangGraph `ToolNode` that checks each call."""
        return ToolNode(
            tools,
            wrap_tool_call=self.wrap_tool_call,
            awrap_tool_call=self.awrap_tool_call,
            **options,
        )

    def granted(self, tools: Sequence[BaseTool | dict[str, Any]]) -> list[BaseTool]:
        """Those to bind to a model, with their schemas narrowed."""
        own = _checkable(tools)
        return _as_shown(own, self._enforcer.shown_sync([_describe(each) for each in own]))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        return handler(_offering(request, self.granted(request.tools)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        own = _checkable(request.tools)
        shown = await self._enforcer.shown([_describe(each) for each in own])
        return await handler(_offering(request, _as_shown(own, shown)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        if isinstance(request, _CheckedRequest):
            request.check.enforcers.append(self._enforcer)
            return handler(request)
        check = _Check(request, self._enforcer)
        with contextlib.suppress(_Unchecked), _setting(_due, check):
            result = handler(_CheckedRequest(**_fields_of(request), check=check))
        if check.stopped:
            return check.denial(self._enforcer.refusal_sync(check.stopped, _unreadable))
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        if isinstance(request, _CheckedRequest):
            request.check.enforcers.append(self._enforcer)
            return await handler(request)
        check = _Check(request, self._enforcer)
        with contextlib.suppress(_Unchecked), _setting(_due, check):
            result = await handler(_CheckedRequest(**_fields_of(request), check=check))
        if check.stopped:
            return check.denial(await self._enforcer.refusal(check.stopped, _unreadable))
        return result


class _Unchecked(Exception):
    pass


class _Check(BaseCallbackHandler):
    """Of one call, against each grant. As a callback, it stops a tool that starts without having
    passed it: later middleware may build a request of its own, or run another tool itself."""

    raise_error = run_inline = True

    def __init__(self, request: ToolCallRequest, enforcer: Enforcer) -> None:
        self.enforcers = [enforcer]
        self._request = request
        self.stopped: LocalTool | None = None
        # The graph runs the tool with this config, also in a thread that has lost the context.
        config, self._callbacks = request.runtime.config, BaseCallbackManager([])
        if isinstance(callbacks := config.get("callbacks"), BaseCallbackManager):
            config["callbacks"] = self._callbacks = callbacks.copy()
            self._callbacks.add_handler(self, inherit=False)

    def on_tool_start(self, serialized: dict[str, Any], *_: Any, **__: Any) -> None:
        if self not in _passed.get():
            self.stopped = LocalTool(serialized["name"], "", {"type": "object"})
            raise _Unchecked

    @contextlib.contextmanager
    def passed(self) -> Iterator[None]:
        # The tool may give that config to tools of its own, in threads that have no context.
        self._callbacks.remove_handler(self)
        try:
            with _setting(_due, None), _setting(_passed, (*_passed.get(), self)):
                yield
        finally:
            self._callbacks.add_handler(self, inherit=False)

    def denial(self, text: str | None) -> ToolMessage:
        request, call = self._request, self._request.tool_call
        denial = ToolMessage(text or "", name=call["name"], tool_call_id=call["id"], status="error")
        is_direct = request.tool and request.tool.return_direct
        if is_direct and any(each is _denied for each in request.runtime.tools):
            denial.name, denial.response_metadata = _denied.name, {"tool": call["name"]}
        return denial


_passed: ContextVar[tuple[_Check, ...]] = ContextVar("capneg.passed", default=())
_due: ContextVar[_Check | None] = ContextVar("capneg.due", default=None)
register_configure_hook(_due, inheritable=False)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    earlier = variable.set(value)
    try:
        yield
    finally:
        variable.reset(earlier)


def _unreadable() -> object:
    problem = "later middleware ran the tool past the check: it must use request.override"
    raise Denied(problem, code="unguardable")


class _CheckedModelRequest(ModelRequest[Any]):
    """Refuses a hosted tool that later middleware adds."""

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        _checkable(overrides.get("tools") or ())
        return super().override(**overrides)


@dataclass
class _CheckedRequest(ToolCallRequest):
    """Its tool makes the check, and so sees the final arguments. `override` keeps the class, so
    a tool that later middleware puts in is checked too."""

    check: _Check

    def __post_init__(self) -> None:
        if self.tool:
            own = _unchecked(self.tool)
            # A copy, so that later middleware finds the tool's own fields and methods.
            checking = _copy_as(_checking_class(type(own)), own)
            vars(checking)["_capneg"] = self.check, own, checking
            object.__setattr__(self, "tool", checking)


@lru_cache(256)
def _checking_class(base: Any) -> type:
    def invoke(self: BaseTool, call: Any, config: Any = None, **options: Any) -> Any:
        check, tool = vars(self)["_capneg"][0], _unchecked(self)
        for each in check.enforcers:
            if text := each.refusal_sync(_describe(tool), partial(_final_arguments, tool, call)):
                return check.denial(text)
        with check.passed():
            return tool.invoke(call, config, **options)

    async def ainvoke(self: BaseTool, call: Any, config: Any = None, **options: Any) -> Any:
        check, tool = vars(self)["_capneg"][0], _unchecked(self)
        for each in check.enforcers:
            if text := await each.refusal(_describe(tool), partial(_final_arguments, tool, call)):
                return check.denial(text)
        with check.passed():
            return await tool.ainvoke(call, config, **options)

    members = {"invoke": invoke, "ainvoke": ainvoke, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _unchecked(tool: BaseTool) -> BaseTool:
    """What a checking tool stands for. A copy of one may differ, and so stands for itself."""
    _, own, checking = vars(tool).get("_capneg", (None, tool, tool))
    return own if tool is checking else _copy_as(type(own), tool)


def _copy_as(cls: type, tool: BaseTool) -> BaseTool:
    made = tool.model_copy()
    vars(made).pop("_capneg", None)
    object.__setattr__(made, "__class__", cls)
    return made


def _final_arguments(tool: BaseTool, call: dict[str, Any]) -> dict[str, Any]:
    """As the tool will parse them, less those that the graph injects."""
    declared = getattr(tool.get_input_schema(), "model_fields", {})
    shown = getattr(tool.tool_call_schema, "model_fields", declared)
    injected = {*tool._injected_args_keys, *(declared.keys() - shown.keys())}
    # A validator may change its input in place, and the tool is yet to parse it.
    given = {k: each if k in injected else copy.deepcopy(each) for k, each in call["args"].items()}
    try:
        parsed = dict(tool._parse_input(given, call["id"]))  # type: ignore[arg-type]
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise InvalidInput("; ".join(faults)) from None
    return {public_name(k, shown.get(k)): each for k, each in parsed.items() if k not in injected}


def _describe(tool: BaseTool) -> LocalTool:
    schema = convert_to_openai_function(tool)["parameters"]
    return LocalTool(tool.name, tool.description, schema, partial(_marks, tool))


def _marks(tool: BaseTool) -> Marks:
    model = isinstance(tool.tool_call_schema, type) and tool.tool_call_schema
    return marks_of(getattr(tool, "func", None) or getattr(tool, "coroutine", None), model)


def _checkable(tools: Sequence[Any]) -> list[BaseTool]:
    for each in tools:
        if isinstance(each, dict):
            raise unguardable(f"the model provider's tool {each.get('name') or each.get('type')!r}")
    own = (each for each in tools if each is not _denied)
    return [each if isinstance(each, BaseTool) else as_base_tool(each) for each in own]


def _as_shown(own: Sequence[BaseTool], shown: Sequence[LocalTool | None]) -> list[BaseTool]:
    return [
        tool
        if each[:3] == _describe(tool)[:3]
        else tool.model_copy(update={"description": each.description, "args_schema": each.schema})
        for tool, each in zip(own, shown, strict=True)
        if each
    ]


def _offering(request: ModelRequest[Any], tools: list[BaseTool]) -> ModelRequest[Any]:
    # Some models match a result to its call by name.
    messages = [
        each.model_copy(update={"name": each.response_metadata.get("tool")})
        if each.name == _denied.name
        else each
        for each in request.messages
    ]
    return _CheckedModelRequest(**_fields_of(request)).override(tools=tools, messages=messages)


def _fields_of(request: ModelRequest[Any] | ToolCallRequest) -> dict[str, Any]:
    return {each.name: getattr(request, each.name) for each in fields(request)}
