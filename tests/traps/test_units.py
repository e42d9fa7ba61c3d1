"""Fractions of a second, which Lua and the default buckets of a histogram both lose."""

from tests.support.documents import needing
from tests.support.stack import read_metrics
from tests.support.waiting import until
from tests.support.wire import wire_agent


async def test_a_wait_of_under_a_second_keeps_its_fraction(stack, coder):
    """A trap of Redis or redis-py: a script's result loses its fraction. capneg counts in whole
    microseconds."""
    (name,) = await stack.enrol("paced")
    async with wire_agent(stack.creds(name)) as paced:

        async def wait_of_the_second():
            queries = (paced.negotiation(coder.name, needing(paced), type="query") for _ in "ab")
            return [await paced.send(query) for query in queries][1].get("retry_after")

        assert 0 < await until(wait_of_the_second) < 1


async def test_a_histograms_buckets_suit_seconds(stack, planner, coder):
    """A trap of retries or telemetry: OpenTelemetry's default buckets start at 0, 5 and 10. capneg
    has its own, from a millisecond."""
    await planner.negotiate(coder.name, needing(planner))
    buckets = "capneg_time_to_agreement_seconds_bucket"
    samples = (key for url in stack.info["metrics_urls"] for key in read_metrics(url))
    bounds = sorted({float(key[-1]) for key in samples if key[0] == buckets})
    assert bounds[0] <= 0.001
    assert sum(bound < 1 for bound in bounds) >= 8
