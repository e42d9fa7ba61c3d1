import re

from tests.faults.catalogue import FAULTS
from tests.support.processes import ROOT


def test_each_trap_names_a_test_that_exists():
    sources = (path.read_text() for path in (ROOT / "tests").glob("**/test_*.py"))
    defined = {name for text in sources for name in re.findall(r"def (test_\w+)", text)}
    defined |= {f"test_every_promise_holds[{fault}]" for fault in FAULTS}
    lines = (ROOT / "docs" / "traps.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.startswith("| Trap |")]
    named = [re.findall(r"`(test_[^`]+)`", row) for row in rows]
    assert rows
    assert all(named)
    assert {name for names in named for name in names} - defined == set()
