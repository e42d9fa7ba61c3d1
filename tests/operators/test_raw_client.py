"""A role holds for a client that does not go through the command."""

import contextlib
import json
import time

import msgspec
import nats
import pytest
from nats.aio.client import RawCredentials

from capneg_ops.admin.operator_credentials import signer_of
from capneg_ops.controller.relay import MOST_CONSUMERS
from capneg_ops.jetstream import on_stream, stream_names
from capneg_schemas.operators import Order, from_operator, to_operator
from capneg_workers import ACCESS, CONFIG, DECISIONS, FAILURE, REVOCATIONS, SWEEPERS, stream_of
from tests.support.documents import needing
from tests.support.operators import credentials_of
from tests.support.waiting import eventually

WATCHED = (stream_of(ACCESS), stream_of(CONFIG), DECISIONS, REVOCATIONS)
WRITES = {
    f"$KV.{CONFIG}.policy": {},
    f"$KV.{ACCESS}.operator.viewer": {},
    "capneg-store.v1.revocation.a.b": {},
    "$JS.API.STREAM.CREATE.capneg-new": {"name": "capneg-new"},
    f"$JS.API.STREAM.UPDATE.{DECISIONS}": {"name": DECISIONS, "max_msgs": 1},
    f"$JS.API.STREAM.PURGE.{DECISIONS}": {},
    f"$JS.API.STREAM.DELETE.{DECISIONS}": None,
    f"$JS.API.STREAM.MSG.DELETE.{stream_of(ACCESS)}": {"seq": 1},
    f"$JS.API.CONSUMER.DELETE.{REVOCATIONS}.{SWEEPERS}": None,
    f"$JS.API.CONSUMER.MSG.NEXT.{REVOCATIONS}.{SWEEPERS}": {"batch": 9, "max_bytes": 9999},
    f"$JS.ACK.{REVOCATIONS}.{SWEEPERS}.1.1.1.1.0": None,
    f"$JS.API.CONSUMER.DURABLE.CREATE.{DECISIONS}.kept": {"config": {"durable_name": "kept"}},
    f"$JS.API.CONSUMER.CREATE.{REVOCATIONS}.{SWEEPERS}": {"config": {"deliver_policy": "all"}},
    f"$JS.API.STREAM.SNAPSHOT.{DECISIONS}": {"deliver_subject": f"$KV.{CONFIG}.policy"}
    | {"chunk_size": 1024},
    "capneg-store.inbox.sync": DECISIONS,
}


class Raw:
    """nats-py, with the operator's NATS user."""

    def __init__(self, stack, name):
        self.credentials = credentials_of(stack, name)
        user = self.credentials.store.relayed.key
        self.prefix, self.inbox = from_operator(name, user), to_operator(name, user)
        self.errors = []

    async def __aenter__(self):
        async def note(error):
            self.errors.append(str(error))

        access = self.credentials.store
        text = f"BEGIN NATS USER JWT\n{access.jwt}\nBEGIN USER NKEY SEED\n{access.seed}\n"
        self.client = await nats.connect(
            access.url,
            user_credentials=RawCredentials(text),
            inbox_prefix=self.inbox,
            error_cb=note,
        )
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def ask(self, subject, body=None, headers=None):
        """The answer, or the code of the controller's refusal."""
        reply = await self.client.request(
            f"{self.prefix}.{subject}", encoded(body), 30, headers=headers
        )
        answer = json.loads(reply.data)
        return answer["attributes"]["code"] if FAILURE in (reply.headers or {}) else answer

    def order(self, action, arguments, **changed):
        issuer, signer = self.credentials.broker.issuer, signer_of(self.credentials)
        honest = signer.order(issuer, action, arguments).partition(b"\n")[2]
        order = msgspec.structs.replace(msgspec.json.decode(honest, type=Order), **changed)
        return signer.key.frame("order", order)


def encoded(body):
    return body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()


@contextlib.asynccontextmanager
async def unchanged(stack):
    async def state():
        streams = [await on_stream(store, "INFO", name) for name in WATCHED]
        queue = await store.jetstream.consumer_info(REVOCATIONS, SWEEPERS)
        ends = [(s["config"], s["state"]["messages"], s["state"]["last_seq"]) for s in streams]
        return await stream_names(store), ends, queue.config, queue.created

    async with stack.store() as store:
        before = await state()
        yield store
        assert await state() == before


@pytest.fixture
async def grant(planner, coder):
    return await planner.negotiate(coder.name, needing(planner))


@pytest.mark.parametrize("name", ["viewer", "admin"])
async def test_nats_lets_it_reach_only_the_controller(stack, name):
    async with unchanged(stack), Raw(stack, name) as raw:
        others = Raw(stack, "responder")
        subjects = [*WRITES, f"$JS.API.STREAM.INFO.{DECISIONS}", f"{others.prefix}.whoami"]
        for subject in subjects:
            await raw.client.publish(subject, encoded(WRITES.get(subject)), f"{raw.inbox}.a")
        heard = [">", "capneg-store.inbox.>", f"{others.inbox}.>", "capneg.v1.from-operator.>"]
        for subject in heard:
            await raw.client.subscribe(subject)
        await eventually(lambda: len(raw.errors) == len(subjects) + len(heard))
        assert all("permissions violation" in each for each in raw.errors)


@pytest.mark.parametrize("name", ["viewer", "responder", "admin"])
@pytest.mark.usefixtures("grant")
async def test_the_controller_relays_no_write(stack, name):
    async with unchanged(stack), Raw(stack, name) as raw:
        for subject, body in WRITES.items():
            assert await raw.ask(subject, body) == "forbidden", subject
        assert await raw.ask("$JS.API.STREAM.INFO.anothers") == "forbidden"


@pytest.mark.usefixtures("grant")
async def test_neither_a_reply_subject_nor_a_header_turns_a_read_into_a_write(stack):
    async with unchanged(stack), Raw(stack, "viewer") as raw, Raw(stack, "admin") as other:
        overheard = await other.client.subscribe(f"{other.inbox}.>")
        await other.client.flush()
        reading = {"config": {"deliver_policy": "all"}}
        own = (await raw.ask(f"$JS.API.CONSUMER.CREATE.{DECISIONS}", reading))["name"]
        reads = {
            f"$JS.API.STREAM.INFO.{DECISIONS}": None,
            f"$JS.API.CONSUMER.MSG.NEXT.{DECISIONS}.{own}": {"batch": 1, "max_bytes": 99999},
            "whoami": None,
        }
        for reply in (*WRITES, f"{other.inbox}.a", f"{raw.inbox}.>", f"{raw.inbox}x.a"):
            for subject, body in reads.items():
                await raw.client.publish(f"{raw.prefix}.{subject}", encoded(body), reply)
        headers = {"Nats-Rollup": "all", "KV-Operation": "PURGE", "Nats-Request-Info": "{}"}
        assert (await raw.ask(f"$JS.API.STREAM.INFO.{DECISIONS}", None, headers))["state"]
        info = await raw.ask(f"$JS.API.CONSUMER.INFO.{DECISIONS}.{own}")
        assert info["delivered"]["consumer_seq"] == 0
        await other.client.flush()
        assert overheard.delivered == 0
        await raw.ask(f"$JS.API.CONSUMER.DELETE.{DECISIONS}.{own}")


@pytest.mark.usefixtures("grant")
async def test_its_consumers_are_few_and_its_own_and_deliver_nowhere(stack):
    wanted = {"deliver_policy": "all", "deliver_subject": f"$KV.{CONFIG}.policy"}
    wanted |= {"durable_name": SWEEPERS, "name": SWEEPERS, "inactive_threshold": 10**18}
    create = f"$JS.API.CONSUMER.CREATE.{DECISIONS}", {"config": wanted}
    async with unchanged(stack), Raw(stack, "viewer") as raw, Raw(stack, "admin") as other:
        made = [await raw.ask(*create) for _ in range(MOST_CONSUMERS)]
        assert await raw.ask(*create) == "rate_limited"
        config, own = made[0]["config"], f"{DECISIONS}.{made[0]['name']}"
        assert not {"deliver_subject", "durable_name"} & config.keys()
        assert config["inactive_threshold"] == 30 * 10**9

        pull = {"batch": 1, "max_bytes": 99999}
        assert await other.ask(f"$JS.API.CONSUMER.MSG.NEXT.{own}", pull) == "forbidden"
        assert await other.ask(f"$JS.API.CONSUMER.DELETE.{own}") == "forbidden"
        endless = pull | {"expires": 10**18}
        assert await raw.ask(f"$JS.API.CONSUMER.MSG.NEXT.{own}", endless) == "invalid_input"
        inbox = await raw.client.subscribe(f"{raw.inbox}.pulled")
        subject = f"{raw.prefix}.$JS.API.CONSUMER.MSG.NEXT.{own}"
        await raw.client.publish(subject, encoded(pull), inbox.subject)
        assert (await inbox.next_msg(30)).metadata.stream == DECISIONS
        for each in made:
            assert (await raw.ask(f"$JS.API.CONSUMER.DELETE.{DECISIONS}.{each['name']}"))["success"]


async def test_an_order_must_be_within_the_role_signed_fresh_and_well_formed(stack, grant):
    revoke = "grant.revoke", {"grant_id": grant.id, "reason": "a test"}
    hold = {"agent": grant.holder, "provider": None, "reason": "a test"}
    async with unchanged(stack), Raw(stack, "viewer") as viewer, Raw(stack, "responder") as raw:
        signature, _, body = raw.order(*revoke).partition(b"\n")
        for order, code in (
            (viewer.order(*revoke), "forbidden"),
            (raw.order("operator.role", {"name": "responder", "role": "admin"}), "forbidden"),
            (viewer.order(*revoke, operator="responder"), "unauthenticated"),
            (viewer.order(*revoke, operator="root"), "unauthenticated"),
            (signature + b"\n" + body.replace(b"a test", b"a pest"), "unauthenticated"),
            (raw.order(*revoke, issuer="capneg:another"), "unauthenticated"),
            (raw.order(*revoke, time=int(time.time()) - 100), "expired"),
            (raw.order(*revoke, time=int(time.time()) + 100), "expired"),
            (raw.order("perform", {}), "invalid_input"),
            (raw.order("grant.revoke", {"grant_id": grant.id}), "invalid_input"),
            (raw.order("grant.revoke", revoke[1] | {"self": 1}), "invalid_input"),
            (raw.order("grant.revoke", revoke[1] | {"block": "yes"}), "invalid_input"),
            (raw.order("agent.hold", hold | {"provider": "*"}), "invalid_input"),
            (raw.order("agent.hold", hold | {"agent": None}), "invalid_input"),
            (raw.order("agent.hold", hold | {"reason": "x" * 999}), "invalid_input"),
            (raw.order("agent.hold", hold | {"reason": "\x1b[2K"}), "invalid_input"),
            (b"\n" + b"[" * 9999, "invalid_input"),
            (b"", "invalid_input"),
        ):
            assert await viewer.ask("order", order) == code, order[:300]


async def test_an_order_works_once(stack):
    async with Raw(stack, "responder") as raw:
        order = raw.order("agent.lift", {"agent": "nobody", "provider": None})
        assert [await raw.ask("order", order) for _ in range(2)] == ["not_found", "replayed"]
