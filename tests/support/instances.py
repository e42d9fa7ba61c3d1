"""Instances that are admitted directly, with no token."""

import contextlib
import itertools
import time

from msgspec.structs import replace

import capneg
from capneg._files import write_json
from capneg_ops.admin import nats_auth
from capneg_ops.admin.control import controlling
from capneg_ops.admin.instances import admit_instance
from capneg_schemas.records import Enrolment
from capneg_schemas.signing import PrivateKey

_serial = itertools.count()


class Fleet:
    def __init__(self, control, folder, exits):
        self.control = control
        self._folder = folder
        self._exits = exits
        self._keys = {}

    async def agent(self, prefix):
        """One that has only instances."""
        name = f"{prefix}-fleet-{next(_serial)}"
        assert await self.control.registry.enrol(Enrolment(name, "", {}, "", int(time.time())))
        return name

    async def admit(self, agent, key=None, seed=None, *, seconds=600, **options):
        """Returns the file of its credentials."""
        key, seed = key or PrivateKey.generate(), seed or nats_auth.new_seed("user")
        options = {
            "trust": "cluster",
            "issuer": "https://cluster",
            "subject": f"sa:{agent}",
        } | options
        user, end = nats_auth.public_key(seed), int(time.time()) + seconds
        found = await admit_instance(
            self.control, agent, key.public.text, user, expires_at=end, **options
        )
        path = self._folder / f"{found.instance}.creds"
        write_json(path, replace(found, private_key=key.seed, bus=replace(found.bus, seed=seed)))
        self._keys[f"{agent}~{found.instance}"] = key, seed, path
        return path

    async def join(self, agent, **options):
        connection = capneg.connect(await self.admit(agent, **options), timeout=30)
        return await self._exits.enter_async_context(connection)

    async def renew(self, instance, **options):
        return await self.admit(instance.name, *self._keys[instance.address][:2], **options)

    def creds(self, instance):
        return self._keys[instance.address][2]


@contextlib.asynccontextmanager
async def fleet_of(stack, folder):
    async with controlling(stack.operator) as control, contextlib.AsyncExitStack() as exits:
        yield Fleet(control, folder, exits)
