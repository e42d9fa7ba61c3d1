"""An A2A agent that exchanges its caller's grant for the tools of its one skill."""

from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from files import call
from starlette.applications import Starlette

import capneg

# Policy cuts this down to what the skill may use.
WISH = {"want": {"tools": ["*"], "scope": {"read": ["/**"], "write": ["/**"]}}}


class Reviewer(AgentExecutor):
    def __init__(self, agent: capneg.Agent) -> None:
        self._agent = agent
        self.tool_grant: capneg.Grant | None = None

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        # The gateway has checked the caller's grant and proof, and passes the token on.
        token = context.call_context.state["headers"]["capneg-grant"]
        self.tool_grant = grant = await self._agent.exchange(token, "files", WISH, skill="review")
        (url,) = grant.decision.agreed.endpoints
        text = await call(url, grant, "read_file", path=context.get_user_input())
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.add_artifact([new_text_part(text)])
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    def application(self) -> Starlette:
        card = AgentCard(
            name="Reviewer",
            supported_interfaces=[
                AgentInterface(
                    url="http://127.0.0.1/", protocol_binding="JSONRPC", protocol_version="1.0"
                )
            ],
            capabilities=AgentCapabilities(),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="review", name="Review a file")],
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        return Starlette(
            routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/")
        )
