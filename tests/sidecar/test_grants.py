"""Negotiating, leasing and authorising over HTTP, and who may use a sidecar at all."""

from jsonschema import Draft202012Validator

from capneg._gateway.sidecar import holdings, server
from tests.support.waiting import take, until

READING = {"require": {"tools": ["read_file"]}}


async def test_two_programs_negotiate_prove_authorize_and_revoke(sidecar):
    planner, coder = await sidecar("planner"), await sidecar("coder")
    budgets = [{"tool": "only_here", "calls": 1, "per": "1d"}]
    await coder.post("advertise", descriptor={"tools": ["only_here", "bash"], "budgets": budgets})
    found = await planner.post("find", request={"require": {"tools": ["only_here"]}})
    assert [match["provider"] for match in found["matches"]] == [coder.name]

    async with planner.stream("events") as events:
        grant = await planner.grant(coder.name, "only_here")
        assert grant["decision"]["agreed"]["tools"] == ["only_here"]
        request = {"method": "POST", "url": "https://coder.example/work"}
        proof = (await planner.post("proof", grant=grant["id"], **request))["proof"]
        call = {"token": grant["token"], "tool": "only_here", "arguments": {}}
        cleared = await coder.post("authorize", proof=proof, **request, **call)
        assert (cleared["grant_id"], cleared["holder"]) == (grant["id"], planner.name)
        assert grant["address"] == planner.name
        for code, more in {
            "bad_proof": {"proof": proof, **request},
            "no_holder": {},
            "not_granted": {"caller": planner.name, "tool": "bash"},
            "over_budget": {"caller": planner.name},
        }.items():
            assert (await coder.post("authorize", 403, **call | more))["code"] == code
        (balance,) = (await planner.post("budgets", grant=grant["id"]))["balances"]
        assert balance["left"] == "0"

        await coder.post("revoke", grant=grant["id"], reason="enough")
        agreed, revoked = await take(events, 2)
    assert (agreed["type"], revoked["type"], revoked["reason"]) == ("agreed", "revoked", "enough")
    async with planner.stream("events", after=agreed["cursor"]) as events:
        assert (await take(events, 1))[0]["type"] == "revoked"

    refusal = await planner.post(
        "negotiate", 403, provider=coder.name, request={"require": {"tools": ["bash:rm"]}}
    )
    assert refusal["decision"]["outcome"] == "rejected"
    assert refusal["id"] in refusal["message"]


async def test_an_exchange_gives_a_grant_within_the_skill(sidecar, planner, coder):
    reviewer = await sidecar("reviewer")
    await reviewer.post("advertise", descriptor={"skills": ["review"]})
    served = await planner.negotiate(reviewer.name, {"require": {"skills": ["review"]}})
    asking = {"provider": coder.name, "request": {"want": {"tools": ["*"]}}}
    grant = await reviewer.post("exchange", token=served.token, **asking)
    assert grant["decision"]["agreed"]["tools"] == ["read_file"]


async def test_leases_and_grants_are_bounded_and_lapse(sidecar, coder, monkeypatch):
    monkeypatch.setattr(holdings, "MAX_LEASES", 1)
    monkeypatch.setattr(holdings, "MAX_GRANTS", 1)
    planner = await sidecar("planner")
    asking = {"provider": coder.name, "request": READING}
    await planner.post("lease", 403, provider=coder.name, request={"require": {"tools": ["none"]}})
    lease = await planner.post("lease", **asking)
    assert await planner.post("current", grant=lease["id"]) == lease
    assert (await planner.post("lease", 503, **asking))["code"] == "overloaded"
    await planner.post("release", grant=lease["id"])
    assert (await planner.post("current", 400, grant=lease["id"]))["code"] == "unknown_grant"

    idle = await planner.post("lease", **asking, idle=0.05)

    async def has_room():
        return (await planner.http.post(f"{planner.url}v1/lease", json=asking)).is_success

    await until(has_room)
    await planner.post("current", 400, grant=idle["id"])

    first, second = [await planner.grant(coder.name, "read_file") for _ in range(2)]
    await planner.post("current", 400, grant=first["id"])
    assert await planner.post("current", grant=second["id"]) == second


async def test_revoking_a_lease_ends_it(sidecar, coder):
    planner = await sidecar("planner")
    lease = await planner.post("lease", provider=coder.name, request=READING)
    await planner.post("revoke", grant=lease["id"])

    async def has_ended():
        answer = await planner.http.post(f"{planner.url}v1/current", json={"grant": lease["id"]})
        return answer.json().get("error", {}).get("code") == "revoked"

    await until(has_ended)


async def test_only_a_local_program_with_the_secret_is_answered(sidecar, monkeypatch):
    planner = await sidecar("planner")
    origin, secret, _ = planner.url.rsplit("/", 2)

    async def outcome(url, **headers):
        response = await planner.http.get(url, headers=headers)
        return response.status_code, response.json().get("error", {}).get("code")

    document = f"{planner.url}openapi.json"
    assert await outcome(f"{planner.url}/openapi.json") == (200, None)
    for wrong in ("", f"/{secret[:-1]}", f"/{secret}0", "/%C3%A9", "/%FF"):
        assert await outcome(f"{origin}{wrong}/openapi.json") == (403, "bad_secret")
    for header in ({"origin": "https://a.example"}, {"host": "a.example"}):
        assert await outcome(document, **header) == (403, "foreign_origin")
    assert await outcome(document, **{"sec-fetch-site": "cross-site"}) == (403, "foreign_origin")
    assert await outcome(f"{planner.url}v1/nothing") == (404, "not_found")
    assert await outcome(f"{planner.url}v1/call") == (405, "bad_method")
    for query in ("after=junk", "afer=1", "after=&after="):
        assert await outcome(f"{planner.url}v1/events?{query}") == (400, "invalid_input")

    assert secret not in str(planner.document)
    for schema in planner.document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)

    monkeypatch.setattr(server, "MAX_OPEN_REQUESTS", 1)
    async with planner.stream("events"):
        assert (await planner.post("release", 503, grant="a"))["code"] == "overloaded"


async def test_a_bad_body_is_refused_with_its_cause(sidecar):
    planner = await sidecar("planner")
    for body, cause in {
        b'{"provider": "a", "provider": "b", "request": {}}': "duplicate key 'provider'",
        b'{"provider": "a", "request": {"ttl": 1, "ttl": 2}}': "duplicate key 'ttl'",
        b'{"provider": "a", "request": {}, "timeuot": 1}': "timeuot",
        b'{"provider": "a", "request": {"requir": {}}}': "requir",
        b'{"provider": "a", "request": {"agent": "another"}}': "another",
        b'{"provider": "a", "request": {"ttl": NaN}}': "JSON",
        b'{"provider": "\\ud800", "request": {}}': "JSON",
        b'{"provider": 5, "request": {}}': "provider",
        b'{"provider": "a", "request": {}, "timeout": 1e999}': "timeout",
        b"": "provider",
        b"\xff": "decode",
        b"provider=a": "not valid JSON",
        b"[" * 200 + b"]" * 200: "nested",
        b"[" * 200_000: "nested",
        b" " * (server.MAX_BODY_BYTES + 1): "larger than 4 MiB",
    }.items():
        response = await planner.http.post(f"{planner.url}v1/negotiate", content=body)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]
