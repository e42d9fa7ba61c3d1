"""A bound on the work of one decision, in steps, so that every machine stops at the same point."""

from typing import Final

DECISION_STEPS: Final = 500_000
EXPLANATION_STEPS: Final = 200_000
"""A separate budget, so that the effort of explaining a decision never changes it."""


class TooComplex(Exception):
    """The budget ran out before the answer was known."""


class Budget:
    __slots__ = ("left",)

    def __init__(self, steps: int = DECISION_STEPS) -> None:
        self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooComplex
