"""Named operators, where the controller is a service of its own."""

import asyncio
import contextlib
import json

import pytest

from capneg._gateway import Listener
from capneg._readers import read_credentials
from capneg_ops.admin import orders
from capneg_ops.admin.changes import CHANGES, Change
from capneg_ops.admin.control import controlling
from capneg_ops.controller.serving import serving_controller
from capneg_schemas.credentials import ControllerCredentials, OperatorCredentials
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.operators import Operator
from tests.deployment.servers import HOST
from tests.support.operators import credentials_of, run_as


@pytest.fixture
def set_up(site):
    """Runs `setup --secrets` again."""
    (port,) = site.ports(1)

    def again():
        site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}", "--secrets", site.folder / "each")

    again()
    site.nats(port)
    return again


@contextlib.asynccontextmanager
async def controller(site):
    path = site.folder / "each" / "controller" / "controller.creds"
    listener = Listener((HOST, *site.ports(1)))
    async with serving_controller(read_credentials(path, ControllerCredentials), listener):
        yield


@pytest.mark.usefixtures("set_up")
def test_without_a_controller_only_root_works(site):
    site.stack.command("operator", "add", "ci", "--role", "viewer")
    error = run_as(site.stack, "ci", "agents", code=3)["error"]
    assert error["code"] == "controller_unavailable"
    assert "capneg controller" in error["message"]


async def test_the_dashboards_secrets_are_a_responders_and_a_removal_lasts(site, set_up):
    path = site.folder / "each" / "dashboard" / "operator.creds"
    first = read_credentials(path, OperatorCredentials)
    set_up()
    assert read_credentials(path, OperatorCredentials) == first
    assert site.stack.operator.store.seed not in path.read_text()
    async with controller(site), controlling(first) as control:
        assert control.operator == Operator("dashboard", "responder")
        with pytest.raises(Denied):
            await control.resume_budgets()

    site.stack.command("operator", "remove", "dashboard")
    async with controller(site):
        with pytest.raises(InvalidInput) as refused:
            async with controlling(first):
                pass
    assert refused.value.code == "unauthenticated"

    path.unlink()
    set_up()
    async with controller(site), controlling(read_credentials(path, OperatorCredentials)) as anew:
        assert anew.operator.role == "responder"


async def test_setup_gives_the_dashboard_what_a_rotation_made(site, set_up):
    path = site.folder / "each" / "dashboard" / "operator.creds"
    first = read_credentials(path, OperatorCredentials)
    async with controller(site):
        await asyncio.to_thread(site.stack.command, "operator", "rotate", "dashboard")
        await asyncio.to_thread(set_up)
        rotated = read_credentials(path, OperatorCredentials)
        assert rotated.named != first.named
        async with controlling(rotated) as control:
            assert control.operator == Operator("dashboard", "responder")


@pytest.mark.usefixtures("set_up")
async def test_a_long_change_with_a_large_result_is_made_once(site, monkeypatch):
    authors = []

    async def slow(control: object, size: int) -> str:
        authors.append(control.operator.name)
        await asyncio.sleep(4)
        return "é" * size

    monkeypatch.setitem(CHANGES, "slow", change := Change("slow", "admin", slow))
    monkeypatch.setattr(orders, "_SILENCE_SECONDS", 3)
    added = site.stack.command("operator", "add", "ann", "--role", "admin", "--json")
    assert json.loads(added.stdout)["role"] == "admin"
    async with (
        controller(site),
        controller(site),
        controlling(credentials_of(site.stack, "ann")) as control,
    ):
        assert await control.perform(change, {"size": 3_000_000}) == "é" * 3_000_000
    assert authors == ["ann"]
