"""What a worker's and the archiver's NATS users can do to the operator's data, by a raw client."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin.account import forbid_rollups
from capneg_ops.stack.network import is_free
from capneg_schemas.credentials import ArchiverCredentials, WorkerCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Enrolment, Holds
from capneg_workers import AGENTS, CONFIG, INBOX, Registry, latest_values, stream_of
from tests.deployment.servers import HOST
from tests.support.nats_users import connected
from tests.support.processes import CAPNEG, background
from tests.support.stack import OPEN_POLICY
from tests.support.waiting import eventually, until, wait_for

POLICY_SUBJECT = f"$KV.{CONFIG}.policy"
PROTECTED = ("KV_capneg-config", "KV_capneg-agents", "KV_capneg-instances", "KV_capneg-access")
FORBIDDEN = [
    *(f"$KV.{CONFIG}.{key}" for key in ("policy", "holds", "keys", "key-history", "partitions")),
    *("$KV.capneg-agents.a", "$KV.capneg-instances.a.b", "$KV.capneg-access.operator.a"),
    *("capneg-store.v1.change.entry", "$JS.API.STREAM.CREATE.new", "$JS.API.STREAM.RESTORE.new"),
    *("$JS.API.STREAM.UPDATE.capneg-decisions", "$JS.API.DIRECT.GET.KV_capneg-status"),
    *("$JS.API.CONSUMER.CREATE.KV_capneg-access", "$JS.API.CONSUMER.CREATE.capneg-changes.a"),
    *("$JS.API.CONSUMER.DURABLE.CREATE.KV_capneg-access.a", "$JS.other.API.STREAM.CREATE.new"),
    *(
        f"$JS.API.STREAM.{call}.{stream}"
        for call in ("CREATE", "UPDATE", "DELETE", "PURGE", "MSG.DELETE")
        for stream in (*PROTECTED, "capneg-changes")
    ),
]


@pytest.fixture
def empty(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:1")
    site.nats(port)
    return site.stack


@pytest.fixture(params=[WorkerCredentials, ArchiverCredentials])
async def service(request, empty):
    name = request.param.__struct_config__.tag
    access = read_credentials(empty.folder / f"{name}.creds", request.param).store
    async with empty.store() as root, connected(access, f"{INBOX}.{name}") as bus:
        await forbid_rollups(root)
        yield root, bus


async def deliver(bus, stream, subject, to):
    """Have JetStream send the stream's oldest message on that subject to another subject."""
    config = {"durable_name": "test", "ack_policy": "explicit", "filter_subject": subject}
    request = json.dumps({"stream_name": stream, "config": config}).encode()
    await bus.request(f"$JS.API.CONSUMER.DURABLE.CREATE.{stream}.test", request, 5)
    await bus.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.test", b"1", to)

    async def is_delivered():
        reply = await bus.request(f"$JS.API.CONSUMER.INFO.{stream}.test", b"", 5)
        return json.loads(reply.data)["delivered"]["consumer_seq"]

    await until(is_delivered)


async def test_nats_refuses_each_direct_write_and_listening_to_others_replies(service):
    _, bus = service
    for subject in FORBIDDEN:
        await bus.publish(subject, b"{}")
        await bus.flush()
        assert f'publish to "{subject}"'.lower() in str(bus.last_error).lower()
    for subject in (f"{INBOX}.>", f"{INBOX}.*.*", f"{INBOX}.sync"):
        await bus.subscribe(subject)
        await eventually(lambda subject=subject: f'"{subject}"' in str(bus.last_error))


async def test_no_delivery_puts_an_earlier_policy_back_or_passes_for_an_enrolment(service, empty):
    root, bus = service
    for policy in (OPEN_POLICY, {"rules": [{"name": "nothing"}]}):
        await asyncio.to_thread(empty.set_policy, policy)
    in_force = (await Registry(root).policy()).digest
    await deliver(bus, stream_of(CONFIG), POLICY_SUBJECT, POLICY_SUBJECT)
    # A write of its own, which is refused, comes after that delivery.
    reply = await bus.request(f"$KV.{CONFIG}.epochs", b"", 5, headers={"Nats-Rollup": "all"})
    assert "rollup" in json.loads(reply.data)["error"]["description"]
    assert (await Registry(root).policy()).digest == in_force

    await bus.request("$KV.capneg-status.intruder", b"{}", 5)
    await deliver(bus, "KV_capneg-status", "$KV.capneg-status.intruder", f"$KV.{AGENTS}.intruder")
    assert await Registry(root).enrolment("intruder") is None
    assert await latest_values(root, AGENTS, Enrolment) == {}


async def test_a_reply_subject_can_damage_an_entry_but_that_never_passes_for_a_value(service):
    root, bus = service
    await bus.publish("$KV.capneg-status.any", b"", f"$KV.{CONFIG}.holds")
    await until(lambda: root.get(CONFIG, "holds"))
    with pytest.raises(InvalidInput, match="damaged"):
        await root.load(CONFIG, "holds", Holds)


@pytest.mark.environment
@pytest.mark.parametrize("may_seed", [False, True])
def test_a_worker_without_roots_credentials_seeds_if_nats_lets_it_and_else_waits(
    site, tmp_path, may_seed
):
    nats, redis, http = site.ports(3)
    site.set_up(f"nats://{HOST}:{nats}", f"redis://{HOST}:{redis}")
    site.nats(nats)
    site.redis(redis)
    (policy := tmp_path / "policy.json").write_text(json.dumps(OPEN_POLICY))
    found = read_credentials(site.stack.folder / "worker.creds", WorkerCredentials)
    wide = replace(found, store=site.stack.operator.store)
    write_json(creds := tmp_path / "alone.creds", wide if may_seed else found)
    worker = CAPNEG, "worker", "--creds", creds, "--policy", policy, "--http", f"{HOST}:{http}"
    with background(worker, log := tmp_path / "worker.log") as process:
        if not may_seed:
            wait_for(lambda: "not ready: waiting for" in log.read_text())
            assert is_free(HOST, http)
            site.stack.set_policy(OPEN_POLICY)
        wait_for(lambda: process.poll() is not None or not is_free(HOST, http))
        assert process.poll() is None, log.read_text()
        assert ("not ready" in log.read_text()) != may_seed
