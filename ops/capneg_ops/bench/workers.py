"""How evenly four workers share the load, and what is projected from their costs."""

import secrets
from typing import Final

import httpx
from prometheus_client.parser import text_string_to_metric_families

from capneg_ops.bench import plain, workload
from capneg_ops.bench.actor import acting
from capneg_ops.bench.crowd import Crowd, names, setting_of
from capneg_ops.bench.load import for_each
from capneg_ops.bench.projection import AuditCap, Costs, project
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.stage import Stage, run, say, staged
from capneg_ops.bench.usage import Meter
from capneg_workers.store import DECISIONS
from capneg_workers.terms import METRICS_PATH

_WORKERS: Final = 4
_REQUESTERS: Final = 20
_MOST_SECONDS: Final = 300
_COPIES: Final = "copies"


def measure(effort: Effort) -> list[Row]:
    return run(_measure(200 if effort.quick else 20_000), _MOST_SECONDS)


async def _measure(count: int) -> list[Row]:
    planners = names("planner", _REQUESTERS)
    async with staged(workload.policy(), ["coder", *planners], workers=_WORKERS) as stage:
        await (await stage.connect("coder")).advertise(workload.descriptor("coder"))
        say(f"{count:,} negotiations through {_WORKERS} workers")
        async with acting(Crowd.start, *setting_of(stage)) as crowd:
            await crowd.call(Crowd.negotiate_mixed, planners, "coder", count // 10)
            before, meter = await _negotiations(stage), Meter(stage.pids)
            async with meter:
                await crowd.call(Crowd.negotiate_mixed, planners, "coder", count)
        after = await _negotiations(stage)
        audit = await stage.stream(DECISIONS)
        say("appends to one stream")
        append = await _append_micros(stage, audit.state.last_seq, count)

    shares = [100 * (late - early) / count for early, late in zip(before, after, strict=True)]
    used = meter.micros_each(count)
    nats, redis = used.pop("nats"), used.pop("redis")
    costs = Costs(sum(used.values()), redis, nats, append, audit.state.bytes / audit.state.messages)
    cap = AuditCap(audit.config.max_bytes or 0, audit.config.max_age or 0)
    share = Row(
        name=f"the least share of {_WORKERS} workers",
        unit="%",
        value=min(shares),
        baseline="an even one",
        baseline_value=100 / _WORKERS,
        target=Target("at least", 0.9),
        details={f"worker-{number}_percent": each for number, each in enumerate(shares, start=1)},
    )
    return [share, *project(costs, cap)]


async def _negotiations(stage: Stage) -> list[float]:
    """Each worker's own count."""
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        pages = [await http.get(url + METRICS_PATH) for url in stage.stack.worker_urls]
    return [
        sum(
            sample.value
            for family in text_string_to_metric_families(page.raise_for_status().text)
            for sample in family.samples
            if sample.name == "capneg_negotiations_total"
        )
        for page in pages
    ]


async def _append_micros(stage: Stage, sequence: int, count: int) -> float:
    """NATS's CPU time to store and acknowledge a copy of that audit record, with nothing else."""
    bus = await plain.connect(stage.user(_COPIES, [">"], [">"]))
    try:
        jetstream, meter = bus.jetstream(timeout=30), Meter({"nats": stage.pids["nats"]})
        record = await jetstream.get_msg(DECISIONS, sequence)
        await jetstream.add_stream(name=_COPIES, subjects=[f"{_COPIES}.>"], storage="file")

        async def append(_: int) -> None:
            headers = {"Nats-Msg-Id": secrets.token_hex(16)}
            subject = f"{_COPIES}.{record.subject}"
            await jetstream.publish(subject, record.data or b"", headers=headers)

        async with meter:
            await for_each(range(count), append)
    finally:
        await bus.close()
    return meter.micros_each(count)["nats"]
