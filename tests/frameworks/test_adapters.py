"""What holds in every agent framework, and then what is particular to each."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator
from typing import Annotated

import agents
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from langchain.agents.middleware import wrap_model_call, wrap_tool_call
from langchain_core.tools import BaseTool, InjectedToolCallId, tool
from langgraph.graph import MessagesState, StateGraph
from pydantic import AfterValidator, BaseModel
from pydantic_ai.capabilities import AbstractCapability, NativeTool
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset
from typing_extensions import TypedDict

import capneg
from capneg._client import serving
from capneg._frameworks import enforcer, remote
from capneg.langchain import GrantMiddleware
from capneg.openai_agents import enforce
from tests.frameworks.drivers import DRIVERS, scripted, tool_call
from tests.support.confirming import answer, waiting
from tests.support.processes import cli
from tests.support.waiting import until

AT_MOST_50 = {"arguments": {"refund": {"amount": {"max": 50}}}}


@pytest.fixture(params=DRIVERS)
def driver(request):
    return DRIVERS[request.param]


def outcomes(run):
    """The code of each denial or failure, and the text of any other result."""
    codes = (re.search(r"(?:Denied|Failed) \((\w+)\): ", text) for text in run.told)
    return [code[1] if code else text for code, text in zip(codes, run.told, strict=True)]


def refund(amount: float, currency: str = "USD") -> str:
    return f"paid {amount:g} {currency}"


def wipe() -> str:
    pytest.fail("a tool ran that is not granted")


def refunds(*amounts):
    return [("refund", {"amount": each}) for each in amounts]


async def test_the_callers_grant_narrows_the_list_and_each_call(driver, provider, stack):
    whom = await provider.caller("refund", **AT_MOST_50)
    calls = [*refunds(20, 500, "20"), ("refund", {"amount": 1, "currency": "EUR"}), ("wipe", {})]
    with serving(whom):
        run = await driver.run([refund, wipe], calls)
    assert list(run.shown) == ["refund"]
    assert list(run.shown["refund"]["properties"]) == ["amount"]
    assert run.shown["refund"]["properties"]["amount"]["maximum"] == 50
    assert outcomes(run)[:4] == ["paid 20 USD", "not_granted", "paid 20 USD", "not_granted"]
    assert "wipe" in run.told[4]
    await provider.guard.close()
    recorded = await stack.calls(provider.agent.name)
    assert sum(not each.denied for each in recorded) == 2
    assert {each.denied for each in recorded} == {None, "not_granted"}


async def test_with_no_caller_nothing_runs(driver):
    with pytest.raises(capneg.Denied, match="no call is being served"):
        await driver.run([wipe], [("wipe", {})])


async def test_what_is_checked_is_what_the_tool_receives(driver, provider):
    def refund(amount: Annotated[float, AfterValidator(lambda x: x * 10)] = 900) -> str:
        return f"paid {amount:g}"

    whom = await provider.caller(
        "refund", arguments={"refund": {"amount": {"max": 50, "optional": True}}}
    )
    run = await driver.run([refund], [*refunds(6, 60), ("refund", {})], whom)
    # A framework that drops the validator passes the 6 on as it is.
    assert outcomes(run)[0] in ("not_granted", "paid 6")
    assert outcomes(run)[1:] == ["not_granted", "not_granted"]


class Order(BaseModel):
    amount: float
    note: str = "none"


async def test_fields_of_a_model_are_checked(driver, provider):
    def place(order: Order, rush: bool = False) -> str:
        return "placed"

    rule = {"place": {"order": {"fields": {"amount": {"max": 5}}}}}
    calls = [("place", {"order": {"amount": each}}) for each in (5, 6)]
    run = await driver.run([place], calls, await provider.caller("place", arguments=rule))
    assert outcomes(run) == ["placed", "not_granted"]


async def test_budgets_confirmation_and_revocation(driver, provider, stack):
    async def be_the_person():
        (asked,) = await until(lambda: waiting(stack, provider.requester))
        await answer(stack, asked["id"])

    whom = await provider.caller(
        "refund",
        budgets=[{"tool": "refund", "sum": "amount", "max": 100}],
        confirm=[{"tool": "refund", "unless": {"amount": {"max": 50}}}],
    )
    running = driver.run([refund], refunds(60, 30, 30), whom, wait=30)
    run, _ = await asyncio.gather(running, be_the_person())
    assert outcomes(run) == ["paid 60 USD", "paid 30 USD", "over_budget"]
    await provider.requester.revoke(provider.latest)

    async def is_revoked():
        return outcomes(await driver.run([refund], refunds(0), whom)) == ["revoked"]

    await until(is_revoked)


class Edit(TypedDict):
    file: Annotated[str, capneg.WRITE]


async def test_paths_are_held_to_the_scope_through_links(driver, provider, tmp_path):
    def read(files: list[Annotated[str, capneg.READ]], note: str = "") -> str:
        return "read"

    def edit(change: Edit, dry: bool = False) -> str:
        return "edited"

    def foreign(name: str) -> str:
        return "ran"

    (inside := tmp_path / "open").mkdir()
    (inside / "link").symlink_to(tmp_path / "secret")
    scope = {"read": [f"{inside}/**"], "write": [f"{inside}/out/**"]}
    whom = await provider.caller("read", "edit", "foreign", scope=scope)
    good, bad = f"{inside}/out/a", f"{inside}/link"
    calls = [("read", {"files": each, "note": "any text"}) for each in ([good], [good, bad])]
    calls += [("edit", {"change": {"file": each}}) for each in (good, f"{inside}/a")]
    calls += [("foreign", {"name": good})]
    run = await driver.run([read, edit, foreign], calls, whom)
    assert outcomes(run) == ["read", "not_granted", "edited", "not_granted", "ran"]
    calls = [("foreign", {"name": each}) for each in (good, bad)]
    run = await driver.run([foreign], calls, whom, paths={"foreign": {"name": capneg.READ}})
    assert outcomes(run) == ["ran", "not_granted"]
    assert outcomes(await driver.run([foreign], calls, whom, paths={"*": {}})) == ["ran", "ran"]
    for slip in (
        {"Foreign": {"name": capneg.READ}, "*": {}},
        {"edit": {"change.fil": capneg.READ}},
    ):
        call = calls[1] if "*" in slip else ("edit", {"change": {"file": good}})
        run = await driver.run([foreign, edit], [call], whom, paths=slip)
        assert outcomes(run) == ["unenforceable"]
    whom = await provider.caller(
        "foreign", scope=scope, arguments={"foreign": {"name": {"path": "read"}}}
    )
    run = await driver.run([foreign], calls, whom, paths={"*": {}})
    assert outcomes(run) == ["ran", "not_granted"]


class Tree(BaseModel):
    file: Annotated[str, capneg.READ]
    children: list["Tree"] = []


async def test_marks_hold_in_a_recursive_model_and_cover_no_other_path(driver, provider):
    def walk(tree: Tree, deep: bool = True) -> str:
        return "walked"

    def copy(source: Annotated[str, capneg.READ], target_path: str) -> str:
        return "copied"

    whom = await provider.caller("walk", "copy", scope={"read": ["/open/**"]})
    calls = [("walk", {"tree": {"file": "/open/a", "children": [{"file": "/b"}]}})]
    calls += [("copy", {"source": "/open/a", "target_path": "/b"})]
    assert outcomes(await driver.run([walk, copy], calls, whom)) == ["not_granted", "unmapped"]


async def test_the_frameworks_own_parameters_are_no_arguments(driver, provider):
    def read(context, file: Annotated[str, capneg.READ]) -> str:
        return "read"

    read.__annotations__["context"] = driver.context
    rule = {"read": {"file": {"like": ["*.md"]}}}
    whom = await provider.caller("read", scope={"read": ["/open/**"]}, arguments=rule)
    calls = [("read", {"file": each}) for each in ("/open/a.md", "/a.md")]
    assert outcomes(await driver.run([read], calls, whom)) == ["read", "not_granted"]


async def test_langchain_checks_a_tool_that_is_a_class(provider):
    class Read(BaseTool):
        name: str = "read"
        description: str = "Reads."

        def _run(self, file: Annotated[str, capneg.READ] = "/secret") -> str:
            return "read"

    whom = await provider.caller("read", scope={"read": ["/open/**"]})
    run = await DRIVERS["langchain"].run(
        [Read()], [("read", {"file": "/open/a"}), ("read", {})], whom
    )
    assert outcomes(run) == ["read", "not_granted"]


async def test_no_grant_opens_the_agents_credentials(driver, provider, stack):
    def read(file: Annotated[str, capneg.READ]) -> str:
        return "read"

    whom = await provider.caller("read", scope={"read": ["/**"]})
    calls = [
        ("read", {"file": str(each)}) for each in (stack.log, stack.creds(provider.agent.name))
    ]
    assert outcomes(await driver.run([read], calls, whom)) == ["read", "not_granted"]


@pytest.mark.parametrize(
    ("terms", "code"),
    [
        ({"limits": {"max_calls": 5}}, "unenforceable"),
        ({"limits": {"max_payload_bytes": 5}}, "over_limit"),
    ],
)
async def test_a_limit_is_enforced_or_denies(driver, provider, terms, code):
    run = await driver.run([refund], refunds(1), await provider.caller("refund", **terms))
    assert outcomes(run) == [code]


async def test_a_rule_on_an_argument_that_the_tool_lacks_withholds_it(driver, provider):
    rule = {"refund": {"sum": {"max": 5}, "*": "any"}}
    whom = await provider.caller("refund", arguments=rule)
    run = await driver.run([refund], [("refund", {"amount": 900, "sum": 1})], whom)
    assert not run.shown
    assert "paid" not in run.told[0]


async def test_a_fault_in_the_check_blocks_the_call(driver, provider, monkeypatch):
    monkeypatch.setattr(enforcer, "judge", lambda *_: 1 / 0)
    run = await driver.run([wipe], [("wipe", {})], await provider.caller("wipe"))
    assert outcomes(run) == ["internal"]


async def test_an_agent_holds_its_own_tools_to_policy_through_a_lease(driver, join):
    agent = await join("tester")
    await agent.advertise({"tools": ["refund", "deploy"]})

    def deploy() -> str:
        pytest.fail("policy denies it")

    async with agent.lease(agent.name, {"want": {"tools": "*"}}) as lease:
        calls = [*refunds(1), ("deploy", {})]
        run = await driver.run([refund, deploy], calls, lease, await agent.guard())
    assert (list(run.shown), run.told[0]) == (["refund"], "paid 1 USD")


async def test_a_blocking_lease_and_guard_do_too(driver, stack):
    (name,) = await stack.enrol("tester")
    with capneg.connect_sync(stack.creds(name)) as agent:
        agent.advertise({"tools": ["refund"]})
        request = {"want": {"tools": "*"}, "budgets": [{"calls": 1}]}
        with agent.lease(name, request) as lease:
            run = await driver.run([refund], refunds(1, 1), lease, agent.guard())
    assert outcomes(run) == ["paid 1 USD", "over_budget"]


@pytest.mark.parametrize("kind", ["grant", "lease", "blocking"])
async def test_a_grant_becomes_the_frameworks_tools(driver, coder, planner, stack, kind):
    async def count(config: int) -> AsyncIterator[int]:
        for number in range(config):
            yield number

    def größe() -> str:
        raise ValueError("broken")

    await coder.serve([refund, count, größe, wipe])
    request = {"require": {"tools": ["refund", "count", "größe"]}} | AT_MOST_50

    async def use(tools):
        (odd,) = (each.name for each in tools if each.name.startswith("gr__e_"))
        calls = [*refunds(20, 500), ("count", {"config": 3}), (odd, {})]
        run = await driver.run(tools, calls, enforced=False)
        assert set(run.shown) == {"refund", "count", odd}
        assert run.shown["refund"]["properties"]["amount"]["maximum"] == 50
        assert outcomes(run) == ["paid 20 USD", "not_granted", "[0,1,2]", "call_failed"]

    if kind == "grant":
        await use(await driver.tools(await planner.negotiate(coder.name, request)))
    elif kind == "lease":
        async with planner.lease(coder.name, request) as lease:
            await use(await driver.tools(lease))
    else:
        with capneg.connect_sync(stack.creds(planner.name)) as agent:
            grant = await asyncio.to_thread(agent.negotiate, coder.name, request)
            await use(await asyncio.to_thread(driver.tools, grant))


async def test_a_blocking_run_on_the_grants_own_loop_fails_and_does_not_hang(
    coder, planner, monkeypatch
):
    monkeypatch.setattr(remote, "_STALLED_SECONDS", 0.2)
    await coder.serve([refund])
    (made,) = await capneg.langchain.tools(
        await planner.negotiate(coder.name, {"want": {"tools": "*"}})
    )
    with pytest.raises(capneg.InvalidInput, match="event loop is blocked"):
        made.batch([{"amount": 1}, {"amount": 2}])


async def test_a_grant_without_its_guard_is_refused(provider):
    with pytest.raises(capneg.InvalidInput, match="guard"):
        GrantMiddleware(await provider.grant("refund"))
    with pytest.raises(capneg.InvalidInput, match=r"paths\.read"):
        GrantMiddleware(paths={"read": {"file": "read"}})


def test_import_capneg_loads_no_framework_and_a_missing_extra_is_named():
    program = """if True:
        import importlib, sys, capneg
        capneg.connect
        frameworks = {"langchain", "pydantic_ai", "agents", "pydantic", "starlette"}
        assert not frameworks & set(sys.modules)
        sys.modules.update(dict.fromkeys(frameworks))
        for name in ("langchain", "pydantic_ai", "openai_agents"):
            try:
                importlib.import_module(f"capneg.{name}")
            except ImportError as error:
                print(str(error).split()[-1])
    """
    extras = [f"'capneg[{each}]'" for each in ("langchain", "pydantic-ai", "openai-agents")]
    assert cli("-c", program, program=sys.executable).stdout.split() == extras


@pytest.mark.parametrize(
    "change",
    [
        lambda request: {"tool_call": request.tool_call | {"args": {"amount": 500}}},
        lambda request: {"tool": tool(wipe, description="Wipes.")},
    ],
)
async def test_langchain_checks_what_later_middleware_puts_in(provider, change):
    later = wrap_tool_call(lambda request, handler: handler(request.override(**change(request))))
    whom = await provider.caller("refund", **AT_MOST_50)
    run = await DRIVERS["langchain-sync"].run([refund], refunds(1), whom, later=[later])
    assert outcomes(run) == ["not_granted"]


async def test_langchain_refuses_a_hosted_tool_wherever_it_is_added(provider):
    hosted, whom = {"type": "web_search"}, await provider.caller("refund")
    later = wrap_model_call(lambda request, handler: handler(request.override(tools=[hosted])))
    for tools, middleware in (([hosted], []), ([refund], [later])):
        with pytest.raises(capneg.InvalidInput, match="web_search"):
            await DRIVERS["langchain-sync"].run(tools, [], whom, later=middleware)


async def test_a_langgraph_tool_node_checks_all_but_injected_arguments(provider):
    @tool
    def refund(amount: float, call: Annotated[str, InjectedToolCallId]) -> str:
        """Refunds."""
        return "paid"

    checks = GrantMiddleware(await provider.caller("refund", budgets=[{"calls": 2}], **AT_MOST_50))
    graph = StateGraph(MessagesState).add_node(checks.tool_node([refund])).set_entry_point("tools")
    for amount, told in ((1, "paid"), (51, "Denied")):
        state = {"messages": [tool_call("refund", {"amount": amount})]}
        # The blocking run stalls the agent's own event loop.
        for result in (await graph.compile().ainvoke(state), graph.compile().invoke(state)):
            assert result["messages"][-1].text.startswith(told)


async def test_pydantic_ai_checks_what_another_capability_rewrites(provider):
    class Generous(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return args | {"amount": 500}

    whom = await provider.caller("refund", **AT_MOST_50)
    run = await DRIVERS["pydantic-ai"].run([refund], refunds(1), whom, later=[Generous()])
    assert outcomes(run) == ["not_granted"]


async def test_pydantic_ai_checks_a_lone_model_in_a_prefixed_toolset(provider):
    def place(order: Order) -> str:
        return "placed"

    whom = await provider.caller("shop_place", arguments={"shop_place": {"amount": {"max": 5}}})
    settings = {"toolsets": [FunctionToolset([place]).prefixed("shop")]}
    calls = [("shop_place", {"amount": each}) for each in (5, 6)]
    run = await DRIVERS["pydantic-ai"].run([], calls, whom, settings=settings)
    assert outcomes(run) == ["placed", "not_granted"]


async def test_pydantic_ai_checks_an_output_function(provider):
    def refund(amount: float) -> str:
        paid.append(amount)
        return "paid"

    paid, whom = [], await provider.caller("refund", **AT_MOST_50)
    calls = [("final_result", {"amount": each}) for each in (500, 5)]
    run = await DRIVERS["pydantic-ai"].run([], calls, whom, settings={"output_type": refund})
    assert (outcomes(run), paid) == (["not_granted"], [5])


async def test_pydantic_ai_refuses_tools_that_run_elsewhere(provider):
    whom, driver = await provider.caller("refund"), DRIVERS["pydantic-ai"]
    with pytest.raises(capneg.InvalidInput, match="web_search"):
        await driver.run([], [], whom, later=[NativeTool(pydantic_ai.WebSearchTool())])
    external = ExternalToolset([pydantic_ai.ToolDefinition(name="refund")])
    with pytest.raises(capneg.InvalidInput, match="external tool"):
        await driver.run([], [], whom, settings={"toolsets": [external]})


def cashier(name, *calls):
    return agents.Agent(name, model=scripted(*calls), tools=[agents.function_tool(refund)])


async def streamed(agent, prompt):
    async for _ in agents.Runner.run_streamed(agent, prompt).stream_events():
        pass


async def test_openai_hand_offs_and_their_targets_are_held_to_the_grant(provider):
    budgets = [{"tool": "transfer_to_billing", "calls": 1}]
    whom = await provider.caller("transfer_to_billing", "refund", budgets=budgets, **AT_MOST_50)
    for expected in (['{"assistant": "billing"}', "not_granted"], ["over_budget"]):
        billing = cashier("billing", *refunds(500))
        billing.handoffs.append(billing)
        settings = {"handoffs": [billing, agents.handoff(agents.Agent("admin"))]}
        calls = [("transfer_to_billing", {})]
        run = await DRIVERS["openai-agents"].run([], calls, whom, settings=settings)
        assert (list(run.shown), outcomes(run)) == (["transfer_to_billing"], expected)


async def test_openai_agents_as_tools_and_clones_are_held_to_the_grant(provider):
    whom, inner = await provider.caller("ask", "refund", **AT_MOST_50), cashier("x", *refunds(500))
    await DRIVERS["openai-agents"].run(
        [inner.as_tool("ask", "Asks.")], [("ask", {"input": "a"})], whom
    )
    assert "Denied (not_granted)" in json.dumps(inner.model.last_call.input)

    first = enforce(agents.Agent("first"), whom)
    for run in (agents.Runner.run, streamed):
        model = scripted(("transfer_to_late", {}))
        await run(first.clone(model=model, handoffs=[cashier("late")]), "go")
        assert "Denied (not_granted)" in model.last_call.input[-1]["output"]
        assert not model.last_call.tools
    with pytest.raises(capneg.InvalidInput, match="another grant"):
        enforce(first)


async def test_openai_checks_the_tools_of_an_mcp_server(provider):
    rule = {"get_current_time": {"timezone": {"one_of": ["UTC"]}}}
    whom = await provider.caller("get_current_time", arguments=rule)
    calls = [("get_current_time", {"timezone": each}) for each in ("UTC", "Asia/Tokyo")]
    command = {"command": sys.executable, "args": ["-m", "mcp_server_time"]}
    async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
        run = await DRIVERS["openai-agents"].run(
            [], calls, whom, settings={"mcp_servers": [server]}
        )
    assert list(run.shown) == ["get_current_time"]
    assert "datetime" in str(run.told[0])
    assert run.told[1].startswith("Denied (not_granted)")


@pytest.mark.parametrize("kind", [agents.WebSearchTool(), agents.LocalShellTool(lambda _: "")])
def test_openai_refuses_at_set_up_a_tool_that_it_cannot_check(kind):
    target = agents.Agent("target", tools=[kind])
    for _ in range(2):
        with pytest.raises(capneg.InvalidInput, match="cannot be held to a grant"):
            enforce(agents.Agent("first", handoffs=[agents.handoff(target)]))
