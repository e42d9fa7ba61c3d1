"""The lists and the sheet in headless Chromium, on stores that are large, archived or empty."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

import capneg
from capneg._clock import now_millis
from capneg._readers import load_as, read_credentials
from capneg_ops.admin.enrolment import enrol
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import encode
from capneg_schemas.records import Enrolment
from capneg_workers import History, Registry
from capneg_workers.store.audit import AuditWriter
from capneg_workers.store.keys import Keyring
from capneg_workers.store.partitions import make_record_id
from tests.archive.support import archived_through, archiver, bare_stack, negotiate_many, shrink
from tests.dashboard.support import MARKUP, client_for, dashboard, read
from tests.deployment.servers import Site
from tests.recovery.deployment import Deployment
from tests.support.confirming import Calls
from tests.support.documents import needing, offering
from tests.support.instances import fleet_of
from tests.support.processes import CAPNEG, background, environment, frozen
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import PATIENCE, until
from tests.support.wire import now, wire_agent

OPEN = {"name": "open", "allow": EVERYTHING, "max_delegation_depth": 2}
POLICY = {"rules": [OPEN, {"name": "skills", "skill_tools": {"review": {"tools": ["read_*"]}}}]}
AGENTS, GRANTS_EACH = 1000, 22
HOURS = {"ttl": "2h"}


@pytest.fixture
def stack(tmp_path):
    with running_stack(tmp_path, POLICY, "--workers", "1", "--no-archiver") as running:
        yield running


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A tree of grants, and after it 22 live grants for each of 1,000 agents."""

    async def fill(stack):
        names = [f"agent-{number}" for number in range(AGENTS)]
        async with stack.store() as store:
            enrolments = [Enrolment(name, "", {}, "", now() // 1000) for name in names]
            for start in range(0, AGENTS, 50):
                await asyncio.gather(*map(Registry(store).enrol, enrolments[start : start + 50]))
        cast = ["lead", "helper", "reviewer", "tools"]
        assert [_ async for _ in enrol(stack.operator, cast, stack.folder / "agents", {})]
        async with contextlib.AsyncExitStack() as agents:
            lead, helper, reviewer, tools = [
                await agents.enter_async_context(stack.connect(name)) for name in cast
            ]
            await tools.advertise(offering(tools, "read_file", **HOURS))
            await reviewer.advertise({"agent": "reviewer", "skills": ["review"]} | HOURS)
            review = {"require": {"skills": ["review"]}} | HOURS
            root = await lead.negotiate("reviewer", review | {"agent": "lead"})
            child = await lead.delegate(root, "helper", review | {"agent": "helper"})
            exchanged = await reviewer.exchange(child, "tools", needing(reviewer) | HOURS)
            await helper.negotiate("tools", needing(helper) | HOURS)
        stack.tree = SimpleNamespace(root=root, child=child, exchanged=exchanged)
        await copy_grant(stack, (await stack.records("helper"))[-1], names * GRANTS_EACH)

    folder = tmp_path_factory.mktemp("fleet")
    with running_stack(folder, POLICY, "--workers", "1", "--no-archiver") as running:
        asyncio.run(fill(running))
        yield running


async def copy_grant(stack, record, holders):
    """With a worker's own writer, which is far quicker than as many negotiations."""
    credentials = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    pending = enumerate(holders)
    async with stack.store() as store:
        await (keyring := Keyring(credentials, lambda: credentials)).refresh(store)
        writer = AuditWriter(store, keyring)

        async def write():
            for number, holder in pending:
                time = now_millis()
                fields = {"id": make_record_id(number, time), "time": time, "requester": holder}
                await writer.append(replace(record, **fields))

        await asyncio.gather(*(write() for _ in range(16)))


def column(page, name):
    return page.locator(f"#list td.{name}")


async def open_list(page, stack, tab):
    await page.goto(stack.info["dashboard_url"])
    await page.get_by_role("tab", name=tab).click()


async def test_an_agent_among_a_thousand_is_one_click_from_its_own_grants(page, fleet):
    await open_list(page, fleet, "Agents")
    await page.locator("#search").fill("agent-10")
    await expect(column(page, "who")).to_have_text(["agent-10"])
    await page.locator("#search").fill("gent-1")
    await expect(page.locator("#extent")).to_have_text("1–100 of 111 agents")  # noqa: RUF001
    await page.get_by_role("link", name="agent-1", exact=True).click()
    await expect(page.locator("#extent")).to_have_text("22 live grants")
    await expect(column(page, "tree")).to_have_text(["agent-1 → tools"] * 22)
    await expect(page.locator("#list .notice")).to_be_hidden()

    await page.go_back()
    row = page.locator("#list tr", has=page.get_by_role("link", name="agent-1", exact=True))
    await row.get_by_role("link", name="negotiations").click()
    await expect(column(page, "who")).to_have_text(["agent-1 → tools"] * 22)
    await page.locator("#search").fill("lead")
    await expect(column(page, "who")).to_have_text(["lead → reviewer"])


async def test_an_old_id_and_its_tree_are_found_past_what_the_list_holds(page, fleet):
    await open_list(page, fleet, "Live grants")
    await expect(page.locator("#list .notice")).to_contain_text("more grants than this list")
    await page.get_by_role("tab", name="Negotiations").click()
    await page.locator("#search").fill(fleet.tree.child.id)
    await expect(column(page, "who")).to_have_text(["helper → reviewer"])
    await column(page, "id").locator("code").click()
    assert await page.evaluate("getSelection().toString()") == fleet.tree.child.id
    await column(page, "who").get_by_role("link").click()
    await page.get_by_role("link", name="Show its tree").click()
    tree = ["lead → reviewer", "helper → reviewer", "reviewer → tools"]
    await expect(column(page, "tree")).to_have_text(tree)
    await expect(page.locator("#list tr[data-depth='2']")).to_contain_text("exchange for review")
    await expect(page.locator("#list .notice")).to_be_hidden()

    async with client_for(fleet.info["dashboard_url"]) as client:
        for grant in vars(fleet.tree).values():
            assert (await read(client, "negotiations", q=grant.id))["read"] == 1
            assert (await read(client, "grants", q=grant.id))["found"] == 3
        assert (await read(client, "negotiations", q="lead"))["read"] == 1

    await page.locator("#list button").nth(1).click()
    await expect(page.locator("#revoke")).to_contain_text("also ends the 1 grant derived")
    await page.locator("#confirm").click()
    await page.get_by_role("link", name="See what became of it").click()
    await expect(page.locator("#detail")).to_contain_text("revoked by the operator")


async def test_archived_records_and_denials_are_looked_up_too(page, tmp_path):
    with bare_stack(tmp_path, "--workers", "1") as stack, archiver(stack):
        await shrink(stack, 128 << 10)
        names = await stack.enrol("early", "planner", "coder", "helper")
        async with contextlib.AsyncExitStack() as agents:
            early, planner, coder, helper = [
                await agents.enter_async_context(stack.connect(name, timeout=30)) for name in names
            ]
            await coder.advertise(offering(coder, "read_file"))
            root = await early.negotiate(coder.name, needing(early))
            await early.delegate(root, helper.name, needing(helper))
            await negotiate_many(planner, coder, 400)
        await archived_through(stack, 100)
        await report(stack, coder.name, [[call(root, "tool:bash", denied="not_granted")]])
        await report(stack, coder.name, [[call(root)] * 20] * 100)
        async with stack.store() as store:

            async def has_moved():
                return (await History(store).calls.in_stream()).start > 20

            await until(has_moved)

        await open_list(page, stack, "Denied calls")
        await expect(column(page, "what")).to_have_text(["not_granted tool:bash"])
        await column(page, "who").get_by_role("link").click()
        await page.get_by_role("link", name="Show its tree").click()
        holders = [f"{each.name} → {coder.name}" for each in (early, helper)]
        await expect(column(page, "tree")).to_have_text(holders)
        await page.get_by_role("tab", name="Negotiations").click()
        for words in root.id, early.name:
            await page.locator("#search").fill(f"{words} ")
            await expect(column(page, "who")).to_have_text(holders[:1])
        async with client_for(stack.info["dashboard_url"]) as client:
            assert (await read(client, "denials"))["read"] == 1
            for wanted, count in ({"q": planner.name}, 400), ({"outcome": "rejected"}, 80):
                places = [row["sequence"] for row in await all_rows(client, "negotiations", wanted)]
                assert (len(places), places) == (count, sorted(set(places), reverse=True))


async def all_rows(client, path, parameters):
    rows, before = [], ""
    while before is not None:
        page = await read(client, path, before=before, **parameters)
        rows, before = rows + page["rows"], page["older"]
    return rows


def call(grant, item="tool:read_file", **more):
    return {"time": now(), "grant_id": grant.id, "caller": grant.holder, "items": [item]} | more


async def report(stack, provider, batches, lost=0, keys=itertools.count()):  # noqa: B008
    """As a guard does, which sends only two reports a second."""
    async with wire_agent(stack.creds(provider)) as guard:
        for calls in batches:
            message = guard.message("report", key=f"{next(keys):022}", calls=calls, lost=lost)
            assert (await guard.send_until_decided(message))["type"] == "done"


async def test_denied_calls_are_found_among_many_and_lead_to_their_grant(page, stack):
    await open_list(page, stack, "Denied calls")
    await expect(page.locator("#list")).to_contain_text("No denied calls")
    names = await stack.enrol("coder", "planner")
    async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
        await coder.advertise(offering(coder, "read_file"))
        grant, guard = await planner.negotiate(coder.name, needing(planner)), await coder.guard()
        secret = "eyJhbGciOiJFZERTQSJ9.hush.hush"
        for token, tool in (grant.token, MARKUP), (grant.token, secret), ("junk", "bash"):
            with pytest.raises(capneg.Denied):
                guard.check(token, caller=planner.name, tool=tool)
    await report(stack, coder.name, [[call(grant)] * 10] * 2500)
    async with client_for(stack.info["dashboard_url"]) as client:
        assert (await read(client, "denials"))["read"] <= 3
    await expect(page.locator("#extent")).to_have_text("3 denied calls")
    await expect(column(page, "who")).to_have_text([f"{planner.name} → {coder.name}"] * 3)
    await expect(column(page, "what").last).to_have_text(f"not_granted tool:{MARKUP}")
    await expect(page.locator("#list")).not_to_contain_text("hush")
    await expect(page.locator("#list .notice")).to_be_hidden()

    observed = call(grant, "tool:deploy", denied="not_granted", observed=True)
    await report(stack, coder.name, [[observed] * 4], lost=7)
    await expect(column(page, "state")).to_have_text(["lost", "observed", *["denied"] * 3])
    await expect(column(page, "what").nth(1)).to_contain_text("4 times")
    await page.locator("#search").fill(f"{planner.name} ONERROR")
    await expect(column(page, "state")).to_have_text(["denied"])
    await expect(page.locator("#list .notice")).to_contain_text("records of 7 calls")
    await column(page, "who").get_by_role("link").click()
    await expect(page.locator("#detail")).to_contain_text(grant.id)
    await page.get_by_role("link", name="Show those denied").click()
    await expect(page.locator("#extent")).to_have_text("6 denied calls")

    claimed = [0, now() + 10**10, 2**53 - 1, earlier := now() - 60_000]
    odd = [call(grant, f"tool:odd{n}", denied="not_granted", time=t) for n, t in enumerate(claimed)]
    await report(stack, coder.name, [odd])
    async with client_for(stack.info["dashboard_url"]) as client:
        believed, *others = [r["time"] for r in (await read(client, "denials", q="odd"))["rows"]]
    assert believed == earlier / 1000
    assert others == pytest.approx([now() / 1000] * 3, abs=PATIENCE)


async def test_a_killed_provider_is_absent_though_nobody_negotiates(page, stack, tmp_path):
    def listed():
        (row,) = json.loads(stack.command("agents", "--json").stdout)
        return "absent" if row["absent"] else row["state"], row["replicas"]

    (name,) = await stack.enrol("coder")
    (offer := tmp_path / "offer.json").write_text(json.dumps({"agent": name, "ttl": 3}))
    await open_list(page, stack, "Agents")
    command = [CAPNEG, "advertise", offer, "--creds", stack.creds(name)]
    with background(command, tmp_path / "log") as process:
        await expect(column(page, "number")).to_have_text("1")
        with frozen(process.pid):
            await expect(column(page, "state")).to_have_text("absent")
        await expect(column(page, "state")).to_have_text("active")
        assert await asyncio.to_thread(listed) == ("active", 1)
        process.kill()
        # Its successor has never heard the provider.
        os.kill(stack.info["pids"]["workers"][0], signal.SIGKILL)
        await expect(column(page, "state")).to_have_text("absent")
        await expect(column(page, "number")).not_to_have_text("1")
        assert await asyncio.to_thread(listed) == ("absent", 0)


async def test_instances_show_apart_under_their_agent_and_on_their_grants(page, stack, tmp_path):
    provider, name = await stack.enrol("coder", "planner")
    async with stack.connect(provider) as coder, fleet_of(stack, tmp_path) as pods:
        await coder.advertise(offering(coder, "read_file"))
        first, second = [await pods.join(name, subject=f"sa:{MARKUP}") for _ in range(2)]
        grant, _ = [await pod.negotiate(provider, needing(pod)) for pod in (first, second)]
        await open_list(page, stack, "Agents")
        await page.get_by_text("2 instances").click()
        await expect(page.locator("#list li")).to_contain_text([MARKUP] * 2)
        await asyncio.to_thread(stack.command, "instances", "end", second.address)
        await expect(page.locator("#list summary")).to_have_text("1 instance")
        await pods.join(name)
        await page.get_by_role("link", name=first.address.removeprefix(name)).click()
        await expect(column(page, "id")).to_have_text([grant.id])
        await expect(column(page, "tree")).to_contain_text([first.address[: len(name) + 7]])
        await column(page, "tree").get_by_role("link").click()
        joined = f"{first.address}, which joined as sa:{MARKUP}, trusted by cluster"
        await expect(page.locator("#detail")).to_contain_text(joined)


@contextlib.contextmanager
def shell(lines, folder):
    """Yields the exit status. What the lines left in the background is ended afterwards."""
    with (folder / "shell.log").open("a") as log:
        options = {"cwd": "/", "env": environment(), "stdout": log, "stderr": log}
        process = subprocess.Popen(["/bin/sh", "-ec", lines], start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(PATIENCE)


async def run_suggested(page, folder):
    with shell(await page.locator("#list .commands").text_content(), folder) as process:
        status = await asyncio.to_thread(process.wait, 2 * PATIENCE)
    assert status == 0, (folder / "shell.log").read_text()


@pytest.mark.parametrize("by", ["up", "credentials"])
async def test_the_empty_pages_commands_work_as_typed(page, tmp_path, by):
    (folder := tmp_path / "it's $HOME; `odd`").mkdir()
    subprocess.run([CAPNEG, "init"], cwd=tmp_path, env=environment(), check=True)
    policy = json.loads(encode(load_as(tmp_path / "policy.yaml", Policy)))
    with running_stack(folder, policy, "--workers", "1"), contextlib.ExitStack() as started:
        (deployment,) = folder.glob("*/operator.creds")
        url = json.loads(deployment.with_name("stack.json").read_text())["dashboard_url"]
        if by == "credentials":
            (copy := folder / "copy.creds").write_bytes(deployment.read_bytes())
            url = started.enter_context(dashboard(folder, "--creds", os.path.relpath(copy)))
            await page.goto(f"{url}#list=agents")
            await run_suggested(page, folder)
            await expect(column(page, "who")).to_have_count(2)
            await page.get_by_role("tab", name="Negotiations").click()
        else:
            await page.goto(url)
        await run_suggested(page, folder)
        await expect(column(page, "state")).to_have_text(["agreed"])


async def test_a_policy_that_refuses_the_example_is_told_of_first(page, tmp_path):
    denying = {"name": "no-reading", "deny": {"tools": ["read_file"]}}
    others = {"name": "others", "match": {"requester": "bot"}, "allow": EVERYTHING}
    with running_stack(tmp_path, {"rules": [OPEN, denying]}, "--workers", "1") as stack:
        await page.goto(stack.info["dashboard_url"])
        await expect(page.locator("#list")).to_contain_text(re.compile("would refuse.*no-reading"))
        await expect(lines := page.locator("#list .commands")).to_have_count(0)
        await asyncio.to_thread(stack.set_policy, {"rules": [others]})
        await expect(page.locator("#list")).to_contain_text("add this to the policy's rules")
        rule = json.loads((await lines.text_content()).removeprefix("- "))
        await asyncio.to_thread(stack.set_policy, {"rules": [others, rule]})
        await expect(lines).to_contain_text("enroll")
        await run_suggested(page, tmp_path)
        await expect(column(page, "state")).to_have_text(["agreed"])


async def test_the_command_for_a_worker_works_as_typed(page, tmp_path):
    with Site(tmp_path) as site:
        await asyncio.to_thread((stack := Deployment(site).stack).set_policy, POLICY)
        with dashboard(tmp_path, "--dir", stack.folder) as url:
            await page.goto(url)
            with shell(await page.locator("#workers .commands").text_content(), tmp_path):
                await expect(page.locator("#health")).to_contain_text("1 worker up")


async def test_an_open_sheet_follows_its_grant_and_keeps_the_readers_place(page, stack):
    names = await stack.enrol("coder", "planner")
    async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
        await coder.advertise(offering(coder, "read_file"))
        budgets = [{"tool": "read_file", "calls": 3}]
        calls = await Calls.of(planner, coder, confirm=[], budgets=budgets)
        await page.set_viewport_size({"width": 1200, "height": 400})
        await page.goto(f"{stack.info['dashboard_url']}#record={calls.grant.id}")
        sheet, summary = page.locator("#detail"), page.locator("#detail summary")
        await expect(sheet).to_contain_text("3 left")
        await summary.click()
        await sheet.locator("pre").evaluate("e => getSelection().selectAllChildren(e)")
        await sheet.evaluate("e => e.scrollTop = 200")
        place = await summary.bounding_box()
        selected = await page.evaluate("getSelection().toString()")
        assert "read_file" in selected

        await calls.make({})
        await expect(sheet).to_contain_text("2 left")
        await coder.revoke(calls.grant.id)
        await expect(sheet).to_contain_text(re.compile(r"revoked \d{4}-"))
        await expect(sheet.get_by_role("button", name="Revoke")).to_have_count(0)
        await expect(summary).to_be_focused()
        assert await page.evaluate("getSelection().toString()") == selected
        assert await summary.bounding_box() == pytest.approx(place, abs=1)

        brief = await planner.negotiate(coder.name, needing(planner) | {"ttl": 20})
        await page.evaluate(f"location.hash = 'record={brief.id}'")
        await expect(sheet).to_contain_text("live until")
        await expect(sheet).to_contain_text(re.compile(r"expired \d{4}-"))
        await page.route("**/api/standing*", lambda route: route.abort())
        await expect(sheet.get_by_role("alert")).to_contain_text("Not up to date")
        await expect(sheet).to_contain_text(brief.id)
