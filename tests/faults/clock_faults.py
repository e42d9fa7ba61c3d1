"""One party's clock is set a minute wrong, and then right again."""

import contextlib
from functools import partial

import capneg
from tests.faults.clocks import MINUTE, STEP_SIGNALS
from tests.faults.rig import PROXIED
from tests.faults.trial import Fault
from tests.support.waiting import until


@contextlib.contextmanager
def workers_wrong_by(seconds, rig, ports):
    for port in ports:
        rig.process(port).send_signal(STEP_SIGNALS[seconds])
    try:
        yield
    finally:
        for port in ports:
            rig.process(port).send_signal(STEP_SIGNALS[-seconds])


async def skew_requesters(seconds, rig, load):
    with load.clocks["requester"].wrong_by(seconds):
        assert names_the_clock(await load.failure("clock_skew"))
        await load.hold()
    await load.resume()


async def skew_worker(seconds, rig, load):
    with workers_wrong_by(seconds, rig, [load.rng.choice(rig.workers)]):
        assert names_the_clock(await load.failure("clock_skew"))
        await load.hold()
    await load.resume()


async def skew_provider(seconds, rig, load):
    """Its guards cannot confirm the revocations, and their denials say why."""
    grant, clock = (await load.negotiate(is_probe=True)).grant, load.clocks["provider"]

    async def denial_names_the_clock():
        try:
            with clock.applied():
                load.guards["strict"].check(grant.token, caller=grant.holder, tool="read_file")
        except capneg.Denied as denial:
            return "clock" in str(denial)

    with clock.wrong_by(seconds):
        await until(denial_names_the_clock)
        await load.hold()
    await load.resume()


def names_the_clock(error):
    return error.code == "clock_skew" and "clock" in str(error)


def _or_is_absent(error):
    """The provider's own log names the clock, as its heartbeats are refused."""
    return names_the_clock(error) or error.code == "provider_absent"


CLOCK_FAULTS = [
    Fault(f"{name}-{way}", f"{whose} clock is a minute {way}", PROXIED, partial(skew, by), excuses)
    for name, whose, skew, excuses in (
        ("requester", "The requesters'", skew_requesters, names_the_clock),
        ("provider", "The provider's and its guards'", skew_provider, _or_is_absent),
        ("worker", "One worker's", skew_worker, names_the_clock),
    )
    for way, by in (("ahead", MINUTE), ("behind", -MINUTE))
]
