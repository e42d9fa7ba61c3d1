"""`capneg bench` as a user runs it. No test asserts a time."""

import json

import pytest

from capneg_ops.bench import PARTS
from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.cli import main
from tests.support.processes import cli

MISSED = Measurement(
    name="calls",
    unit="/s",
    value=1500,
    baseline="the floor",
    baseline_value=3000,
    target=Target("at least", 0.6),
    details={"worker_cpu_us": 412.3},
)


@pytest.fixture
def part(monkeypatch):
    def replace(name, outcome):
        async def measure(_workload, _quick):
            print("a peer's chatter")
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        monkeypatch.setattr(f"capneg_ops.bench.{name}.measure", measure)

    return replace


def test_negotiation_is_held_against_the_floor_and_leaves_nothing_behind(tmp_path):
    done = cli(
        "bench", "negotiation", "--quick", "--seed", 7, "--json", env={"TMPDIR": str(tmp_path)}
    )
    report = json.loads(done.stdout)
    assert (report["format"], report["seed"], report["quick"]) == (1, 7, True)
    assert {"python", "nats-server", "redis-server"} <= report["machine"]["versions"].keys()
    (negotiation,) = report["parts"]
    assert (negotiation["name"], negotiation["error"]) == ("negotiation", None)
    rows = negotiation["rows"]
    assert [row["target"]["bound"] for row in rows] == [1.0, 0.6, 1.2, 2]
    for row in rows:
        assert row["ratio"] == row["value"] / row["baseline_value"]
        for side in ("", "baseline_"):
            processes = ("client", "worker-1", "nats", "redis")
            assert {f"{side}{name}_cpu_us" for name in processes} <= row["details"].keys()
    assert "negotiation" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_missed_target_is_shown_and_is_no_failure(part, capsys):
    part("storms", [MISSED])
    assert main(["bench", "storms"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "calls 1,500/s 3,000/s (the floor) 0.5x at least 0.6x MISSED" in printed
    assert "worker_cpu_us=412" in printed
    assert "0 of 1 targets met" in printed
    assert "[bench]" not in printed


def test_a_missing_peer_names_the_extra(part, capsys):
    part(
        "storms",
        [Measurement(name="check", unit="µs", value=9, baseline="a peer", target=MISSED.target)],
    )
    assert main(["bench", "storms"]) == 0
    printed = capsys.readouterr().out
    assert "not measured (a peer)" in printed
    assert "[bench]" in printed
    assert "MISSED" not in printed
    assert "0 of 1 targets met, 1 of 1 targets not judged." in printed


def test_a_quick_run_gives_no_verdict(part, capsys):
    part(
        "storms",
        [MISSED, Measurement(name="size", unit="MB", value=1, target=Target("at most", 2))],
    )
    assert main(["bench", "storms", "--quick"]) == 0
    printed = capsys.readouterr().out
    assert not {"met", "met,", "met.", "MISSED"} & set(printed.split())
    assert "2 of 2 targets not judged." in printed
    assert main(["bench", "storms", "--quick", "--json"]) == 0
    (measured,) = json.loads(capsys.readouterr().out)["parts"]
    assert [row["met"] for row in measured["rows"]] == [None, None]


def test_a_part_that_fails_loses_no_other_rows(part, capsys):
    part("memory", ExceptionGroup("tasks", [RuntimeError("the disk is full")]))
    part("storms", [MISSED])
    assert main(["bench", "memory", "storms", "memory", "--json"]) == 3
    failed, measured = json.loads(capsys.readouterr().out)["parts"]
    assert (failed["error"], failed["rows"]) == ("the disk is full", [])
    assert [(row["ratio"], row["met"]) for row in measured["rows"]] == [(0.5, False)]


def test_an_interruption_keeps_what_was_measured(part, capsys):
    part("storms", [MISSED])
    part("memory", KeyboardInterrupt())
    assert main(["bench", "storms", "memory", "scale", "--json"]) == 130
    assert [each["name"] for each in json.loads(capsys.readouterr().out)["parts"]] == ["storms"]


def test_all_runs_every_part(part, capsys):
    for name in PARTS:
        part(name, [MISSED])
    assert main(["bench", "all", "--json"]) == 0
    assert tuple(each["name"] for each in json.loads(capsys.readouterr().out)["parts"]) == PARTS


def test_an_unknown_part_is_refused_with_the_known_ones(capsys):
    assert main(["bench", "speed"]) == 2
    assert "'speed' is none of negotiation, " in capsys.readouterr().err
