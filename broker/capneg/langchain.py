"""LangChain and LangGraph: `tools(grant)` for a grant's tools, `GrantMiddleware` for one's own."""

import contextlib
import copy
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import partial
from itertools import takewhile
from typing import Any, Final, Unpack

from capneg._frameworks import needs_extra

with needs_extra("langchain"):
    from langchain.agents.middleware import (
        AgentMiddleware,
        ModelRequest,
        ToolCallRequest,
        hook_config,
    )
    from langchain_core.callbacks import BaseCallbackHandler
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

_WOULD_END_RUN: Final = "capneg_return_direct"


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

    A grant or a lease needs the `guard` of its provider. The middleware may be anywhere in the
    list: what it hands on checks whatever later ones put into it, and no other tool can start.
    """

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
        grant = self._enforcer.grant
        return super().name + (f"[{type(grant).__name__}]" if grant else "")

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
        tripwire = _Tripwire.expecting(self._enforcer)
        with contextlib.suppress(_Unchecked), _watching(tripwire):
            result = handler(_CheckedRequest(**_fields_of(request), enforcer=self._enforcer))
        if stopped := tripwire.stopped:
            return _denial(request.tool_call, self._enforcer.refusal_sync(stopped, _unreadable))
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        tripwire = _Tripwire.expecting(self._enforcer)
        with contextlib.suppress(_Unchecked), _watching(tripwire):
            result = await handler(_CheckedRequest(**_fields_of(request), enforcer=self._enforcer))
        if stopped := tripwire.stopped:
            return _denial(request.tool_call, await self._enforcer.refusal(stopped, _unreadable))
        return result

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """A `return_direct` tool ends the run, but its denial is for the model."""
        results = takewhile(lambda each: each.type == "tool", reversed(state["messages"]))
        denials = [each for each in results if each.response_metadata.get(_WOULD_END_RUN)]
        # Only once, since other middleware may end the run before the model is called.
        unmarked = [each.model_copy(update={"response_metadata": {}}) for each in denials]
        return {"messages": unmarked, "jump_to": "model"} if denials else None

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return self.after_agent(state, runtime)


class _Unchecked(Exception):
    pass


class _Tripwire(BaseCallbackHandler):
    """Stops a tool as it starts, unless its call has passed each of the checks that are due.

    Later middleware may build a request of its own, with a tool that makes no check.
    """

    raise_error = run_inline = True

    def __init__(self, due: Sequence[Enforcer]) -> None:
        self.due = due
        self.stopped: LocalTool | None = None

    @classmethod
    def expecting(cls, enforcer: Enforcer) -> "_Tripwire":
        outer = _tripwire.get()
        return cls([*(outer.due if outer else ()), enforcer])

    @classmethod
    def past(cls, enforcer: Enforcer) -> "_Tripwire":
        return cls([each for each in cls.expecting(enforcer).due if each != enforcer])

    def on_tool_start(self, serialized: dict[str, Any], *_: Any, **__: Any) -> None:
        if self.due:
            self.stopped = LocalTool(serialized["name"], "", {"type": "object"})
            raise _Unchecked


_tripwire: ContextVar[_Tripwire | None] = ContextVar("capneg.tripwire", default=None)
register_configure_hook(_tripwire, inheritable=False)


@contextlib.contextmanager
def _watching(tripwire: _Tripwire) -> Iterator[None]:
    outer, earlier = _tripwire.get(), _tripwire.set(tripwire)
    try:
        yield
    finally:
        _tripwire.reset(earlier)
        if outer and outer.due and tripwire.stopped:
            outer.stopped = tripwire.stopped


def _unreadable() -> object:
    problem = (
        "later middleware ran the tool past the check: "
        "it must use request.override, or come before GrantMiddleware"
    )
    raise Denied(problem, code="unguardable")


def _denial(call: Any, text: str | None, *, is_direct: bool = False) -> ToolMessage:
    return ToolMessage(
        text or "",
        name=call["name"],
        tool_call_id=call["id"],
        status="error",
        response_metadata={_WOULD_END_RUN: True} if is_direct else {},
    )


class _CheckedModelRequest(ModelRequest[Any]):
    """Refuses a hosted tool that later middleware adds."""

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        _checkable(overrides.get("tools") or ())
        return super().override(**overrides)


@dataclass
class _CheckedRequest(ToolCallRequest):
    """Its tool makes the check, and so sees the final arguments. `override` keeps the class, so
    a tool that later middleware puts in is checked too."""

    enforcer: Enforcer

    def __post_init__(self) -> None:
        if self.tool and self.enforcer not in vars(self.tool).get("_enforcers", ()):
            object.__setattr__(self, "tool", _checking(self.tool, self.enforcer))


def _checking(tool: BaseTool, enforcer: Enforcer) -> BaseTool:
    def invoke(call: Any, config: Any = None, **options: Any) -> Any:
        if text := enforcer.refusal_sync(_describe(tool), partial(_final_arguments, tool, call)):
            return _denial(call, text, is_direct=tool.return_direct)
        with _watching(_Tripwire.past(enforcer)):
            return tool.invoke(call, config, **options)

    async def ainvoke(call: Any, config: Any = None, **options: Any) -> Any:
        if text := await enforcer.refusal(_describe(tool), partial(_final_arguments, tool, call)):
            return _denial(call, text, is_direct=tool.return_direct)
        with _watching(_Tripwire.past(enforcer)):
            return await tool.ainvoke(call, config, **options)

    # A copy, so that later middleware finds the tool's own class and fields.
    checking, enforcers = tool.model_copy(), (*vars(tool).get("_enforcers", ()), enforcer)
    vars(checking).update(invoke=invoke, ainvoke=ainvoke, _enforcers=enforcers)
    return checking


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
    return [each if isinstance(each, BaseTool) else as_base_tool(each) for each in tools]


def _as_shown(own: Sequence[BaseTool], shown: Sequence[LocalTool | None]) -> list[BaseTool]:
    return [
        tool
        if each[:3] == _describe(tool)[:3]
        else tool.model_copy(update={"description": each.description, "args_schema": each.schema})
        for tool, each in zip(own, shown, strict=True)
        if each
    ]


def _offering(request: ModelRequest[Any], tools: list[BaseTool]) -> ModelRequest[Any]:
    return _CheckedModelRequest(**_fields_of(request)).override(tools=tools)


def _fields_of(request: ModelRequest[Any] | ToolCallRequest) -> dict[str, Any]:
    names = (each.name for each in fields(request) if each.name != "enforcer")
    return {name: getattr(request, name) for name in names}
