"""The budgets that `mcp wrap` and the hook keep on disk."""

import contextlib
import sqlite3
import subprocess
import sys
from decimal import Decimal

import pytest

from capneg import _ledger
from capneg._ledger import Account, Ledger
from capneg_schemas.calls import Dues
from capneg_schemas.decision import AgreedBudget
from capneg_schemas.errors import Denied

ACCOUNT = Account("/project/request.yaml", "shop")
HOUR = 3600


class Till:
    def __init__(self, path):
        self.now = 1e9
        self.ledger = Ledger(path, lambda: self.now)

    def spend(self, *budgets, amount="1", tool="refund", account=ACCOUNT, **options):
        """The denial, if any."""
        dues = Dues(budgets, {"amount": Decimal(amount)}, needs_confirmation=False)
        try:
            self.ledger.spend(tool, [(account, dues)], **options)
        except Denied as error:
            return error
        return None

    def left(self, budget, account=ACCOUNT):
        return self.ledger.balances(account, [budget])[0].left

    def rows(self):
        with contextlib.closing(sqlite3.connect(self.ledger.path)) as database:
            return database.execute("SELECT count(*) FROM spends").fetchone()[0]


@pytest.fixture
def till(tmp_path):
    return Till(tmp_path / "state ?#" / "budgets.sqlite3")


def test_sums_are_exact_and_all_budgets_are_spent_or_none(till):
    total, calls = AgreedBudget(sum="amount", max=0.3), AgreedBudget(calls=9)
    assert not till.spend(calls, total, amount="0.3", dry_run=True)
    assert not any(till.spend(calls, total, amount="0.1") for _ in range(3))
    denial = till.spend(calls, total, amount="5e-324")
    assert (denial.code, denial.retry_after) == ("over_budget", None)
    assert "has 0 left" in str(denial)
    assert "capneg budgets --request /project/request.yaml --reset" in str(denial)
    assert till.left(calls) == 6


def test_the_window_slides_and_the_denial_says_when_the_call_fits(till):
    budget = AgreedBudget(sum="amount", max=100, per=HOUR)
    for amount in ("10", "50", "30"):
        assert not till.spend(budget, amount=amount)
        till.now += 600
    denial = till.spend(budget, amount="40")
    assert denial.retry_after == 2400
    assert "has 10 left; this call fits in 2400 s" in str(denial)
    assert till.spend(budget, amount="101").retry_after is None
    till.now += 2399
    assert till.spend(budget, amount="40")
    till.now += 1
    assert not till.spend(budget, amount="40")


def test_a_clock_that_was_ahead_costs_one_span(till):
    budget, year = AgreedBudget(calls=2, per=60), 365 * 24 * HOUR
    till.now += year
    till.spend(budget)
    till.spend(budget)
    till.now -= year
    assert till.spend(budget).retry_after == 60
    for _ in range(3):
        till.now += 60
        assert [bool(till.spend(budget)) for _ in range(3)] == [False, False, True]


def test_a_clock_that_is_set_back_refills_nothing(till):
    budget = AgreedBudget(calls=2, per=HOUR)
    till.spend(budget)
    till.now -= 5 * HOUR
    assert not till.spend(budget)
    assert till.spend(budget)
    till.now += 5 * HOUR
    assert till.left(budget) == 0


@pytest.mark.parametrize(
    "reworded",
    [
        AgreedBudget("ref*", calls=2, per=HOUR),
        AgreedBudget("refund", calls=1, per=HOUR),
        AgreedBudget("refund", calls=2, per=2 * HOUR, pair=("another", "name")),
        AgreedBudget(calls=2),
    ],
)
def test_a_reworded_budget_counts_the_calls_before_it(till, reworded):
    for _ in range(2):
        till.spend(AgreedBudget("refund", calls=2, per=HOUR))
    assert till.spend(reworded).code == "over_budget"


def test_accounts_are_apart_and_one_that_is_named_twice_pays_once(till):
    budget, other = AgreedBudget(calls=2), ACCOUNT._replace(server="b\udcff")
    dues = Dues((budget,), {}, needs_confirmation=False)
    till.ledger.spend("refund", [(ACCOUNT, dues), (ACCOUNT, dues), (other, dues)])
    assert till.ledger.accounts(ACCOUNT.source) == [other, ACCOUNT]
    till.ledger.reset(other)
    assert (till.left(budget), till.left(budget, other)) == (1, 2)


def test_growth_is_bounded_and_no_span_ever_holds_too_much(till, monkeypatch):
    monkeypatch.setattr(_ledger, "_MOST_ROWS", 16)
    budget, passed = AgreedBudget(calls=20, per=30), []
    for _ in range(90):
        till.now += 1
        passed.append(not till.spend(budget))
    assert till.rows() <= 16
    assert max(sum(passed[start : start + 30]) for start in range(90)) == 20
    assert sum(passed) > 50
    till.now += 40 * 24 * HOUR
    till.spend(budget, account=ACCOUNT._replace(server="other"))
    assert till.rows() == 1


@pytest.mark.parametrize("content", [b"", b"not a database" * 99])
def test_a_damaged_file_denies(till, content):
    till.spend(AgreedBudget(calls=5))
    till.ledger.path.write_bytes(content)
    denial = till.spend(AgreedBudget(calls=5))
    assert denial.code == "no_ledger"
    assert f"{till.ledger.path} is damaged" in str(denial)


def test_a_folder_that_cannot_be_made_denies(till):
    till.ledger.path.parent.touch()
    assert "cannot be written" in str(till.spend(AgreedBudget(calls=5)))


SPENDER = """
import os, sys
from pathlib import Path
from capneg._ledger import Account, Ledger
from capneg_schemas.calls import Dues
from capneg_schemas.decision import AgreedBudget
from capneg_schemas.errors import Denied
dues = Dues((AgreedBudget(calls=50),), {}, False)
for _ in range(30):
    try:
        Ledger(Path(sys.argv[1])).spend("a", [(Account("/a", s), dues) for s in "xy"])
        os.write(1, b".")
    except Denied as error:
        assert error.code == "over_budget", error
"""


@pytest.mark.environment
def test_processes_spend_exactly_and_one_that_is_killed_spends_all_or_nothing(till):
    command = [sys.executable, "-c", SPENDER, till.ledger.path]
    killed, *others = (subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(5))
    passed = len(killed.stdout.raw.read(1))
    killed.kill()
    passed += sum(len(each.communicate()[0]) for each in (killed, *others))
    assert [each.returncode for each in others] == [0] * 4
    # The one that is killed may have spent without saying so.
    assert passed in (49, 50)
    assert [till.left(AgreedBudget(calls=51), Account("/a", name)) for name in "xy"] == [1, 1]
