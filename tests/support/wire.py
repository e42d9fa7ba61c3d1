"""An agent written from docs/protocol.md alone, which can also break the rules."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import json
import secrets
import time

import nats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from nats.aio.client import RawCredentials


def decode(text):
    return base64.urlsafe_b64decode(text + "==")


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def mac_keys(key, broker_key):
    """The keys for messages and for replies, made without libsodium."""
    own, theirs, p = key.public_key().public_bytes_raw(), decode(broker_key), 2**255 - 19
    secret = X25519PrivateKey.from_private_bytes(
        hashlib.sha512(key.private_bytes_raw()).digest()[:32]
    )
    y = int.from_bytes(theirs, "little") % 2**255
    peer = ((1 + y) * pow(1 - y, -1, p) % p).to_bytes(32, "little")
    shared = secret.exchange(X25519PublicKey.from_public_bytes(peer))
    both = hashlib.blake2b(shared + secret.public_key().public_bytes_raw() + peer).digest()
    return (
        hmac.digest(both[32:], b"capneg.v1.message\n" + own + theirs, "sha256"),
        hmac.digest(both[:32], b"capneg.v1.reply\n" + own + theirs, "sha256"),
    )


def with_mac(secret, message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return encode(hmac.digest(secret, body, "sha256")) + b"\n" + body


def now():
    return int(time.time() * 1000)


def publication(subject, payload=b"", reply=b"", headers=None):
    """The NATS command, with none of a client library's checks."""
    sizes = [len(payload)] if headers is None else [len(headers), len(headers + payload)]
    words = [b"PUB" if headers is None else b"HPUB", subject, reply, *(b"%d" % n for n in sizes)]
    return b" ".join(filter(None, words)) + b"\r\n" + (headers or b"") + payload + b"\r\n"


def write(connection, *commands):
    connection._transport.write(b"".join(commands))


def address_in(credentials):
    return "~".join(filter(None, (credentials["name"], credentials.get("instance"))))


class WireAgent:
    def __init__(self, credentials, connection, errors):
        self.name = credentials["name"]
        self.instance = credentials.get("instance")
        self.address = address_in(credentials)
        self.broker = credentials["broker"]
        self.key = Ed25519PrivateKey.from_private_bytes(decode(credentials["private_key"]))
        self.connection = connection
        self.errors = errors

    def message(self, kind, **fields):
        header = {"v": 1, "type": kind, "broker": self.broker["issuer"], "agent": self.name}
        times = {"nonce": secrets.token_urlsafe(16), "sent": now(), "deadline": now() + 5000}
        return header | ({"instance": self.instance} if self.instance else {}) | times | fields

    def negotiation(self, provider, request, **fields):
        once = {"key": secrets.token_urlsafe(16), "started": now()}
        return self.message("negotiate", provider=provider, request=request, **(once | fields))

    def one_of_each_kind(self, provider):
        """Well-formed messages, about a grant and a handshake that do not exist."""
        request, id_ = {"agent": self.name, "require": {"tools": ["read_file"]}}, "0" * 32
        standing = {"generation": 1, "replica": "a"}
        call = {"time": now(), "grant_id": id_, "caller": provider, "items": ["tool:read_file"]}
        steps = {"negotiate": {}, "query": {}, "bind": {"proposal": "x"}, "decline": {"reason": ""}}
        others = {
            "answer": {"id": id_, "descriptor": {"agent": self.name}},
            "approve": {"id": id_, "proposal": "x"},
            "refuse": {"id": id_, "reason": ""},
            "give_up": {},
            "advertise": standing | {"descriptor": {"agent": self.name}},
            "heartbeat": standing | {"digest": "x"},
            "withdraw": standing | {"digest": "x"},
            "find": {"request": request | {"require": {"tools": [self.name]}}, "limit": 1},
            "list_probed": {},
            "inspect": {"provider": provider},
            "record_probe": {"provider": provider, "verified": {}},
            "report_miss": {"grant_id": id_, "provider": provider, "item": "tool:read_file"},
            "revoke": {"grant_id": id_, "reason": ""},
            "follow": {"since": now()},
            "confirm": {"after": 0, "complete": False},
            "list_keys": {},
            "authorize": {"grant_id": id_, "key": id_, "started": now(), "tool": "read_file"},
            "list_budgets": {"grant_id": id_},
            "claim": {"holder": provider, "ids": [{"key": id_, "kind": "task"}]},
            "count_tasks": {"holder": provider},
            "look_up": {"keys": [id_]},
            "save_work": {"key": id_, "entry": None},
            "list_holders": {},
            "list_work": {"after": 0, "epoch": 0},
            "load": {"grant_id": id_},
            "check_grant": {"grant_id": id_},
            "report": {"key": secrets.token_urlsafe(16), "calls": [call], "lost": 0},
        }
        return [
            *(self.negotiation(provider, request, type=k, **more) for k, more in steps.items()),
            *(self.message(kind, **fields) for kind, fields in others.items()),
        ]

    def again(self, message):
        return message | {
            "nonce": secrets.token_urlsafe(16),
            "sent": now(),
            "deadline": now() + 5000,
        }

    def frame(self, message, key=None, purpose="message"):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        signature = (key or self.key).sign(f"capneg.v1.{purpose}\n".encode() + body)
        return encode(signature) + b"\n" + body

    def subject(self, kind="negotiate"):
        return f"capneg.v1.from.{self.address}.{kind}"

    async def send(self, message):
        reply = await self.send_frame(self.frame(message), message["type"])
        assert reply["nonce"] == message["nonce"]
        return reply

    async def send_frame(self, frame, kind="negotiate", **options):
        response = await self.connection.request(self.subject(kind), frame, 20, **options)
        signature, body = response.data.split(b"\n", 1)
        broker = Ed25519PublicKey.from_public_bytes(decode(self.broker["keys"][0]))
        broker.verify(decode(signature.decode()), b"capneg.v1.reply\n" + body)
        return json.loads(body)

    async def send_until_decided(self, message):
        async with asyncio.timeout(30):
            while (reply := await self.send(self.again(message))).get("error") == "unavailable":
                await asyncio.sleep(0.05)
        return reply


@contextlib.asynccontextmanager
async def nats_user(access, inbox):
    """Yields the connection, and the list that the server's complaints go to."""
    errors = []

    async def note(error):
        errors.append(str(error))

    text = f"BEGIN NATS USER JWT\n{access['jwt']}\nBEGIN USER NKEY SEED\n{access['seed']}\n"
    connection = await nats.connect(
        access["url"], user_credentials=RawCredentials(text), inbox_prefix=inbox, error_cb=note
    )
    try:
        yield connection, errors
    finally:
        await connection.close()


@contextlib.asynccontextmanager
async def wire_agent(path):
    credentials = json.loads(path.read_text())
    inbox = f"capneg.v1.to.{address_in(credentials)}.inbox"
    async with nats_user(credentials["bus"], inbox) as (connection, errors):
        yield WireAgent(credentials, connection, errors)
