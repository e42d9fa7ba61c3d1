"""Named operators in the browser, on a dashboard that has root's credentials or a viewer's."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.dashboard.support import client_for, dashboard
from tests.support.confirming import Calls
from tests.support.operators import path_of
from tests.support.stack import OPEN_POLICY, running_stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visitors")
    with running_stack(folder, OPEN_POLICY, "--workers", "1") as running:
        yield running


async def output(stack, *words):
    return json.loads((await asyncio.to_thread(stack.command, *words, "--json")).stdout)


async def add_operator(stack, name, role):
    """Returns its token."""
    return (await output(stack, "operator", "add", name, "--role", role))["token"]


@pytest.fixture(params=["root", "viewer"])
async def site(request, stack, tmp_path):
    """The address with the dashboard's own token, and the operator that it runs as."""
    if request.param == "root":
        yield stack.info["dashboard_url"], "root admin"
        return
    await add_operator(stack, name := "wall", "viewer")
    with dashboard(tmp_path, "--creds", path_of(stack, name)) as url:
        yield url, f"{name} viewer"


async def sign_in(page, token):
    await page.get_by_role("button", name="Sign out").click()
    await page.locator("#token").fill(token)
    await page.keyboard.press("Enter")


async def test_a_visitor_is_offered_and_allowed_what_its_role_may_do(
    page, stack, site, coder, planner
):
    (url, own), name = site, f"dana-for-{planner.name}"
    token, calls = await add_operator(stack, name, "viewer"), await Calls.of(planner, coder)
    waiting = await calls.denial({})
    visitor, buttons = page.locator("#visitor"), page.locator("#list button")
    await page.goto(f"{url}#list=grants&q={planner.name}")
    await expect(visitor).to_have_text(f"Signed in as {own}")
    await expect(page.locator("#list td.id")).to_have_text([calls.grant.id])
    await expect(buttons).to_have_count(1 if own == "root admin" else 0)

    await sign_in(page, token)
    await expect(visitor).to_have_text(f"Signed in as {name} viewer")
    await page.locator("#list a.opens").click()
    await expect(page.locator("#detail")).to_contain_text("live until")
    await expect(page.get_by_role("button", name="Revoke")).to_have_count(0)
    await page.keyboard.press("Escape")
    for tab, text in ("Denied calls", "needs_confirmation"), ("Confirmations", planner.name):
        await page.get_by_role("tab", name=tab).click()
        await expect(page.locator("#list")).to_contain_text(text)
    await expect(buttons).to_have_count(0)
    orders = {
        "revoke": {"grant_id": calls.grant.id},
        "confirm": {"id": waiting.id, "confirms": True},
    }
    for viewing in [f"{url.partition('?')[0]}?token={token}"] + [url] * own.endswith("viewer"):
        async with client_for(viewing) as client:
            for path, order in orders.items():
                refused = await client.post(f"api/{path}", json=order)
                assert (refused.status_code, "responder" in refused.text) == (403, True)
    assert (await calls.denial({})).id == waiting.id

    await output(stack, "operator", "role", name, "responder")
    await page.get_by_role("button", name="Confirm the call").click()
    await page.get_by_role("button", name="Confirm call").click()
    await expect(page.locator("#news")).to_have_text("The call is confirmed.")
    await calls.make({})
    await page.evaluate(f"location.hash = 'record={calls.grant.id}'")
    await page.locator("#detail").get_by_role("button", name="Revoke").click()
    await page.locator("#confirm").click()
    await expect(page.locator("#detail")).to_contain_text("revoked by the operator")
    changes = await output(stack, "audit", "changes", "--operator", name)
    made = [(each["action"], each["through"]) for each in changes if each["outcome"] == "done"]
    assert made == [("call.answer", "dashboard"), ("grant.revoke", "dashboard")]

    await output(stack, "operator", "remove", name)
    await expect(page.locator("#sign-in")).to_contain_text("That token was refused")
    await expect(page.locator("#app")).to_be_hidden()
    await expect(page.locator("#detail")).to_be_hidden()


async def test_the_dashboards_own_token_acts_as_its_credentials(stack, coder, planner, tmp_path):
    await add_operator(stack, "on-call", "responder")
    with dashboard(tmp_path, "--creds", path_of(stack, "on-call")) as named:
        for url, name in (stack.info["dashboard_url"], "root"), (named, "on-call"):
            grant = (await Calls.of(planner, coder)).grant
            async with client_for(url) as client:
                revoked = await client.post("api/revoke", json={"grant_id": grant.id})
            assert revoked.json()["revoked"] == [grant.id]
            last = (await output(stack, "audit", "changes"))[-1]
            assert (last["operator"], last["through"]) == (name, "dashboard")
