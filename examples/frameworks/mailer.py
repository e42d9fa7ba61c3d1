"""A worker in the OpenAI Agents SDK. `send_email` is held to the grant of `notify`'s caller."""

import asyncio

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import capneg.openai_agents

set_tracing_disabled(True)


def offline_model(news: str) -> ScriptedModel:
    """It sends the news, and repeats what it was told."""
    send = function_call("send_email", {"to": "ada@customer.example", "body": news}, call_id="1")
    repeat = ModelStep.respond(lambda call: [assistant_message(call.input[-1]["output"])])
    return ScriptedModel([[send], repeat])


@function_tool
def send_email(to: str, body: str) -> str:
    """Send a message."""
    return f"Sent to {to}: {body}"


async def notify(news: str) -> str:
    """Tell the customer."""
    agent = Agent("mailer", model=offline_model(news), tools=[send_email])
    capneg.openai_agents.enforce(agent)
    return (await Runner.run(agent, news)).final_output


async def main() -> None:
    async with capneg.connect() as mailer:
        await mailer.serve([notify], descriptor={"tools": ["send_email"]})
        print("serving", flush=True)
        await asyncio.Event().wait()


asyncio.run(main())
