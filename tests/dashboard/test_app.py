import signal

import pytest

import capneg
from capneg_ops.dashboard import lists, negotiations
from capneg_ops.dashboard.detail import origin
from capneg_ops.dashboard.search import Search
from capneg_workers import Ledger
from tests.dashboard.support import client_for, read
from tests.support.confirming import Calls
from tests.support.documents import decision_of, needing, offering
from tests.support.processes import CAPNEG, background
from tests.support.stack import http_get
from tests.support.waiting import PATIENCE, eventually, until


@pytest.fixture
async def client(stack):
    async with client_for(stack.info["dashboard_url"]) as made:
        yield made


async def test_only_the_token_opens_the_page_and_its_data(stack, client):
    url = stack.info["dashboard_url"]
    address, _, token = url.partition("?token=")
    assert "<title>capneg</title>" in http_get(url)
    assert token not in stack.log.read_text()

    del client.headers["authorization"]
    page = await client.get(url)
    assert page.headers["referrer-policy"] == "no-referrer"
    assert page.headers["content-security-policy"].startswith("default-src 'none'; ")
    assert "set-cookie" not in page.headers
    for refused in (address, url[:-1], url + "x", f"{address}?token=", f"{address}?token=é"):
        assert (await client.get(refused)).status_code == 401
    for path in ("overview", "negotiations", "standing", "grants", "agents", "denials"):
        for headers in ({}, {"authorization": "Bearer"}, {"authorization": f"Basic {token}"}):
            assert (await client.get(f"api/{path}", headers=headers)).status_code == 401
    assert (await client.get("healthz")).status_code == 200


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("api/agents", {"host": "localhost:8080"}, 200),
        ("api/agents", {"host": "[::1]:8080"}, 200),
        ("api/agents", {"host": "elsewhere.example"}, 403),
        ("api/agents", {"host": "127.0.0.1.elsewhere.example"}, 403),
        ("api/agents", {"origin": "http://127.0.0.1:1"}, 403),
        ("api/agents?offset=-1", {}, 400),
        ("api/overview?range=1y", {}, 400),
        ("api/negotiations?before=" + "9" * 30, {}, 400),
        ("api/negotiations?before=0", {}, 200),
        ("api/negotiations?q=" + "x" * 257, {}, 400),
        ("api/negotiation?sequence=999999999", {}, 404),
        ("api/negotiation?id=" + "g" * 32, {}, 400),
        ("api/negotiation?id=" + "0" * 32, {}, 404),
        ("api/denials?before=0", {}, 200),
        ("page/%2e%2e/app.py", {}, 404),
        ("page/index.html", {}, 404),
        ("api/agents/", {}, 404),
        ("api/absent", {"authorization": ""}, 401),
    ],
)
async def test_a_strange_request_gets_a_plain_answer(client, path, headers, status):
    response = await client.get(path, headers=headers)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)
    assert response.headers["cache-control"] == "no-store"


async def test_only_a_sound_post_revokes(client, coder, planner):
    grant = await planner.negotiate(coder.name, needing(planner))
    (row,) = (await read(client, "grants", q=grant.id))["rows"]
    order = {"grant_id": grant.id}
    assert (await client.get("api/revoke", params=order)).status_code == 405
    for body, headers, status in [
        (order, {"authorization": ""}, 401),
        (order, {"origin": "null"}, 403),
        (order | {"grant_id": "0" * 32}, {}, 404),
        (order | {"reason": "x" * 201}, {}, 400),
        (order | {"reason": "x" * 20_000}, {}, 413),
        ([], {}, 400),
    ]:
        assert (await client.post("api/revoke", json=body, headers=headers)).status_code == status
    assert (await read(client, "negotiation", sequence=row["sequence"]))["live"]

    assert (await client.post("api/revoke", json=order)).json()["revoked"] == [grant.id]
    assert (await client.post("api/revoke", json=order)).json()["revoked"] == []
    assert (await read(client, "grants", q=grant.id))["rows"] == []


async def test_an_exchange_hangs_under_the_grant_that_it_serves(client, join, coder, planner):
    reviewer = await join("reviewer")
    await reviewer.advertise({"agent": reviewer.name, "skills": ["review"]})
    served = await planner.negotiate(
        reviewer.name, {"agent": planner.name, "require": {"skills": ["review"]}}
    )
    wish = {"agent": reviewer.name, "want": {"tools": ["read_file", "bash"]}}
    exchanged = await reviewer.exchange(served, coder.name, wish)
    rows = (await read(client, "grants", q=exchanged.id))["rows"]
    assert [(row["id"], row["depth"], row["descendants"], row["skill"]) for row in rows] == [
        (served.id, 0, 1, None),
        (exchanged.id, 1, 0, "review"),
    ]
    survey = (await read(client, "negotiation", sequence=rows[1]["sequence"]))["survey"]
    assert {row["item"]: row["allowed"] for row in survey} == {
        "tool:read_file": "yes",
        "tool:bash": "no",
    }


async def test_no_credential_of_an_agents_is_shown(client, join, planner):
    coder, jwt = await join("coder"), "eyJhbGciOiJFZERTQSJ9.hush.hush"
    endpoints = [{"url": "https://svc:hush@coder.example:8443/hush?key=hush"}]
    options = {"api_key": ["hush"], "auth": ["Bearer hush-hush"]}
    offer = offering(coder, "read_file", jwt, endpoints=endpoints, options=options)
    await coder.advertise(offer | {"scope": {"read": ["/**"]}})
    wish = {"tools": [jwt, f"{jwt}2"], "scope": {"read": [f"/project/{jwt}", "/project/z"]}}
    request = needing(planner) | {"want": wish, "options": options}
    await planner.negotiate(coder.name, request)
    await decision_of(planner.negotiate(coder.name, request | {"options": {"api_key": ["hush2"]}}))

    pages = [await read(client, name, q=planner.name) for name in ("negotiations", "grants")]
    refused, granted = [
        await read(client, "negotiation", sequence=row["sequence"]) for row in pages[0]["rows"]
    ]
    assert "hush" not in str([pages, refused, granted])
    terms = dict(granted["terms"])
    assert terms["endpoints"] == "https://coder.example:8443"
    assert "/project/[redacted], /project/z" in terms["read"]
    assert (await read(client, "grants", q=f"{planner.name} hush"))["rows"] == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("wss://key@[::1]:80/a#b", "wss://[::1]:80"),
        ("https://host?key", "https://host"),
        ("https://user:pass/word@host", "[redacted]"),
        ("https://host;key=1", "[redacted]"),
        ("user:password@host", "[redacted]"),
        ("http://[", "[redacted]"),
    ],
)
def test_an_endpoint_is_shown_as_its_origin_or_not_at_all(url, shown):
    assert origin(url) == shown


async def test_a_pair_that_policy_turns_away_has_no_offer_to_show(client, join, coder):
    stranger = await join("stranger")
    with pytest.raises(capneg.Rejected) as refusal:
        await stranger.negotiate(coder.name, needing(stranger))
    (row,) = (await read(client, "negotiations", q=refusal.value.id.upper()))["rows"]
    (line,) = (await read(client, "negotiation", sequence=row["sequence"]))["survey"]
    assert list(line.values()) == ["tool:read_file", "required", "not read", "no", "-"]


async def test_a_search_reads_a_bounded_part_and_goes_on_without_a_gap(
    stack, coder, planner, monkeypatch
):
    tools = ["read_file"] * 5 + ["missing"] * 4
    for tool in tools:
        await decision_of(planner.negotiate(coder.name, needing(planner, tool)))
    monkeypatch.setattr(negotiations, "READING_SECONDS", PATIENCE)
    monkeypatch.setattr(negotiations, "MOST_SCANNED", 3)
    monkeypatch.setattr(negotiations, "PAGE", 2)
    async with stack.store() as store:
        audit, pages, before = negotiations.NegotiationList(store), [], None
        for _ in range(3):
            pages.append(await audit.page(Search((planner.name,)), "agreed", before))
            before = pages[-1]["older"]
    assert [(page["read"], len(page["rows"])) for page in pages] == [(3, 0), (3, 2), (2, 2)]
    places = [row["sequence"] for page in pages for row in page["rows"]]
    assert places == list(range(places[0], places[0] - 4, -1))


async def test_a_read_that_is_out_of_time_answers_and_goes_on(stack, coder, planner, monkeypatch):
    for _ in range(3):
        await decision_of(planner.negotiate(coder.name, needing(planner, "missing")))
    monkeypatch.setattr(negotiations, "READING_SECONDS", 0)
    async with stack.store() as store:
        page = await negotiations.NegotiationList(store).page(Search(), "", None)
        assert (page["read"], page["older"]) == (1, page["rows"][-1]["sequence"])


async def test_a_grant_is_found_by_a_tool_that_its_line_leaves_out(
    stack, client, join, planner, monkeypatch
):
    coder = await join("coder")
    tools = [f"repository_tool_{number}" for number in range(20)] + ["write_file"]
    await coder.advertise(offering(coder, *tools))
    grant = await planner.negotiate(coder.name, needing(planner, *tools))
    (row,) = (await read(client, "grants", q=f"{planner.name} write_file"))["rows"]
    assert row["id"] == grant.id
    assert "write_file" not in str(row)

    monkeypatch.setattr(lists, "_MOST_TEXT", 200)
    async with stack.store() as store:
        assert not (await lists.GrantList(Ledger(store)).page(Search(), 0))["complete"]


async def test_too_many_grants_leave_the_newest_and_an_agent_finds_its_own(
    stack, join, coder, planner, monkeypatch
):
    early = await join("planner")
    old = await early.negotiate(coder.name, needing(early))
    newer = [await planner.negotiate(coder.name, needing(planner)) for _ in range(3)]
    monkeypatch.setattr(lists, "MOST_GRANTS", 3)
    monkeypatch.setattr(lists, "PAGE", 2)
    async with stack.store() as store:
        live = lists.GrantList(Ledger(store))
        pages = [await live.page(Search(), offset) for offset in (0, 2)]
        own = await live.page(Search(agents=(early.name,)), 0)
    assert [row["id"] for page in pages for row in page["rows"]] == [g.id for g in newer[::-1]]
    assert not pages[0]["complete"]
    assert [row["id"] for row in own["rows"]] == [old.id]


@pytest.mark.environment
async def test_the_command_needs_only_the_operators_credentials(stack, tmp_path):
    token, log, credentials = "s3cret&" * 4, tmp_path / "log", tmp_path / "operator.creds"
    credentials.write_bytes((stack.folder / "operator.creds").read_bytes())
    (tmp_path / "token").write_text(f"{token}\r\n", encoding="utf-8-sig")
    command = [CAPNEG, "dashboard", "--creds", credentials, "--token-file", tmp_path / "token"]
    with background(command, log) as process:
        await eventually(lambda: process.poll() is not None or log.read_text().endswith("/\n"))
        async with client_for(f"{log.read_text().strip()}?token={token}") as client:

            async def hears_both():
                return len((await read(client, "overview"))["workers"]) == 2

            await until(hears_both)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    assert "s3cret" not in log.read_text()


@pytest.mark.parametrize("token", ["", "short", "two words in one long token"])
def test_a_weak_token_is_refused(stack, token):
    refused = stack.command("dashboard", "--token-file", "-", input=token, code=2)
    assert "a token is 16 to 512 ASCII characters" in refused.stderr


@pytest.mark.environment
async def test_only_a_sound_post_confirms(client, coder, planner):
    calls = await Calls.of(planner, coder)
    order = {"id": (await calls.denial({})).id, "confirms": True}
    assert (await client.get("api/confirm", params=order)).status_code == 405
    for body, headers, status in [
        (order, {"authorization": ""}, 401),
        (order, {"origin": "https://elsewhere.example"}, 403),
        ({"id": order["id"]}, {}, 400),
        (order | {"confirms": "no"}, {}, 400),
        (order | {"id": ""}, {}, 404),
    ]:
        assert (await client.post("api/confirm", json=body, headers=headers)).status_code == status
    assert (await calls.denial({})).id == order["id"]
    assert (await client.post("api/confirm", json=order)).json()["state"] == "confirmed"
    again = await client.post("api/confirm", json=order)
    assert again.status_code == 409
    assert "by root through dashboard" in again.json()["error"]["message"]
    await calls.make({})


@pytest.mark.environment
async def test_a_waiting_call_is_shown_with_whom_it_is_for_and_its_context(client, join, coder):
    lead, tester = await join("planner-lead"), await join("tester")
    calls = await Calls.of(lead, coder)
    child = await lead.delegate(calls.grant, tester.name, needing(tester, "read_file"))
    await calls._replace(grant=child).denial(None, limits={"n": 5})
    (row,) = (await read(client, "confirmations", q=lead.name))["rows"]
    assert row["holder"] == f"{tester.name} for {lead.name}"
    shown = " ".join(row["arguments"].split())
    assert shown == 'no arguments given and the context { "limits": { "n": 5 } }'


@pytest.mark.environment
async def test_a_delegation_is_shown_with_the_rules_that_it_inherits(client, join, coder):
    lead, tester = await join("planner-lead"), await join("tester")
    statement = {"n": {"max": 5}, "token": {"one_of": ["hunter2"]}}
    root = await lead.negotiate(coder.name, needing(lead) | {"arguments": {"read_file": statement}})
    wider = {"arguments": {"read_file": {"n": {"max": 9}, "*": "any"}}}
    child = await lead.delegate(root, tester.name, needing(tester) | wider)
    (row,) = (await read(client, "negotiations", q=child.id))["rows"]
    shown = await read(client, "negotiation", sequence=row["sequence"])
    text = 'n: a number from 0 to 5; token: "[redacted]"; nothing else'
    assert shown["calls"] == [["arguments", [{"tool": "read_file", "text": text}]]]
    assert [each["item"] for each in shown["findings"]] == ["arguments:read_file"]
    assert "hunter2" not in str(shown)
