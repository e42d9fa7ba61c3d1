"""An agent made with the official SDK, which notes every call that reaches it."""

import asyncio
import contextlib
import json

from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard
from google.protobuf.json_format import ParseDict
from starlette.responses import Response
from starlette.routing import request_response

from capneg._gateway import Listener

ANY_PORT = ("127.0.0.1", 0)


def skill(name):
    return {"id": name, "name": name, "description": name, "tags": [name]}


class Echo(AgentExecutor):
    """Says the text back. On "ask" it waits for more. On "hold" it works until released, and on
    "count" it streams numbers until then."""

    def __init__(self):
        self.release = asyncio.Event()
        self.cancelled = []

    async def execute(self, context, event_queue):
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        text = context.get_user_input()
        if text == "ask":
            await updater.requires_input()
            return
        await updater.start_work()
        if text == "hold":
            await self.release.wait()
        if text == "count":
            await self._count(updater)
            return
        await updater.add_artifact([new_text_part(f"echo: {text}")])
        await updater.complete()

    async def _count(self, updater):
        self.counted = 0
        while not self.release.is_set():
            parts = [new_text_part(str(self.counted))]
            await updater.add_artifact(parts, artifact_id="count", append=self.counted > 0)
            self.counted += 1
            await asyncio.sleep(0.05)
        await updater.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class SdkAgent:
    """`answer`, if set, replies to callers in the SDK's place, and `own_answer` to the proxy.

    `key` is the X-Key that it insists on.
    """

    def __init__(self, versions=("1.0", "0.3"), tenant="", hidden_skills=(), key=None, **card):
        self._listener = Listener(ANY_PORT)
        self.url = self._listener.url
        self.echo = Echo()
        self.received, self.card_requests, self.open_calls = [], 0, 0
        self.answer, self.own_answer, self.key = None, None, key
        self.webhooks = InMemoryPushNotificationConfigStore()
        interface = {"url": f"{self.url}/rpc", "protocolBinding": "JSONRPC", "tenant": tenant}
        self.card = {
            "name": "Echo",
            "description": f"Lives at {self.url}/home",
            "version": "2.1",
            "documentationUrl": f"{self.url}/docs",
            "supportedInterfaces": [
                *(interface | {"protocolVersion": version} for version in versions),
                {"url": f"{self.url}/v1", "protocolBinding": "HTTP+JSON", "protocolVersion": "1.0"},
            ],
            "capabilities": {
                "streaming": True,
                "pushNotifications": True,
                "extendedAgentCard": True,
                "extensions": [{"uri": "urn:pay"}, {"uri": "urn:trace"}],
            },
            "defaultInputModes": ["text", "application/json", "image/*"],
            "defaultOutputModes": ["text/plain", "image/png"],
            "skills": [skill("read"), skill("refund")],
        } | card
        self._hidden = list(map(skill, hidden_skills))
        self._running = contextlib.AsyncExitStack()

    async def start(self):
        """On the same port each time."""
        listener = self._listener or Listener(("127.0.0.1", int(self.url.rpartition(":")[2])))
        self._listener = None
        card = ParseDict(self.card, AgentCard())
        extended = self.card | {"skills": self.card["skills"] + self._hidden}
        handler = DefaultRequestHandler(
            self.echo,
            InMemoryTaskStore(),
            card,
            push_config_store=self.webhooks,
            extended_agent_card=ParseDict(extended, AgentCard()),
        )
        routes = create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/rpc", None, True)
        self._routes = {route.path: route.endpoint for route in routes}
        self._running.push_async_callback(handler.aclose)
        await self._running.enter_async_context(listener.serving(request_response(self._handle)))

    async def stop(self):
        self.echo.release.set()
        await self._running.aclose()

    async def _handle(self, request):
        if self.key != request.headers.get("x-key"):
            return Response(status_code=401)
        if request.url.path not in self._routes:
            return Response(status_code=404)
        if request.method == "GET":
            self.card_requests += 1
            return await self._routes[request.url.path](request)
        body = json.loads(await request.body())
        # The proxy's own request for the extended card is no caller's.
        if body["id"] != 0 or "capneg-grant" in request.headers:
            self.received.append((request.headers, body))
            if self.answer:
                return self.answer(body)
        elif self.own_answer:
            return self.own_answer(body)
        response = await self._routes["/rpc"](request)

        async def counted(*connection):
            self.open_calls += 1
            try:
                await response(*connection)
            finally:
                self.open_calls -= 1

        return counted
