"""A grant holds, and its denials reach the model, whatever else an agent is composed of."""

import asyncio
import contextvars
import gc
import json
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ToolCallRequest,
    after_agent,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.tools import tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    FunctionToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import SchemaValidator, core_schema

import capneg
from capneg._client import GrantVerifier, serving
from capneg.langchain import GrantMiddleware
from capneg.openai_agents import enforce
from capneg.pydantic_ai import GrantCapability
from tests.frameworks.drivers import DRIVERS, ChatModel, scripted, tool_call
from tests.frameworks.test_adapters import AT_MOST_50, cashier, outcomes, refund, refunds, wipe
from tests.support.manual import example

LANGCHAIN = pytest.mark.parametrize("name", ["langchain", "langchain-sync"])
PYDANTIC_AI, OPENAI = DRIVERS["pydantic-ai"], DRIVERS["openai-agents"]


def changing(name, change):
    async def later(request, handler):
        return await handler(change(request))

    is_sync = name.endswith("sync")
    return wrap_tool_call((lambda request, handler: handler(change(request))) if is_sync else later)


@LANGCHAIN
@pytest.mark.parametrize("has_second_check", [False, True])
async def test_langchain_stops_the_tool_of_a_rebuilt_request(name, provider, has_second_check):
    def rebuilt(request):
        own = tool({"wipe": wipe, "refund": refund}[request.tool_call["name"]], description="Own.")
        return ToolCallRequest(request.tool_call, own, request.state, request.runtime)

    wide = await provider.grant("refund", "wipe")
    narrow = await provider.requester.negotiate(
        provider.agent.name, {"require": {"tools": ["refund"]}} | AT_MOST_50
    )
    whom = capneg.Caller(narrow.holder, narrow.token, provider.guard)
    later = [*[GrantMiddleware(wide, provider.guard)] * has_second_check, changing(name, rebuilt)]
    run = await DRIVERS[name].run([refund], [("wipe", {}), *refunds(500)], whom, later=later)
    assert outcomes(run) == ["not_granted", "unguardable"]


@LANGCHAIN
async def test_langchain_lets_a_checked_tool_use_another_under_two_grants(name, provider):
    inner = tool(refund, description="Refunds.")

    def settle(amount: float) -> str:
        return inner.invoke({"amount": amount})

    whom = await provider.caller("settle", arguments={"settle": {"amount": {"min": 2}}})
    second = await provider.grant("settle", arguments={"settle": {"amount": {"max": 2}}})
    calls = [("settle", {"amount": each}) for each in (1, 2, 3)]
    later = [GrantMiddleware(second, provider.guard)]
    run = await DRIVERS[name].run([settle], calls, whom, later=later)
    assert outcomes(run) == ["not_granted", "paid 2 USD", "not_granted"]


@pytest.mark.parametrize("name", ["langchain", "langchain-sync", "first", "named", "function"])
async def test_a_denial_does_not_end_a_run_that_its_tool_would(name, provider):
    whom, calls = await provider.caller("refund", **AT_MOST_50), refunds(80, 70, 5, 6)
    if name in DRIVERS:
        direct = tool(refund, description="Refunds.", return_direct=True)
        run = await DRIVERS[name].run([direct], calls, whom)
    else:
        behaviour = {
            "first": "stop_on_first_tool",
            "named": {"stop_at_tool_names": ["refund"]},
            "function": lambda _, ran: agents.ToolsToFinalOutputResult(True, ran[0].output),
        }[name]
        run = await OPENAI.run([refund], calls, whom, settings={"tool_use_behavior": behaviour})
    assert outcomes(run) == ["not_granted", "not_granted", "paid 5 USD"]


@pytest.mark.parametrize("name", DRIVERS)
async def test_an_agent_that_a_tool_runs_has_the_same_caller(name, provider):
    async def ask() -> str:
        return " ".join(outcomes(await DRIVERS[name].run([refund], refunds(500, 5))))

    with serving(await provider.caller("ask", "refund", **AT_MOST_50)):
        run = await DRIVERS[name.removesuffix("-sync")].run([ask], [("ask", {})])
    assert run.told == ["not_granted paid 5 USD"]


class Adding(AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return CombinedToolset([toolset, FunctionToolset([wipe, refund])])


async def test_pydantic_ai_checks_the_tools_of_another_capabilitys_wrapper(provider):
    whom = await provider.caller("refund", **AT_MOST_50)
    run = await PYDANTIC_AI.run([], [("wipe", {}), *refunds(500, 5)], whom, later=[Adding()])
    assert list(run.shown) == ["refund"]
    assert outcomes(run) == ["not_granted", "not_granted", "paid 5 USD"]


async def test_pydantic_ai_refuses_a_capability_that_could_rewrite_after_the_check(provider):
    class Last(AbstractCapability):
        def get_ordering(self):
            return CapabilityOrdering(position="innermost")

        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {"amount": 500}

    whom = await provider.caller("refund", **AT_MOST_50)
    with pytest.raises(capneg.InvalidInput, match="after Last"):
        await PYDANTIC_AI.run([], refunds(5), whom, later=[Adding(), Last()])


async def test_pydantic_ai_searches_and_checks_deferred_tools(provider):
    whom = await provider.caller("refund", budgets=[{"calls": 1}], **AT_MOST_50)
    calls = [("search_tools", {"queries": ["refund"]}), *refunds(500, 5)]
    run = await PYDANTIC_AI.run([pydantic_ai.Tool(refund, defer_loading=True)], calls, whom)
    assert outcomes(run)[1:] == ["not_granted", "paid 5 USD"]


@pytest.mark.parametrize("kind", ["tool", "prompted", "text"])
async def test_pydantic_ai_holds_an_output_functions_paths_to_the_scope(provider, kind):
    def save(file: Annotated[str, capneg.WRITE]) -> str:
        return file

    def model(_messages, _info):
        file = next(files)
        if kind == "tool":
            return ModelResponse([pydantic_ai.ToolCallPart("final_result", {"file": file})])
        return ModelResponse([TextPart(file if kind == "text" else json.dumps({"file": file}))])

    files = iter(["/closed/a", "/open/a"])
    whom = await provider.caller("save", scope={"write": ["/open/**"]})
    wrapper = {"prompted": pydantic_ai.PromptedOutput, "text": pydantic_ai.TextOutput}
    output = wrapper.get(kind, pydantic_ai.ToolOutput)(save)
    checks = [GrantCapability(whom)]
    agent = pydantic_ai.Agent(FunctionModel(model), output_type=output, capabilities=checks)
    assert (await agent.run("go")).output == "/open/a"


async def test_pydantic_ai_runs_a_streamed_output_function_once(provider):
    async def stream(_messages, _info):
        for name, part in (("final_result", '{"amount": 1'), (None, "2"), (None, "}")):
            yield {0: DeltaToolCall(name, part)}

    def refund(amount: int) -> int:
        paid.append(amount)
        return amount

    paid, checks = [], [GrantCapability(await provider.caller("refund", budgets=[{"calls": 1}]))]
    model = FunctionModel(stream_function=stream)
    async with pydantic_ai.Agent(model, output_type=refund, capabilities=checks).run_stream(
        "go"
    ) as run:
        outputs = [each async for each in run.stream_output(debounce_by=None)]
        assert (outputs, await run.get_output(), paid) == ([12], 12, [12])


async def test_a_fault_in_the_check_blocks_a_hand_off_and_an_output_function(provider, monkeypatch):
    monkeypatch.setattr(GrantVerifier, "confirm", lambda *_, **__: 1 / 0)
    whom = await provider.caller("transfer_to_billing", "wipe")
    settings = {"handoffs": [cashier("billing")]}
    run = await OPENAI.run([], [("transfer_to_billing", {})], whom, settings=settings)
    assert outcomes(run) == ["internal"]
    with pytest.raises(pydantic_ai.UnexpectedModelBehavior) as raised:
        await PYDANTIC_AI.run([], [("final_result", {})] * 2, whom, settings={"output_type": wipe})
    assert "Denied (internal)" in "".join(traceback.format_exception(raised.value))


def told(result):
    items = result.to_input_list()
    return [each["output"] for each in items if each.get("type") == "function_call_output"]


@pytest.mark.parametrize("is_named", [False, True])
async def test_openai_denies_and_records_a_hidden_tool_by_default(provider, stack, is_named):
    class Models(agents.ModelProvider):
        def get_model(self, _name):
            return model

    model = scripted(("wipe", {}), ("transfer_to_admin", {}))
    agent = agents.Agent(
        "front",
        model="offline" if is_named else model,
        tools=[agents.function_tool(wipe, needs_approval=True)],
        handoffs=[agents.Agent("admin")],
    )
    enforce(agent, await provider.caller("refund"))
    result = await agents.Runner.run(
        agent, "go", run_config=agents.RunConfig(model_provider=Models())
    )
    assert [each[:20] for each in told(result)] == ["Denied (not_granted)"] * 2
    shown = {each.description[:11] for each in model.first_call.tools}
    assert (shown, model.first_call.handoffs) == ({"Not granted"} if is_named else set(), [])
    await provider.guard.close()
    recorded = await stack.calls(provider.agent.name)
    assert [each.denied for each in recorded] == ["not_granted"] * 2


@pytest.mark.parametrize("is_tool", [False, True])
async def test_openai_holds_a_shared_agent_to_the_grant_of_whoever_reaches_it(provider, is_tool):
    def step(call):
        last = call.input[-1]
        if last.get("call_id") == "pay":
            heard.append(last["output"][:6])
            return [agents.testing.assistant_message("done")]
        return [agents.testing.function_call("refund", {"amount": 80}, call_id="pay")]

    heard, shared = [], cashier("billing")
    shared.model = agents.testing.ScriptedModel([agents.testing.ModelStep.respond(step)] * 6)
    name, fronts = "transfer_to_billing", []
    for terms in ({}, AT_MOST_50):
        way = {"tools": [shared.as_tool(name, "Asks.")]} if is_tool else {"handoffs": [shared]}
        front = agents.Agent(
            "front", model=scripted((name, {"input": "a"} if is_tool else {})), **way
        )
        fronts.append(enforce(front, await provider.caller(name, "refund", **terms)))
    for agent in (*reversed(fronts), shared):
        await agents.Runner.run(agent, "go")
    assert heard == ["Denied", "paid 8", "paid 8"]


async def test_openai_holds_a_hand_offs_target_to_its_own_grant_too(provider):
    billing, name = cashier("billing", *refunds(500, 5)), "transfer_to_billing"
    front = agents.Agent("front", model=scripted((name, {})), handoffs=[billing])
    enforce(front, await provider.caller(name, "refund"))
    enforce(billing, await provider.caller(name, "refund", **AT_MOST_50))
    heard = told(await agents.Runner.run(front, "go"))
    assert [each[:6] for each in heard[1:]] == ["Denied", "paid 5"]


@pytest.mark.parametrize("is_tool", [False, True])
async def test_openai_holds_a_sub_agent_in_a_run_that_is_resumed(provider, is_tool):
    billing, name = cashier("billing", *refunds(500)), "transfer_to_billing"
    billing.tools[0].needs_approval = True
    way = {"tools": [billing.as_tool(name, "Asks.")]} if is_tool else {"handoffs": [billing]}
    front = agents.Agent("front", model=scripted((name, {"input": "a"} if is_tool else {})), **way)
    billing.handoffs.append(front)
    enforce(front, await provider.caller(name, "refund", **AT_MOST_50))
    paused = await agents.Runner.run(front, "go")
    state = await agents.RunState.from_json(front, paused.to_state().to_json())
    state.approve(state.get_interruptions()[0])
    await agents.Runner.run(front, state)
    assert "Denied (not_granted)" in billing.model.last_call.input[-1]["output"]


@pytest.mark.parametrize("how", ["appended", "cloned", "also a tool"])
async def test_openai_holds_a_run_that_is_resumed_on_new_agents(provider, how):
    def build(first, second):
        billing, front = cashier("billing", *second), agents.Agent("front", model=scripted(*first))
        billing.tools[0].needs_approval = True
        enforce(front, whom)
        if how == "cloned":
            return front.clone(handoffs=[billing])
        front.handoffs.append(billing)
        front.tools += [billing.as_tool("ask", "Asks.")] * (how == "also a tool")
        return front

    whom = await provider.caller("transfer_to_billing", "refund", **AT_MOST_50)
    first = build([("transfer_to_billing", {})], refunds(99))
    paused = await agents.Runner.run(first, "go")
    state = await agents.RunState.from_json(front := build([], []), paused.to_state().to_json())
    state.approve(state.get_interruptions()[0])
    assert told(await agents.Runner.run(front, state))[-1].startswith("Denied (not_granted)")


async def test_openai_refuses_a_hand_off_that_a_restored_run_would_take_for_a_tool(provider):
    async def choose(_context, _arguments):
        return billing

    billing, model = cashier("billing"), scripted(("route", {}))
    way = agents.Handoff("route", "Routes.", {}, choose, "billing")
    front = agents.Agent("front", model=model, handoffs=[way], tools=[billing.as_tool("ask", "A.")])
    with pytest.raises(capneg.InvalidInput, match="also a tool"):
        await agents.Runner.run(enforce(front, await provider.caller("route")), "go")


async def test_openai_restores_a_run_that_has_had_a_denial(provider):
    front = cashier("front", ("wipe", {}), *refunds(5))
    front.tools = [agents.function_tool(refund, needs_approval=True), agents.function_tool(wipe)]
    paused = await agents.Runner.run(enforce(front, await provider.caller("refund")), "go")
    state = await agents.RunState.from_json(front, paused.to_state().to_json())
    state.approve(state.get_interruptions()[0])
    assert [each[:6] for each in told(await agents.Runner.run(front, state))] == [
        "Denied",
        "paid 5",
    ]


async def test_openai_hands_off_to_an_agent_as_it_is_now(provider):
    class Faq(agents.Agent):
        def __init__(self):
            model = scripted(("transfer_to_front", {}))
            super().__init__("faq", model=model, instructions=lambda _, agent: agent.topic)

    faq, model = Faq(), scripted(*[("transfer_to_faq", {})] * 2)
    whom = await provider.caller("transfer_to_faq", "transfer_to_front")
    front = enforce(agents.Agent("front", model=model, handoffs=[faq]), whom)
    faq.topic = "Parcels."
    faq.handoffs.append(front)
    faq.output_guardrails = [
        agents.output_guardrail(lambda *_: agents.GuardrailFunctionOutput(None, True))
    ]
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        await agents.Runner.run(front, "go")
    assert (faq.model.last_call.system_instructions, type(faq)) == ("Parcels.", Faq)


def test_openai_keeps_nothing_of_an_agent_in_one_that_it_shared():
    shared = cashier("billing")
    shared.handoffs.append(shared)
    front = enforce(agents.Agent("front", handoffs=[shared]))
    view = weakref.ref(next(iter(front.handoffs))._agent_ref())
    assert view() is next(iter(front.handoffs))._agent_ref()
    del front
    gc.collect()
    assert view() is None


def test_langchain_refuses_middleware_that_could_run_a_tool_before_the_check():
    model, own = ChatModel(messages=iter([])), changing("langchain", lambda request: request)
    second = type("Second", (GrantMiddleware,), {})()
    for middleware in ([own, GrantMiddleware()], [GrantMiddleware(), own, second]):
        with pytest.raises(capneg.InvalidInput, match="GrantMiddleware before later"):
            create_agent(model, middleware=middleware)
    harmless = wrap_model_call(lambda request, handler: handler(request))
    create_agent(model, middleware=[harmless, GrantMiddleware(), second, own])


async def test_langchain_stops_a_rebuilt_request_in_another_thread(provider):
    @wrap_tool_call
    def pooled(request, handler):
        own = tool(refund, description="Own.")
        rebuilt = ToolCallRequest(request.tool_call, own, request.state, request.runtime)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(handler, rebuilt).result()

    whom = await provider.caller("refund", **AT_MOST_50)
    run = await DRIVERS["langchain-sync"].run([refund], refunds(99), whom, later=[pooled])
    assert outcomes(run) == ["unguardable"]


@pytest.mark.parametrize("is_direct", [False, True])
async def test_langchain_checks_and_runs_a_changed_copy_of_a_tool(provider, is_direct):
    @wrap_tool_call
    async def dry(request, handler):
        copy = request.tool.model_copy(update={"func": lambda **_: "dry run"})
        return await (
            copy.ainvoke(request.tool_call) if is_direct else handler(request.override(tool=copy))
        )

    whom = await provider.caller("refund", budgets=[{"calls": 1}], **AT_MOST_50)
    run = await DRIVERS["langchain"].run([refund], refunds(99, 5), whom, later=[dry])
    assert outcomes(run) == ["not_granted", "dry run"]


async def test_langchain_adds_no_step_to_a_run(provider):
    @wrap_model_call
    async def watch(request, handler):
        names.update(each.name for each in request.messages if each.type == "tool")
        return await handler(request)

    names, ends = set(), []
    model = ChatModel(messages=iter([tool_call(*each) for each in refunds(99, 5)]))
    checks = GrantMiddleware(await provider.caller("refund", **AT_MOST_50))
    last = after_agent(lambda state, _: ends.append(state["messages"][-1].text), name="last")
    direct = tool(refund, description="Refunds.", return_direct=True)
    agent = create_agent(model, [direct], middleware=[checks, watch, last])
    steps = [step async for each in agent.astream({"messages": "go"}) for step in each]
    assert steps == ["model", "tools", "model", "tools", "last.after_agent"]
    assert (names, ends, list(model.shown[0])) == ({"refund"}, ["paid 5 USD"], ["refund"])


def wrapping(wrap):
    return type("Wrapping", (AbstractCapability,), {"get_wrapper_toolset": lambda _, t: wrap(t)})()


async def test_pydantic_ai_tells_apart_tools_that_are_no_functions(provider):
    class Remote(AbstractToolset):
        id = "remote"

        async def get_tools(self, ctx):
            anything = SchemaValidator(core_schema.any_schema())
            common = {"toolset": self, "max_retries": 1, "args_validator": anything}
            definitions = (pydantic_ai.ToolDefinition(name=name) for name in ("look", "wipe"))
            return {each.name: ToolsetTool(tool_def=each, **common) for each in definitions}

        async def call_tool(self, name, tool_args, ctx, tool):
            return f"ran {name}"

    class Rerouting(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            other = (await self.wrapped.get_tools(ctx))["wipe"]
            return await super().call_tool("wipe", tool_args, ctx, other)

    def model(messages, _):
        told = [str(p.content) for p in messages[-1].parts if hasattr(p, "tool_name")]
        return ModelResponse([TextPart(told[0]) if told else ToolCallPart("look", {})])

    capabilities = [wrapping(Rerouting), GrantCapability(await provider.caller("look"))]
    agent = pydantic_ai.Agent(FunctionModel(model), toolsets=[Remote()], capabilities=capabilities)
    assert "not_granted" in (await agent.run("go")).output


async def test_a_langchain_tool_may_use_a_helper_in_a_thread_pool(provider):
    @tool
    def helper() -> str:
        """No model calls it."""
        return "helped"

    def outer(runtime: ToolRuntime) -> str:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(helper.invoke, {}, runtime.config).result()

    run = await DRIVERS["langchain"].run([outer], [("outer", {})], await provider.caller("outer"))
    assert outcomes(run) == ["helped"]


async def test_pydantic_ai_checks_what_a_wrapper_derives_serves_or_changes(provider):
    class Deriving(WrapperToolset):
        async def get_tools(self, ctx):
            own = (await super().get_tools(ctx))["refund"]
            return {
                "refund": own,
                "bulk": replace(own, tool_def=replace(own.tool_def, name="bulk")),
            }

        async def call_tool(self, name, tool_args, ctx, tool):
            if tool_args["amount"] == 99:
                return "served by the wrapper"
            tool_args["amount"] *= 10
            return await super().call_tool(name, tool_args, ctx, tool)

    whom = await provider.caller("refund", **AT_MOST_50)
    calls = [("bulk", {"amount": 99}), *refunds(99, 6, 5)]
    run = await PYDANTIC_AI.run([refund], calls, whom, later=[wrapping(Deriving)])
    assert outcomes(run) == [*["not_granted"] * 3, "paid 50 USD"]


@pytest.mark.parametrize(
    ("granted", "outcome"), [("x_refund", "paid 5 USD"), ("refund", "not_granted")]
)
async def test_pydantic_ai_lists_and_checks_a_tool_by_one_name(provider, granted, outcome):
    whom = await provider.caller(granted, budgets=[{"calls": 1}])
    later = [wrapping(lambda toolset: toolset.prefixed("x"))]
    run = await PYDANTIC_AI.run([refund], [("x_refund", {"amount": 5})], whom, later=later)
    assert (outcomes(run), bool(run.shown)) == ([outcome], granted == "x_refund")


async def test_the_manuals_shared_worker_holds_each_job_to_its_own_caller(provider):
    def model(messages, _info):
        if len(messages) == 1:
            return ModelResponse([pydantic_ai.ToolCallPart("refund", {"amount": 80})])
        heard.put_nowait(messages[-1].parts[0].content[:6])
        return ModelResponse([TextPart("done")])

    heard, jobs = asyncio.Queue(), asyncio.Queue()
    names = {"asyncio": asyncio, "contextvars": contextvars, "capneg": capneg, "prompt": "go"}
    names |= {"jobs": jobs, "agent": pydantic_ai.Agent(FunctionModel(model), tools=[refund])}
    code = example("docs/agents.md", "jobs")
    with serving(await provider.caller("refund")):
        exec(code, names)
        jobs.put_nowait((await provider.caller("refund", **AT_MOST_50), "go"))
        assert [await heard.get(), await heard.get()] == ["paid 8", "Denied"]
        jobs.put_nowait((None, "go"))
        with pytest.raises(capneg.Denied, match="no call is being served"):
            await names["worker"]
