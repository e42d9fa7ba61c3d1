import json
import logging
import sys

import pytest
from msgspec.structs import replace
from opentelemetry.util.re import parse_env_headers

from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_workers.telemetry import logs
from capneg_workers.telemetry.logs import JsonFormatter, secrets_in
from tests.support.documents import decision_of, needing, offering
from tests.support.waiting import eventually


def logs_of(stack):
    return "".join(path.read_text() for path in (stack.folder / "logs").glob("worker-*.log"))


def negotiations_of(stack, agent):
    lines = map(json.loads, logs_of(stack).splitlines())
    return [line for line in lines if line.get("requester") == agent.name]


def formatted(message, secrets=(), exc_info=None, **facts):
    record = logging.LogRecord("capneg", logging.INFO, "", 0, message, (), exc_info)
    record.facts = facts
    return JsonFormatter(secrets).format(record)


async def test_a_line_shows_proposed_against_agreed(stack, planner, coder):
    request = needing(planner) | {"want": {"tools": ["bash:rm"]}}
    grant = await planner.negotiate(coder.name, request)
    await decision_of(planner.negotiate(coder.name, needing(planner, "fly")))

    await eventually(lambda: len(negotiations_of(stack, planner)) == 2)
    partial, rejected = sorted(negotiations_of(stack, planner), key=lambda line: line["outcome"])
    assert (partial["id"], partial["provider"]) == (grant.id, coder.name)
    assert (partial["proposed"], partial["agreed"]["tools"]) == (request, ["read_file"])
    assert partial["findings"] == [
        {"item": "tool:bash:rm", "code": "policy_denied", "tier": 0, "rule": "baseline"}
    ]
    assert (rejected["reason"], rejected["agreed"]) == ("not_offered", None)


async def test_the_log_holds_no_key_token_or_password(stack, planner, wire, join):
    coder = await join("coder")
    endpoints = [{"url": "https://coder.example/hook/in-the-path"}]
    await coder.advertise(offering(coder, "read_file", endpoints=endpoints))
    grant = await planner.negotiate(coder.name, needing(planner))
    assert grant.decision.agreed.endpoints
    worker = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    agent = json.loads(stack.creds(planner.name).read_text())
    password = json.loads((stack.folder / "state.json").read_text())["redis_password"]
    signature = grant.token.rpartition(".")[2]
    # An agent that is careless with what it has puts it where the log will quote it.
    careless = [f"/{grant.token[:60]}.{signature}", f"/{agent['bus']['seed']}", f"/{password}"]
    options = {"auth": ["none", "Bearer in-an-option"], "api_key": ["none", "under-its-name"]}
    await planner.negotiate(
        coder.name, needing(planner) | {"want": {"scope": {"read": careless}}, "options": options}
    )
    await wire.send(wire.negotiation(coder.name, {"agent": wire.name, grant.token: 1}))

    await eventually(lambda: len(negotiations_of(stack, planner)) == 2)
    assert [line["outcome"] for line in negotiations_of(stack, wire)] == ["invalid"]
    secrets = [signature, grant.token[:40], password, worker.signing_key, agent["private_key"]]
    secrets += [worker.bus.seed, worker.store.seed, worker.store.jwt, agent["bus"]["seed"]]
    secrets += ["in-the-path", "in-an-option", "under-its-name"]
    log = logs_of(stack)
    assert [secret for secret in secrets if secret in log] == []


def test_a_workers_own_secrets_are_struck_from_a_librarys_error(stack):
    found = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    worker = replace(found, redis_url="redis://:p%22ss-word@host/0?sentinel_password=watchword")
    known = list(secrets_in(worker, {"OTEL_EXPORTER_OTLP_HEADERS": "a=first-key,unreadable key"}))
    for secret in (worker.signing_key, 'p"ss-word', "watchword", "first-key", "unreadable key"):
        try:
            raise ValueError(f"cannot use {secret} here")
        except ValueError:
            line = json.loads(formatted(f"met {secret}", known, sys.exc_info()))
        assert line["message"] == "met [redacted]"
        assert line["exception"][-1] == "ValueError: cannot use [redacted] here"


@pytest.mark.parametrize("header", ["x-api-key: hush123==", "a=b, Key hush=1 ", "hush key=a;b"])
def test_a_header_that_the_sdk_cannot_read_is_not_quoted(stack, caplog, header):
    worker = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    parse_env_headers(header, liberal=True)
    (warning,) = caplog.records
    line = JsonFormatter(secrets_in(worker, {"OTEL_EXPORTER_OTLP_HEADERS": header})).format(warning)
    assert json.loads(line)["message"].endswith(": [redacted]")


@pytest.mark.parametrize(
    ("text", "logged"),
    [
        ("at nats://user:pw@host:4222", "at nats://[redacted]@host:4222"),
        ("/cb?access_token=abc&page=2", "/cb?access_[redacted]&page=2"),
        ("-----BEGIN PRIVATE KEY-----\nMC4C", "[redacted]"),
        ("context_window_tokens", "context_window_tokens"),
        ("/project/secrets/**", "/project/secrets/**"),
    ],
)
def test_what_is_shaped_like_a_credential_is_struck_out(text, logged):
    assert json.loads(formatted("", item=[text]))["item"] == [logged]


def test_an_agents_text_stays_on_one_short_printable_line():
    text = '\x1b[2J\n{"level":"error"}\u202e\x9b\x7f'
    line = formatted("negotiation", provider=text)
    assert line.isascii()
    assert line.isprintable()
    assert json.loads(line)["provider"] == text
    line = formatted("negotiation", proposed={"tools": ["\u202e" * 1000] * 500}, outcome="agreed")
    assert len(line) <= 8192
    assert json.loads(line)["outcome"] == "agreed"
    assert json.loads(line)["proposed"]["tools"][-1] == "... 498 more"


def test_an_unknown_level_is_refused(stack):
    refused = stack.command("worker", "--log-level", "loud", code=2)
    assert "'loud' is not debug, info, warning or error" in refused.stderr


def test_only_the_values_that_may_hold_a_secret_are_searched(monkeypatch):
    searched = []
    monkeypatch.setattr(logs, "redact", lambda text: searched.append(text) or text)
    ordinary = {"forbid": ["/project/secrets/**", "/tokens"], "url": "https://acme.example/**"}
    line = json.loads(formatted("", proposed={"a": ordinary, "b": {"api_key": [1], "n": 10**30}}))
    assert line["proposed"] == {"a": ordinary, "b": {"api_key": "[redacted]", "n": 10**30}}
    assert sorted(searched) == ["a", "api_key", "b", "message", "n", "proposed"]
