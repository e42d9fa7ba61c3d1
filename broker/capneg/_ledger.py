"""Budgets with no broker: what `mcp wrap` and the hook have spent, in one SQLite file.

The ledger has the calls, by tool, and no counter for each budget. So a budget that is reworded,
widened or given another span still counts the calls that went before. Only `reset` forgets any.
"""

import contextlib
import decimal
import os
import shlex
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Final, NamedTuple

from capneg._paths import state_folder
from capneg_schemas.arguments import describe_budget
from capneg_schemas.calls import Dues
from capneg_schemas.documents import CallBudget, applies_to
from capneg_schemas.errors import Denied

_TABLES: Final = """
CREATE TABLE spends (
    source BLOB NOT NULL, server BLOB NOT NULL, tool BLOB NOT NULL,
    summed BLOB NOT NULL,  -- the argument's name, or empty for a count of calls
    at REAL NOT NULL, amount TEXT NOT NULL, kept_until REAL NOT NULL,
    seen REAL NOT NULL  -- the earliest that the clock has read since the call
);
CREATE INDEX by_account ON spends (source, server, at);
CREATE INDEX by_expiry ON spends (kept_until);
"""
_LOCK_SECONDS: Final = 5
_LEAST_KEPT: Final = 31 * 86_400
"""So that a span which is made longer, or a clock that was ahead, finds the calls still there."""
_MOST_ROWS: Final = 1000
"""For one tool of one account. Beyond it, calls that are close in time are merged."""
# Any sum of doubles has fewer digits.
_EXACT: Final = decimal.Context(prec=1000, rounding=decimal.ROUND_CEILING)


class Account(NamedTuple):
    """Whose calls are counted together."""

    source: str
    """What states the budgets: the path of a request file, or a name for a grant's."""
    server: str
    """Whose tools are called. It is stored and shown, so it must hold no secret."""

    @classmethod
    def of_request(cls, request: str | os.PathLike[str], server: str) -> "Account":
        """Two projects that link to one file keep their own counts."""
        path = Path(request).absolute()
        return cls(str(path.parent.resolve() / path.name), server)


class Balance(NamedTuple):
    budget: CallBudget
    left: Decimal
    more_in: float | None
    """The seconds until some of what is spent comes back, if any will."""


class _Spend(NamedTuple):
    tool: str
    summed: str
    at: float
    amount: Decimal
    kept_until: float
    seen: float

    def time(self, now: float) -> float:
        """One that lies ahead counts from when that was noticed, and again when its time comes.

        Nothing tells whether the clock was ahead then or is behind now.
        """
        return self.at if self.at <= now else self.seen


class Ledger:
    """Each method blocks on the disk, and raises `Denied` (`no_ledger`) if the file fails it."""

    def __init__(self, path: Path | None = None, clock: Callable[[], float] = time.time) -> None:
        self.path = path or state_folder() / "budgets.sqlite3"
        self._clock = clock

    def spend(
        self,
        tool: str,
        charges: Iterable[tuple[Account, Dues]],
        *,
        dry_run: bool = False,
        reset_flags: Mapping[Account, str] | None = None,
    ) -> None:
        """Spend all that one call owes, or raise `Denied` (`over_budget`) and spend nothing.

        An account that is named twice pays once. Use `dry_run` before a person is asked.
        `reset_flags` name an account to `capneg budgets`, where it is not a request's.
        """
        owed: dict[Account, dict[CallBudget, Decimal]] = {}
        for account, dues in charges:
            for budget in dues.budgets:
                amount = dues.amounts[budget.sum] if budget.sum else Decimal(1)
                owed.setdefault(account, {})[budget] = amount
        if not owed:
            return
        flags = {each: f"--request {shlex.quote(each.source)}" for each in owed}
        flags.update(reset_flags or {})
        with self._transaction() as database:
            now = self._clock()
            spent = {account: _read(database, account, now) for account in owed}
            denials = [
                denial
                for account, amounts in owed.items()
                for budget, amount in amounts.items()
                if (denial := _denial(flags[account], budget, amount, spent[account], now))
            ]
            if not (denials or dry_run):
                for account, amounts in owed.items():
                    _record(database, account, tool, amounts, spent[account], now)
                database.execute("DELETE FROM spends WHERE kept_until < ?", [now])
        if denials:
            raise max(denials, key=lambda each: each.retry_after or float("inf"))

    def balances(self, account: Account, budgets: Iterable[CallBudget]) -> list[Balance]:
        with self._transaction() as database:
            now = self._clock()
            spent = _read(database, account, now)
            return [_balance(budget, _counted(budget, spent, now), now) for budget in budgets]

    def accounts(self, source: str) -> list[Account]:
        """Those that have spent something."""
        query = "SELECT DISTINCT server FROM spends WHERE source = ? ORDER BY server"
        with self._transaction() as database:
            rows = database.execute(query, _stored(source))
            return [Account(source, _text(server)) for (server,) in rows]

    def reset(self, account: Account) -> None:
        with self._transaction() as database:
            query = "DELETE FROM spends WHERE source = ? AND server = ?"
            database.execute(query, _stored(*account))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if not os.path.lexists(self.path):
                _create(self.path)
            address = f"{self.path.absolute().as_uri()}?mode=rw"
            database = sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
            with contextlib.closing(database), decimal.localcontext(_EXACT):
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.Error, ArithmeticError, TypeError, ValueError) as error:
            raise Denied(self._fault(error), code="no_ledger") from None

    def _fault(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or error
        name = getattr(error, "sqlite_errorname", "")
        if isinstance(error, OSError) or name.startswith(
            ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")
        ):
            return f"budgets cannot be counted, as {self.path} cannot be written: {cause}"
        return (
            f"budgets cannot be counted, as {self.path} is damaged ({cause}); "
            "the user can delete it, which resets them all"
        )


def _create(path: Path) -> None:
    """It appears with its tables, so that a file which was emptied is seen to be damaged."""
    import tempfile

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft:
        with contextlib.closing(sqlite3.connect(draft.name)) as database:
            database.executescript(f"BEGIN; {_TABLES} COMMIT;")
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _stored(*texts: str) -> list[bytes]:
    """A path or a name need not be valid Unicode."""
    return [text.encode(errors="surrogatepass") for text in texts]


def _text(stored: bytes) -> str:
    return str(stored, errors="surrogatepass")


def _read(database: sqlite3.Connection, account: Account, now: float) -> list[_Spend]:
    """The oldest first. It notes a clock that has gone back."""
    key = _stored(*account)
    query = "UPDATE spends SET seen = ? WHERE source = ? AND server = ? AND seen > ?"
    database.execute(query, [now, *key, now])
    query = (
        "SELECT tool, summed, at, amount, kept_until, seen FROM spends "
        "WHERE source = ? AND server = ? ORDER BY at"
    )
    return [
        _Spend(_text(tool), _text(summed), at, Decimal(amount), kept_until, seen)
        for tool, summed, at, amount, kept_until, seen in database.execute(query, key)
    ]


def _counted(budget: CallBudget, spent: Sequence[_Spend], now: float) -> list[_Spend]:
    tools = {tool for tool in {each.tool for each in spent} if applies_to(budget.tool, tool)}
    summed, per = budget.sum or "", budget.per or float("inf")
    timed = (s._replace(at=s.time(now)) for s in spent if s.tool in tools and s.summed == summed)
    return sorted((each for each in timed if each.at + per > now), key=lambda each: each.at)


def _most(budget: CallBudget) -> Decimal:
    return Decimal(repr(budget.most))


def _balance(budget: CallBudget, counted: Sequence[_Spend], now: float) -> Balance:
    left = max(_most(budget) - sum(each.amount for each in counted), Decimal(0))
    more_in = counted[0].at + budget.per - now if counted and budget.per else None
    return Balance(budget, left.normalize(), more_in)


def _denial(
    flags: str, budget: CallBudget, amount: Decimal, spent: Sequence[_Spend], now: float
) -> Denied | None:
    counted = _counted(budget, spent, now)
    excess = sum((each.amount for each in counted), amount) - _most(budget)
    if excess <= 0:
        return None
    wait = None
    if amount > _most(budget):
        outlook = "this call alone is over it"
    elif budget.per:
        last = next(each for each in counted if (excess := excess - each.amount) <= 0)
        wait = last.at + budget.per - now
        outlook = f"this call fits in {-int(-wait // 1)} s"
    else:
        outlook = f"it lasts until the user runs `capneg budgets {flags} --reset`"
    left = _balance(budget, counted, now).left
    problem = f"the budget of {describe_budget(budget)} has {left:f} left; {outlook}"
    return Denied(problem, code="over_budget", retry_after=wait)


def _record(
    database: sqlite3.Connection,
    account: Account,
    tool: str,
    amounts: dict[CallBudget, Decimal],
    spent: Sequence[_Spend],
    now: float,
) -> None:
    # Under a clock that is set back, a call would leave its span early once the clock is right.
    # So for one span after that is noticed, calls are dated as the latest was.
    span, noticed = max(budget.per or 0 for budget in amounts), {}
    for each in sorted(spent, key=lambda each: -each.seen):
        noticed[each.at] = each.seen
    at = max([now, *(at for at, seen in noticed.items() if seen + span > now)])
    for summed, amount in {budget.sum or "": amount for budget, amount in amounts.items()}.items():
        spans = [budget.per for budget in amounts if (budget.sum or "") == summed]
        kept = max(_LEAST_KEPT, *(span or float("inf") for span in spans))
        rows = [_Spend(tool, summed, at, amount, at + kept, now)] if amount else []
        earlier = [each for each in spent if (each.tool, each.summed) == (tool, summed)]
        key = _stored(*account, tool, summed)
        if len(earlier) >= _MOST_ROWS:
            query = "DELETE FROM spends WHERE (source, server, tool, summed) = (?, ?, ?, ?)"
            database.execute(query, key)
            rows += _merged(earlier, now)
        values = ([*key, each.at, str(each.amount), each.kept_until, each.seen] for each in rows)
        database.executemany("INSERT INTO spends VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


def _merged(spent: Sequence[_Spend], now: float) -> list[_Spend]:
    """At most half of `_MOST_ROWS`. A call moves only to a later time, by a small part of its age.

    So it may leave a span a little late, and never early.
    """
    share = 1 / 1024
    while True:
        rows = [spent[-1]]
        for each in reversed(spent[:-1]):
            later = rows[-1]
            if later.at - each.at <= share * max(now - later.at, 1):
                kept_until = max(later.kept_until, each.kept_until + later.at - each.at)
                amount, seen = later.amount + each.amount, max(later.seen, each.time(now))
                rows[-1] = later._replace(amount=amount, kept_until=kept_until, seen=seen)
            else:
                rows.append(each)
        if len(rows) <= _MOST_ROWS // 2:
            return rows
        share *= 2
