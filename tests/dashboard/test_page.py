"""The page in headless Chromium, on a stack of its own so that every figure is known."""

import contextlib
import json
import os
import re
import signal

import pytest
from playwright.async_api import expect

import capneg
from capneg_workers import DECISIONS, Loss, begin_epoch
from tests.dashboard.support import MARKUP
from tests.support.confirming import Calls
from tests.support.documents import decision_of, needing, offering
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually

POLICY = {
    "rules": [
        {"name": "open", "allow": EVERYTHING, "max_delegation_depth": 2},
        {"name": "no-shell", "deny": {"tools": ["bash"]}},
    ]
}
ONE_WORKER = ("--workers", "1", "--no-archiver")


async def test_the_page_tells_of_a_gap_in_the_store(page, tmp_path):
    with running_stack(tmp_path, POLICY, *ONE_WORKER) as stack:
        await page.goto(stack.info["dashboard_url"])
        await expect(page.locator("#health")).to_contain_text("1 worker up")
        await expect(page.locator("#store")).to_be_hidden()
        async with stack.store() as store:
            await begin_epoch(store, Loss("it was restored", 1_750_000_000_000), 0)
        gap = r"^The store went back in time: it was restored\. .* from 2025-06-1.* until .*void\.$"
        await expect(page.locator("#store")).to_have_text(re.compile(gap))


async def test_an_operator_watches_looks_into_a_negotiation_and_revokes(page, tmp_path):
    faults, requested = [], []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda request: requested.append(request.url))
    with running_stack(tmp_path, POLICY, *ONE_WORKER) as stack:
        url = stack.info["dashboard_url"]
        address, _, token = url.partition("?token=")
        await page.goto(url)
        await sees_an_empty_broker(page, address)
        async with contextlib.AsyncExitStack() as agents:
            names = await stack.enrol("coder", "planner", "tester", labels={"note": "<b>bold</b>"})
            coder, planner, tester = [
                await agents.enter_async_context(stack.connect(name)) for name in names
            ]
            await coder.advertise(offering(coder, "read_file", "bash"))
            await planner.negotiate(coder.name, needing(planner))
            await decision_of(planner.negotiate(coder.name, needing(planner, "bash")))
            await decision_of(planner.negotiate(coder.name, needing(planner, "bash")))
            wish = {"tools": ["bash"], "scope": {"read": [f"/{MARKUP}"]}}
            root = await planner.negotiate(coder.name, needing(planner) | {"want": wish})
            child = await planner.delegate(root, tester.name, needing(tester))

            await sees_the_figures(page)
            await opens_a_negotiation_by_keyboard(page)
            await revokes_by_click(page, await coder.guard(), child, tester.name)
            await meets_a_full_audit(stack, planner, coder)
            await sees_why_negotiations_fail(page)
        await sees_a_worker_restart(page, stack)
        await fits_a_phone_in_the_dark(page)
        await signs_in_by_hand(page, token)
    await expect(page.locator("#trouble")).to_contain_text("server does not answer")
    assert faults == []
    assert all(each.startswith(address) for each in requested)
    assert [each for each in requested if token in each] == [url]


async def test_an_operator_reads_the_exact_call_and_answers(page, tmp_path):
    faults = []
    page.on("pageerror", lambda error: faults.append(error.message))
    with running_stack(tmp_path, POLICY, *ONE_WORKER) as stack:
        await page.goto(stack.info["dashboard_url"])
        await page.get_by_role("tab", name="Confirmations").click()
        await expect(page.locator("#list")).to_contain_text("No call waits")
        names = await stack.enrol("coder", "planner")
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.advertise(offering(coder, "read_file"))
            calls = await Calls.of(
                planner,
                coder,
                arguments={"read_file": {"path": {"like": ["/a/*"]}, "*": "any"}},
                budgets=[{"tool": "read_file", "calls": 3}],
                confirm=[{"tool": "read_file", "unless": {"n": {"max": 50}}}],
            )
            odd = {"n": 2**70, "path": f"/a/\u202e\u3164\n{MARKUP}" + " " * 20 + "x" * 300}
            for arguments in odd, {"path": "/a/b"}:
                await calls.denial(arguments)
            await page.mouse.move(0, 0)
            await expect(page.locator("#waiting")).to_have_text("2")
            exact = page.locator("#list pre").first
            await expect(page.locator("#list pre")).to_have_count(2)
            assert await exact.text_content() == json.dumps(odd, indent=2)
            assert await exact.evaluate("e => e.scrollWidth <= e.clientWidth")

            await page.get_by_role("button", name="Confirm the call").first.click()
            await page.keyboard.press("Enter")
            await expect(page.locator("#answer")).to_be_hidden()
            assert (await calls.denial(odd)).code == "needs_confirmation"
            await page.get_by_role("button", name="Confirm the call").first.click()
            assert await page.locator("#answer pre").text_content() == json.dumps(odd, indent=2)
            await page.get_by_role("button", name="Confirm call").click()
            await expect(page.locator("#list pre")).to_have_count(1)
            await calls.make(odd)
            await page.get_by_role("button", name="Refuse the call").click()
            await page.get_by_role("button", name="Refuse call").click()
            await expect(page.locator("#waiting")).to_be_empty()
            assert (await calls.denial({"path": "/a/b"})).code == "confirmation_refused"

            await page.evaluate("location.hash = 'record=1'")
            await expect(page.locator(".calls li")).to_have_text(
                [
                    'read_file path: text like "/a/*"',
                    "3 calls for read_file 2 left",
                    "read_file unless n: a number from 0 to 50",
                ]
            )
    assert faults == []


async def sees_an_empty_broker(page, address):
    await expect(page.locator("#health")).to_contain_text("1 worker up")
    await expect(page.locator("#list")).to_contain_text("No negotiations yet")
    await expect(page.locator("#refusals")).to_contain_text("No refusals")
    assert page.url == address


async def sees_the_figures(page):
    await expect(page.locator("#success")).to_contain_text("60%3 of 5 granted")
    await expect(page.locator("#cache .figure")).to_have_text("20%")
    await expect(page.locator("#latency .figure")).to_have_text(re.compile(r"[\d.]+ m?s"))
    await expect(page.locator("#throughput .line.main").first).to_be_attached()
    await expect(page.locator("#refusals li")).to_have_text(["policy_denied2tool:bash"])
    outcomes = ["agreed", "partial", "rejected", "rejected", "agreed"]
    await expect(page.locator("#list .badge")).to_have_text(outcomes)


async def opens_a_negotiation_by_keyboard(page):
    await page.keyboard.press("/")
    await page.keyboard.insert_text("ONERROR")
    await expect(page.locator("#list .badge")).to_have_text(["partial"])
    await page.keyboard.press("ArrowDown")
    await page.keyboard.press("Enter")
    await expect(page.locator(".survey tbody :is(th, td)")).to_have_text(
        [
            *("tool:read_file", "required", "yes", "yes", "yes"),
            *("tool:bash", "wanted", "yes", "no", "no"),
            *(f"read:/{MARKUP}", "wanted", "no", "yes", "no"),
        ]
    )
    await expect(page.locator(".findings")).to_contain_text("rule no-shell")
    assert await page.locator("#detail img").count() == 0
    await page.keyboard.press("Escape")
    await page.keyboard.press("3")
    await expect(page.locator("#list .tag")).to_have_text(["note=<b>bold</b>"] * 3)


async def revokes_by_click(page, guard, child, holder):
    def is_denied():
        try:
            guard.check(child.token, caller=holder, tool="read_file")
        except capneg.Denied as denial:
            return denial.code == "revoked"
        return False

    await page.get_by_role("tab", name="Live grants").click()
    buttons = page.locator("#list button")
    await expect(buttons).to_have_count(3)
    await expect(page.locator("#list tr[data-depth='1']")).to_contain_text(holder)
    await buttons.first.click()
    await expect(page.locator("#revoke")).to_contain_text("also ends the 1 grant derived")
    await page.locator("#reason").fill("a\u202e")
    await page.keyboard.press("Enter")
    await expect(page.locator("#revoke-problem")).to_contain_text("has an invisible character")
    assert not is_denied()
    await page.locator("#reason").fill(MARKUP)
    await page.locator("#confirm").click()
    await expect(buttons).to_have_count(1)
    await eventually(is_denied)

    await page.evaluate("location.hash = 'record=5'")
    await expect(page.locator("#detail")).to_contain_text(MARKUP)
    await page.evaluate("location.hash = 'record=%E2%80%AE%E3%85%A4%EF%B8%8F'")
    await expect(page.locator("#detail h2")).to_have_text(r"Record \u{202e}\u{3164}\u{fe0f}")
    await page.keyboard.press("Escape")


async def meets_a_full_audit(stack, planner, coder):
    async with stack.store() as store:
        info = await store.jetstream.stream_info(DECISIONS)
        await store.jetstream.update_stream(info.config.evolve(max_bytes=info.state.bytes + 1))
    with pytest.raises(capneg.Unavailable):
        await planner.negotiate(coder.name, needing(planner), timeout=2)
    await eventually(lambda: stack.metrics()["capneg_negotiations_total", "unavailable"])
    counted = +stack.metrics()
    assert counted["capneg_unavailable_replies_total", "audit_full"]
    assert not [series for series in counted if "store_unavailable" in series]


async def sees_why_negotiations_fail(page):
    await expect(page.locator("#health .bad")).to_contain_text("Failing: the audit is full")
    await expect(page.locator("#refusals")).to_contain_text(re.compile(r"served: \d+ audit_full"))
    await expect(page.locator("#throughput .line").last).to_have_class(re.compile("bad"))


async def sees_a_worker_restart(page, stack):
    os.kill(stack.info["pids"]["workers"][0], signal.SIGTERM)
    await expect(page.locator("#workers .badge")).to_have_text(["up", "stopped"])
    await expect(page.locator("#success")).to_contain_text("3 of 6 granted")


async def fits_a_phone_in_the_dark(page):
    root = page.locator("html")
    await expect(root).to_have_css("background-color", "rgb(244, 245, 247)")
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 360, "height": 640})
    await expect(root).to_have_css("background-color", "rgb(17, 20, 25)")
    assert await root.evaluate("root => root.scrollWidth") <= 360


async def signs_in_by_hand(page, token):
    await page.reload()
    await expect(page.locator("#health")).to_contain_text("1 worker up")
    await page.evaluate("sessionStorage.setItem('token', 'an-older-one')")
    await expect(page.locator("#sign-in")).to_contain_text("That token was refused")
    await expect(page.locator("#app")).to_be_hidden()
    await page.keyboard.insert_text(token)
    await page.keyboard.press("Enter")
    await expect(page.locator("#app")).to_be_visible()
