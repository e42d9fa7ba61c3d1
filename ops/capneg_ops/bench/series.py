"""Rounds of one load, taken in turn with others so that a slow spell falls on all alike."""

from collections.abc import Awaitable, Callable, Mapping
from statistics import median

from capneg_ops.bench.load import Round, percentile
from capneg_ops.bench.usage import Meter


class Series:
    """Its rate and latencies are medians over the rounds. Its CPU times are over them all."""

    def __init__(self, pids: Mapping[str, int], play: Callable[[], Awaitable[Round]]) -> None:
        self._meter = Meter(pids)
        self._play = play
        self._rounds: list[Round] = []

    async def add_round(self) -> None:
        async with self._meter:
            self._rounds.append(await self._play())

    @property
    def count(self) -> int:
        return sum(len(each.latencies) for each in self._rounds)

    @property
    def failed(self) -> int:
        return sum(each.failed for each in self._rounds)

    @property
    def rate(self) -> float:
        return median(each.rate for each in self._rounds)

    def latency(self, rank: float) -> float:
        return median(percentile(each.latencies, rank) for each in self._rounds)

    def spread(self) -> dict[str, float]:
        rates = [each.rate for each in self._rounds]
        return {"slowest_round_per_s": min(rates), "fastest_round_per_s": max(rates)}

    def details(self, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}calls_count": self.count} | self._meter.details(self.count, prefix)


async def in_turn(rounds: int, *series: Series) -> tuple[Series, ...]:
    for _ in range(rounds):
        for each in series:
            await each.add_round()
    return series
