"""A server on the official SDK, with the tools, prompts and resources that the MCP conformance
suite calls by name. It serves Streamable HTTP on the loopback socket whose descriptor it is given.
"""

import asyncio
import sys

import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ToolsListChanged,
)

BYTES = "Y2FwbmVn"
IMAGE = {"type": "image", "data": BYTES, "mimeType": "image/png"}
SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "?"}}], "maxTokens": 9}
SAMPLING, ROOTS = {"method": "sampling/createMessage", "params": SAMPLE}, {"method": "roots/list"}
CHOICE, TITLED = {"type": "string", "enum": ["a", "b"]}, [{"const": "a", "title": "A"}]
DEFAULTS = {
    "name": {"type": "string", "default": "John Doe"},
    "age": {"type": "integer", "default": 30},
    "score": {"type": "number", "default": 95.5},
    "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
    "verified": {"type": "boolean", "default": True},
}
ENUMS = {
    "untitledSingle": CHOICE,
    "titledSingle": {"type": "string", "oneOf": TITLED},
    "legacyEnum": CHOICE | {"enumNames": ["A", "B"]},
    "untitledMulti": {"type": "array", "items": CHOICE},
    "titledMulti": {"type": "array", "items": {"anyOf": TITLED}},
}
bus = InMemorySubscriptionBus()


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "x"}}


def form(properties):
    return {"type": "object", "properties": properties}


def question(field):
    params = {"message": f"{field}?", "requestedSchema": form({field: {"type": "string"}})}
    return {"method": "elicitation/create", "params": params}


def giving(*content, **more):
    async def answer(_context, _params):
        return {"content": list(content)} | more

    return answer


def doing(step, times=1):
    async def answer(context, _params):
        for number in range(times):
            outcome = await step(context.session, number)
        return {"content": [text(str(outcome))]}

    return answer


def eliciting(properties):
    async def answer(context, _params):
        reply = await context.session.elicit_form("?", form(properties), context.request_id)
        return {"content": [text(reply.action)]}

    return answer


def needing(*rounds, signs=False):
    """It asks for each round's inputs in turn, and keeps its place in `requestState`."""

    async def answer(_context, params):
        states = [f"round-{number}" for number in range(len(rounds))]
        if signs and params.request_state not in (None, *states):
            raise MCPError(types.INVALID_PARAMS, "the state is not this server's")
        done = states.index(params.request_state) if params.request_state in states else 0
        done += rounds[done].keys() <= (params.input_responses or {}).keys()
        if done == len(rounds):
            return {"content": [text("state-ok")]}
        return {"inputRequests": rounds[done], "requestState": states[done]}

    return answer


async def logging(context, _params):
    for number in range(3):
        await context.session.send_log_message("info", number, None, context.request_id)
        await asyncio.sleep(0.05)
    return {"content": [text("logged")]}


async def sampling(context, _params):
    messages = [types.SamplingMessage.model_validate(each) for each in SAMPLE["messages"]]
    reply = await context.session.create_message(
        messages, max_tokens=9, related_request_id=context.request_id
    )
    return {"content": [text(reply.model)]}


async def by_capabilities(context, _params):
    declared = context.session.client_capabilities
    asked = {"sample": SAMPLING} if declared.sampling is not None else {}
    return {"inputRequests": asked or {"name": question("name")}}


async def missing_capability(_context, _params):
    raise MCPError(-32021, "it needs sampling", {"requiredCapabilities": {"sampling": {}}})


ASKING = "test_input_required_result"
NAME = {"user_name": question("name")}
TOOLS = {
    "test_simple_text": giving(text("hello")),
    "test_image_content": giving(IMAGE),
    "test_audio_content": giving({"type": "audio", "data": BYTES, "mimeType": "audio/wav"}),
    "test_embedded_resource": giving(embedded("test://embedded")),
    "test_multiple_content_types": giving(text("hello"), IMAGE, embedded("test://embedded")),
    "test_error_handling": giving(text("failed"), isError=True),
    "test_tool_with_logging": logging,
    "test_logging_tool": logging,
    "test_tool_with_progress": doing(lambda session, n: session.report_progress(50 * n, 100), 3),
    "test_sampling": sampling,
    "test_elicitation": eliciting({key: {"type": "string"} for key in ("username", "email")}),
    "test_elicitation_sep1034_defaults": eliciting(DEFAULTS),
    "test_elicitation_sep1330_enums": eliciting(ENUMS),
    "test_missing_capability": missing_capability,
    "test_streaming_elicitation": needing(NAME),
    "test_trigger_tool_change": doing(lambda *_: bus.publish(ToolsListChanged())),
    "test_trigger_prompt_change": doing(lambda *_: bus.publish(PromptsListChanged())),
    f"{ASKING}_elicitation": needing(NAME),
    f"{ASKING}_sampling": needing({"capital_question": SAMPLING}),
    f"{ASKING}_list_roots": needing({"client_roots": ROOTS}),
    f"{ASKING}_request_state": needing({"confirm": question("ok")}),
    f"{ASKING}_multiple_inputs": needing(NAME | {"greeting": SAMPLING, "client_roots": ROOTS}),
    f"{ASKING}_multi_round": needing({"step1": question("name")}, {"step2": question("color")}),
    f"{ASKING}_tampered_state": needing(NAME, signs=True),
    f"{ASKING}_capabilities": by_capabilities,
}
PROMPTS = {
    "test_simple_prompt": lambda _: text("hello"),
    "test_prompt_with_arguments": lambda given: text(" ".join(given.values())),
    "test_prompt_with_embedded_resource": lambda given: embedded(given["resourceUri"]),
    "test_prompt_with_image": lambda _: IMAGE,
    f"{ASKING}_prompt": lambda _: text("hello"),
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "hello"},
    "test://static-binary": {"mimeType": "image/png", "blob": BYTES},
}


async def call_tool(context, params):
    if params.name not in TOOLS:
        raise MCPError(types.INVALID_PARAMS, "no such tool")
    found = await TOOLS[params.name](context, params)
    kind = types.InputRequiredResult if "inputRequests" in found else types.CallToolResult
    return kind.model_validate(found)


async def get_prompt(_context, params):
    if params.name.startswith(ASKING) and not params.input_responses:
        asked = {"user_context": question("context")}
        return types.InputRequiredResult.model_validate({"inputRequests": asked})
    message = {"role": "user", "content": PROMPTS[params.name](params.arguments)}
    return types.GetPromptResult.model_validate({"messages": [message]})


async def read_resource(_context, params):
    uri = str(params.uri)
    content = {"text": uri} if uri.startswith("test://template/") else RESOURCES.get(uri)
    if content is None:
        raise MCPError(types.INVALID_PARAMS, "no such resource", {"uri": uri})
    return types.ReadResourceResult.model_validate({"contents": [{"uri": uri} | content]})


def always(kind, **members):
    async def handler(_context, _params):
        return kind.model_validate(members)

    return handler


def listed(names, **more):
    return [{"name": name, "description": name} | more for name in names]


server = Server(
    "conformant",
    version="1",
    on_list_tools=always(types.ListToolsResult, tools=listed(TOOLS, inputSchema=form({}))),
    on_call_tool=call_tool,
    on_list_prompts=always(types.ListPromptsResult, prompts=listed(PROMPTS)),
    on_get_prompt=get_prompt,
    on_list_resources=always(
        types.ListResourcesResult, resources=[listed([uri], uri=uri)[0] for uri in RESOURCES]
    ),
    on_list_resource_templates=always(
        types.ListResourceTemplatesResult,
        resourceTemplates=listed(["data"], uriTemplate="test://template/{id}/data"),
    ),
    on_read_resource=read_resource,
    on_subscribe_resource=always(types.EmptyResult),
    on_unsubscribe_resource=always(types.EmptyResult),
    on_set_logging_level=always(types.EmptyResult),
    on_completion=always(types.CompleteResult, completion={"values": []}),
    on_subscriptions_listen=ListenHandler(bus),
)

if __name__ == "__main__":
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="error")
