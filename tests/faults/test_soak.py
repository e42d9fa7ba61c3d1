"""The soak's command, on the one fault that needs servers of its own."""

import re

import pytest

from tests.faults import soak
from tests.faults.catalogue import FAULTS
from tests.faults.trial import QUICK
from tests.support.processes import ROOT


def test_it_prints_what_a_sentinel_failover_did(capsys, monkeypatch):
    monkeypatch.setattr(soak, "RESUME_SECONDS", 10 * QUICK.timeout)
    lightly = ["--seconds", "0.5", "--rate", "6", "--timeout", "30"]
    status = soak.main(["--seed", "1", "--only", "redis-failover", *lightly])
    out, err = capsys.readouterr()
    assert status == 0, err
    row = r"\| Sentinel replaces a killed master \| 1 \| \d+ \| .+ \| [\d.]+ s \| [\d.]+ s \| 0 \|"
    assert re.fullmatch(row, out.splitlines()[2])


@pytest.mark.parametrize("words", [["--minutes", "-1"], ["--rate", "nan"], ["--only", "flood"]])
def test_bad_input_is_refused(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        soak.main(words)
    assert f"argument {words[0]}" in capsys.readouterr().err


def test_the_manual_has_a_figure_for_every_fault():
    manual = (ROOT / "docs" / "faults.md").read_text()
    assert [each.title for each in FAULTS.values() if f"| {each.title} |" not in manual] == []
