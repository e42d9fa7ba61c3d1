"""A worker that starts without Redis revokes at once, and negotiates when Redis is back."""

import asyncio

import pytest

import capneg
from capneg_ops.bench.servers import addresses, redis_cluster
from tests.deployment.redis_groups import sentinel_group
from tests.deployment.servers import HOST, REDIS, agree, stop
from tests.recovery.deployment import Deployment
from tests.support.documents import needing
from tests.support.guards import denial, verdict
from tests.support.waiting import eventually, wait_for

pytestmark = pytest.mark.environment


def single(site):
    (port,) = site.ports(1)
    site.redis(port, "requirepass secret")
    return (f"redis://:secret@{HOST}:{port}",)


@pytest.mark.parametrize("group", [single, sentinel_group, redis_cluster])
async def test_it_serves_all_but_negotiations_until_redis_is_back(site, group):
    deployment = Deployment(site, group(site)[0])
    servers = {port: each for port, each in site.processes.items() if each.args[0] == str(REDIS)}
    first = deployment.add_worker()
    async with site.pair() as (planner, coder):
        grant = await agree(planner, coder)
        for process in (site.processes[first], *reversed(servers.values())):
            await asyncio.to_thread(stop, process)
        worker = await asyncio.to_thread(deployment.add_worker)

        guard = await coder.guard()
        assert verdict(guard, grant) == "allowed"
        await planner.revoke(grant)
        await denial(guard, grant)
        with pytest.raises(capneg.Unavailable) as refusal:
            await planner.negotiate(coder.name, needing(planner), timeout=3)
        assert refusal.value.code == "redis_unavailable"
        await eventually(lambda: "cannot use Redis at redis" in deployment.log(worker))

        for port, process in servers.items():
            await asyncio.to_thread(site.start, port, *process.args)
        assert verdict(guard, await agree(planner, coder)) == "allowed"
    assert "Traceback" not in deployment.log(worker)


def test_the_log_names_a_wrong_password_or_address_and_shows_no_password(site):
    locked, absent = site.ports(2)
    site.redis(locked, "requirepass secret")
    deployment = Deployment(site)
    locked, absent = addresses([locked]), addresses([absent])
    for url, shown, cause in [
        (f"redis://:hid@{locked}", f"redis://{locked}", "invalid username-password"),
        (
            f"redis+cluster://:hid@{locked}",
            f"redis+cluster://{locked}",
            "invalid username-password",
        ),
        (f"redis://:hid@{absent}", f"redis://{absent}", "connecting to"),
        (
            f"redis+sentinel://:hid,den@{absent}/m?sentinel_password=hid",
            f"redis+sentinel://{absent}/m",
            "No master found",
        ),
    ]:
        worker = deployment.add_worker("--redis-url", url)
        wait_for(lambda worker=worker: "cannot use Redis at" in deployment.log(worker))
        stop(site.processes[worker])
        log = deployment.log(worker)
        assert f"cannot use Redis at {shown}: " in log
        assert cause in log
        assert "hid" not in log
        assert "redis.asyncio" not in log
