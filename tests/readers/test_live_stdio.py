import json
import sys
from pathlib import Path

import pytest

import capneg
from capneg._readers import tool_digest
from capneg._upstream.mcp import probe, stdio
from tests.readers.builders import versions
from tests.support.processes import is_running
from tests.support.waiting import wait_for

MOCK = Path(__file__).with_name("mock_mcp.py")


def mock(**options):
    return "--mcp", "--", sys.executable, "-IS", MOCK, json.dumps(options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"speaks": ["2025-03-26", "2025-11-25"]}, ["2025-11-25", "2025-03-26"]),
        ({"handshake": "refuse", "discover": "crash"}, ["2025-06-18"]),
        ({"discover": "answer"}, ["2026-07-28", "2025-06-18"]),
        ({"speaks": [], "handshake": "refuse", "discover": "answer"}, ["2026-07-28"]),
    ],
)
@pytest.mark.environment
def test_every_revision_that_it_speaks_and_no_other(describe, options, expected):
    offer = describe(*mock(**options))
    assert (versions(offer), offer["tools"]) == (expected, ["a"])


ALL = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]
GAPPED = ["2025-11-25", "2025-03-26", "2024-11-05"]


@pytest.mark.parametrize(
    ("speaks", "afterwards", "starts"),
    [
        (ALL, None, 2),
        (GAPPED, None, 3),
        (GAPPED, {"handshake": "echo"}, 4),
        (ALL, {"speaks": ["2024-11-05"]}, 4),
        (ALL, {"speaks": [], "handshake": "refuse"}, 4),
        (ALL, "crash", 4),
    ],
)
@pytest.mark.environment
def test_a_second_handshake_saves_starts_and_changes_no_finding(
    describe, tmp_path, speaks, afterwards, starts
):
    tally = tmp_path / "starts"
    offer = describe(*mock(speaks=speaks, afterwards=afterwards, tally=str(tally)))
    assert (versions(offer), len(tally.read_text())) == (speaks, starts)


@pytest.mark.environment
def test_silence_about_discovery_loses_nothing_else(describe, monkeypatch):
    monkeypatch.setattr(probe, "_LEAST_PATIENCE", 0.3)
    assert versions(describe(*mock(discover="silence"))) == ["2025-06-18"]


def test_a_server_that_agrees_to_anything_is_not_believed(describe, warned):
    offer = describe(*mock(handshake="echo"))
    assert "made-up revision" in warned()

    def decide(*revisions):
        request = {"agent": "a", "protocols": [{"name": "mcp", "versions": revisions}]}
        return capneg.decide(request, offer)

    assert decide("2025-11-25").outcome == "rejected"
    assert decide("2025-11-25", "2024-11-05").agreed.protocol.version == "2024-11-05"


def test_an_allowed_tool_on_a_later_page_is_granted_despite_noise(describe, monkeypatch):
    monkeypatch.setenv("CAPNEG_SECRET_KEY", "ours")
    offer = describe(*mock(pages=[["a"], [], ["b"]], noisy=True))
    request = {"agent": "a", "protocols": [{"name": "mcp"}], "want": {"tools": ["*"]}}
    policy = {"rules": [{"name": "only-b", "allow": {"tools": ["b"]}}]}
    agreed = capneg.decide(request, offer, policy).agreed
    assert (agreed.tools, agreed.tool_digests) == (("b",), {"b": tool_digest({"name": "b"})})


@pytest.mark.environment
@pytest.mark.parametrize("discover", ["crash", "refuse and crash"])
def test_a_server_that_discovery_upsets_is_started_again(describe, discover):
    assert versions(describe(*mock(speaks=ALL, discover=discover))) == ALL


@pytest.mark.environment
def test_a_crash_shows_the_end_of_its_standard_error(describe):
    message = describe("--mcp", "--", "sh", "-c", r"printf 'no \033 key' >&2; exit 7", code=3)
    assert "ended with status 7" in message
    assert message.endswith(r"no \x1b key")


@pytest.mark.environment
def test_a_hung_server_is_ended_with_its_children(describe, tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "_GRACE_SECONDS", 0.02)
    script = f"trap '' TERM; sleep 60 & echo $$ $! >> {tmp_path}/pids; wait"
    message = describe("--timeout", 0.2, "--mcp", "--", "sh", "-c", script, code=3)
    assert "no answer to initialize within the timeout of 0.2 s" in message
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    wait_for(lambda: not any(map(is_running, pids)))
