"""Keep the parts of a decision that met all their items: an agent's next request often differs
from its last only in its paths.

A part that is reused is charged for again, so the steps never show what was kept.
"""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from msgspec import Struct

from capneg.engine._report import Note
from capneg.engine._tier import Tier
from capneg_schemas.canonical import encode
from capneg_schemas.kept import Bounded

T = TypeVar("T")


class _Part(Struct, frozen=True):
    result: Any
    notes: list[Note]
    steps: int


_PARTS: Final[Bounded[tuple[object, ...], _Part]] = Bounded(8 << 20)


def reused(work: Callable[..., T], tier: Tier, *arguments: object, reads: object) -> T:
    """`work(tier, *arguments)`, whose result nobody may change.

    `reads` is all that it takes from the request and the offer, when every item is met.
    """
    if tier.rules.once or not tier.calendar.is_blank:
        return work(tier, *arguments)
    rules, budget, notes = tier.rules, tier.budget, tier.report.notes
    inputs = encode((arguments, reads, tier.report.tier, rules.policy is None, rules.unapproved))
    key = work, rules.pool.mark, inputs
    result: T
    if part := _PARTS.get(key):
        budget.spend(part.steps)
        notes += part.notes
        result = part.result
        return result
    left, earlier = budget.left, len(notes)
    result = work(tier, *arguments)
    added = notes[earlier:]
    if all(note.complete.code == "met" for note in added):
        texts = sum(len(note.complete.message) for note in added)
        size = 1000 + 24 * len(inputs) + 400 * len(added) + 4 * texts
        _PARTS.keep(key, _Part(result, added, left - budget.left), size)
    return result
