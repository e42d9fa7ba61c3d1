"""One party's clock is set a minute wrong, and then right again."""

import contextlib
from functools import partial
from urllib.error import HTTPError

import capneg
from tests.deployment.servers import HOST
from tests.faults.clocks import MINUTE, STEP_SIGNALS
from tests.faults.rig import PROXIED
from tests.faults.trial import Fault, no_error
from tests.support.stack import http_get
from tests.support.waiting import eventually, until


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
    """It stands aside, and the other takes its calls."""
    with workers_wrong_by(seconds, rig, [port := load.rng.choice(rig.workers)]):
        await eventually(lambda: not _is_ready(port))
        await load.hold()
    await load.resume()


def _is_ready(port):
    try:
        return bool(http_get(f"http://{HOST}:{port}/readyz"))
    except HTTPError as error:
        error.close()
        return False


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
    Fault(
        f"{name}-{way}",
        f"{whose} clock is a minute {way}",
        PROXIED,
        partial(skew, by),
        excuses,
        name,
    )
    for name, whose, skew, excuses in (
        ("requester", "The requesters'", skew_requesters, names_the_clock),
        ("provider", "The provider's and its guards'", skew_provider, _or_is_absent),
        ("worker", "One worker's", skew_worker, no_error),
    )
    for way, by in (("ahead", MINUTE), ("behind", -MINUTE))
]
