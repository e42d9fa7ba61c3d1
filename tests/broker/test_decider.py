import asyncio
import threading

from capneg import engine
from capneg_schemas.documents import Capabilities, Descriptor, Request
from capneg_workers.decider import Decider

RULES = engine.Rules(None, engine.Party("planner", {}), engine.Party("coder", {}))
TOOLS = tuple(f"t{n}" for n in range(500))


async def test_costly_attempts_share_one_run_and_do_not_hold_up_a_cheap_one(monkeypatch):
    release, runs, judge = threading.Event(), [], engine.judge

    def held_judge(*inputs):
        runs.append(inputs)
        assert release.wait(30)
        return judge(*inputs)

    monkeypatch.setattr(engine, "judge", held_judge)
    decider, offer = Decider(), Descriptor("coder", tools=TOOLS)
    costly = Request("planner", want=Capabilities(tools=TOOLS))
    attempts = asyncio.gather(
        *(decider.decide("costly", costly, offer, RULES, 0) for _ in range(5))
    )
    cheap = await asyncio.create_task(decider.decide("cheap", Request("planner"), offer, RULES, 0))
    assert (cheap.decision.outcome, attempts.done()) == ("agreed", False)
    release.set()
    assert await attempts == [judge(costly, offer, RULES, 0)] * 5
    assert len(runs) == 1
