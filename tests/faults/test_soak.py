"""The soak's command, on the one fault that needs servers of its own."""

import random
import re

import pytest

import capneg
from tests.faults import soak
from tests.faults.pairs import PAIRS
from tests.faults.trial import QUICK


def test_it_prints_what_a_sentinel_failover_did(capsys, monkeypatch):
    monkeypatch.setattr(soak, "RESUME_SECONDS", 10 * QUICK.timeout)
    lightly = ["--seconds", "0.5", "--rate", "6", "--timeout", "30"]
    status = soak.main(["--seed", "1", "--only", "redis-failover", *lightly])
    out, err = capsys.readouterr()
    assert status == 0, err
    row = r"\| Sentinel replaces a killed master \| 1 \| \d+ \| .+ \| [\d.]+ s \| [\d.]+ s \| 0 \|"
    assert re.fullmatch(row, out.splitlines()[2])


def test_a_seed_picks_the_pairs_and_each_has_the_excuses_of_both():
    def pairs(seed, *words):
        rounds = soak._rounds(soak._arguments(words), random.Random(seed))
        return [fault.name for _, faults in rounds for fault in faults if fault.name in PAIRS]

    assert pairs(1) == pairs(1) != pairs(2)
    assert [len(pairs(1, *words)) for words in ([], ["--pairs", "7"], ["--only", "lost"])] == [
        3,
        7,
        0,
    ]
    down, skew = capneg.Unavailable("down"), capneg.InvalidInput("a clock", code="clock_skew")
    assert all(map(PAIRS["requester-ahead+redis-killed"].excuses, (down, skew)))
    assert not any(map(PAIRS["worker-killed+redis-emptied"].excuses, (down, skew)))


@pytest.mark.parametrize(
    "words",
    [
        ["--minutes", "-1"],
        ["--rate", "nan"],
        ["--only", "flood"],
        ["--only", "redis-killed+redis-frozen"],
        ["--pairs", "-1"],
    ],
)
def test_bad_input_is_refused(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        soak.main(words)
    assert f"argument {words[0]}" in capsys.readouterr().err
