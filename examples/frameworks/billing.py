"""A worker in pydantic-ai. Its model's `refund` is held to the grant of whoever calls `settle`."""

import asyncio
from collections import Counter

import pydantic_ai
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import capneg.pydantic_ai

pydantic_ai.BANNER_ENABLED = False  # The banner looks online for a newer version.
ledger: Counter[str] = Counter()


def offline_model(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    """It tries $80, and $50 if that is denied. Then it repeats all that it was told."""
    told = [str(p.content) for m in messages for p in m.parts if p.part_kind == "tool-return"]
    if not told or (len(told) == 1 and told[0].startswith("Denied")):
        return ModelResponse(
            [ToolCallPart("refund", {"order": "A-1", "amount": 50 if told else 80})]
        )
    return ModelResponse([TextPart("\n".join(told))])


def refund(order: str, amount: int) -> str:
    """Pay back that many dollars."""
    ledger[order] += amount
    return f"Refunded ${amount} for {order}."


def refunded(order: str) -> int:
    """The dollars that have been paid back."""
    return ledger[order]


async def settle(complaint: str) -> str:
    """Deal with a customer's complaint."""
    agent = pydantic_ai.Agent(FunctionModel(offline_model), tools=[refund])
    return (await agent.run(complaint, capabilities=[capneg.pydantic_ai.GrantCapability()])).output


async def main() -> None:
    async with capneg.connect() as billing:
        await billing.serve([settle, refunded], descriptor={"tools": ["refund"]})
        print("serving", flush=True)
        await asyncio.Event().wait()


asyncio.run(main())
