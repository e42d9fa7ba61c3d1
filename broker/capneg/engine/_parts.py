"""Do the work on a part of a request once, for as long as the offer and the rules stay the same.

A part is remembered with its findings and with the steps that it took from each budget. Using it
again charges the same steps, so nothing about a decision shows whether it was remembered.
"""

from collections.abc import Callable, Hashable
from typing import Any, Final, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from capneg.engine._deprecations import next_sunset
from capneg.engine._findings import FindingViews
from capneg.engine._rules import Rules
from capneg.engine._tier import Tier
from capneg_schemas.documents import Descriptor, Policy
from capneg_schemas.memo import Memo, exact_key, fingerprint, per_document
from capneg_schemas.scopes import Bill, pay_all

T = TypeVar("T")

_CUT: Final = "…".encode()
_BYTES_PER_PACKED_BYTE: Final = 4
_BYTES_PER_KEY: Final = 600


class _Part(Struct, frozen=True, array_like=True):
    result: Any
    notes: list[FindingViews]
    failed: bool
    lacks_a_wanted_item: bool
    bills: tuple[tuple[int, Bill], ...] = ()
    """For each of the tier's budgets that it drew on, by its place."""


_PARTS: Final[Memo[Hashable, _Part]] = Memo(12 << 20)
_PERSONAL: Final = _Part(None, [], False, False)
"""In place of a part that each requester has its own of."""
_SEEN: Final[Memo[int, bool]] = Memo(4 << 20)
"""The hashes of keys. A part is kept only when it comes a second time, as many never do."""


@per_document
def fingerprint_of(document: Descriptor | Policy) -> bytes:
    return fingerprint(document)


def setting_of(offer: Descriptor, rules: Rules, now: int, *, verifies: bool) -> bytes:
    """Stands for all that a decision rests on, but for the request and the requester's name."""
    return fingerprint(
        (
            fingerprint_of(offer),
            rules.pool.fingerprint,
            rules.policy is None,
            rules.provider,
            sorted(rules.unapproved),
            rules.parent,
            verifies and (rules.verified, rules.verifying_rule),
            next_sunset(offer, rules, now),
        )
    )


def remembered(tier: Tier, reads: Hashable, work: Callable[..., T], *arguments: object) -> T:
    """`work(*arguments)`, whose result callers must not change.

    `reads` must stand for all that the work takes from the request and the arguments. It may hold
    texts, flags and what `exact_key` gives. The work may add findings, but not read earlier ones.
    """
    # As bytes, so that the memo keeps no request alive.
    key = work, tier.setting, exact_key(reads)
    part = _PARTS.get(key)
    if part is _PERSONAL:
        part = _PARTS.get((key, tier.request.agent, tier.rules.requester))
    if part is None:
        if (mark := hash(key)) in _SEEN:
            return _recorded(tier, key, work, arguments)
        _SEEN.keep(mark, True, 0)
        return work(*arguments)
    if not pay_all(tier.budgets, part.bills):
        # Where a budget runs out, only the work itself can tell at which point.
        return work(*arguments)
    report = tier.report
    report.notes += part.notes
    report.failed |= part.failed
    report.lacks_a_wanted_item |= part.lacks_a_wanted_item
    result: T = part.result
    return result


def _recorded(
    tier: Tier, key: tuple[object, ...], work: Callable[..., T], arguments: tuple[object, ...]
) -> T:
    report, budgets = tier.report, tier.budgets
    count, failed, lacks = len(report.notes), report.failed, report.lacks_a_wanted_item
    report.failed = report.lacks_a_wanted_item = False
    tabs = [budget.open_tab() for budget in budgets]
    result = work(*arguments)
    bills = [budget.close_tab(tab) for budget, tab in zip(budgets, tabs, strict=True)]
    part = _Part(result, report.notes[count:], report.failed, report.lacks_a_wanted_item)
    report.failed |= failed
    report.lacks_a_wanted_item |= lacks
    if not all(budget.is_repeatable and budget.left >= 0 for budget in budgets):
        return result
    packed, key_size = exact_key(part), _BYTES_PER_KEY + 2 * len(exact_key(key[1:]))
    names = tier.request.agent, tier.rules.requester
    # Requesters share a part unless it names one, perhaps in a message that was cut short.
    if _CUT in packed or any(name.encode() in packed for name in names):
        _PARTS.keep(key, _PERSONAL, key_size)
        key = key, *names
    drawn = tuple((place, bill) for place, bill in enumerate(bills) if bill)
    size = key_size + _BYTES_PER_PACKED_BYTE * len(packed) + sum(bill.size for _, bill in drawn)
    _PARTS.keep(key, replace(part, bills=drawn), size)
    return result
