"""However large a provider makes its offers, they cost a worker little."""

from capneg import engine
from capneg_schemas.documents import Descriptor, Endpoint, Protocol, rank
from capneg_schemas.encoding import canonical
from capneg_workers.services.verdicts import narrowed
from capneg_workers.store.offers import ResolvedOffer
from tests.support.documents import needing, offering

COUNT = 500


def offer(**parts):
    return Descriptor(agent="coder", **parts)


def test_long_lists_of_versions_are_read_once(monkeypatch):
    ranked = []
    monkeypatch.setattr("capneg.engine._protocols.rank", lambda v: ranked.append(v) or rank(v))
    first, second = (
        offer(protocols=(Protocol("p", tuple(map(str, range(start, start + COUNT)))),))
        for start in (0, COUNT - 2)
    )
    assert engine.meet(first, second).protocols == (Protocol("p", ("498", "499")),)
    assert 0 < len(ranked) < 10 * COUNT


def test_endpoints_are_not_compared_pair_by_pair():
    compared = []

    class Counted(Endpoint, frozen=True):
        __hash__ = None

        def __eq__(self, other):
            compared.append(other)
            return self.url == other.url

    standing, answer = (
        offer(endpoints=tuple(Counted(f"http://{n}.test") for n in range(start, start + COUNT)))
        for start in (0, COUNT - 1)
    )
    left = narrowed(ResolvedOffer(canonical(standing), standing), answer, None).descriptor
    assert [each.url for each in left.endpoints] == ["http://499.test"]
    assert len(compared) < 10 * COUNT


def test_ranges_that_would_multiply_without_end_have_nothing_in_common():
    def ranges(count):
        lows = (Protocol("p", min=f"1.{n}") for n in range(count))
        highs = (Protocol("p", max=f"2.{n}") for n in range(count))
        return offer(protocols=tuple(lows)), offer(protocols=tuple(highs))

    assert len(engine.meet(*ranges(30)).protocols) == 30 * 30
    assert engine.meet(*ranges(COUNT)) is None


async def test_an_offer_of_very_many_names_is_found_without_a_key_for_each(stack, planner, coder):
    redis, tools = stack.redis(), [f"{coder.name}-{n}" for n in range(1001)]
    try:
        await coder.advertise(offering(coder, *tools))
        assert redis.keys(f"*{coder.name}-*") == []
        found = await planner.find(needing(planner, tools[-1]))
        assert [each.provider for each in found] == [coder.name]
        assert not await planner.find(needing(planner, f"{coder.name}-none"))
    finally:
        # It would be a candidate in every later test.
        redis.delete("capneg:v1:offering:unindexed")
