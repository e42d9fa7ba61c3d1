"""How many seeds the costliest property tests draw."""

import os

import pytest

_IS_FULL = os.environ.get("FULL_SWEEP") == "1"

FEW_SEEDS = os.environ.get("FEW_SEEDS") == "1" and not _IS_FULL
"""Set in the first tier. The second runs the tests marked `sampled` again, with all usual seeds."""

needs_usual_seeds = pytest.mark.skipif(FEW_SEEDS, reason="the second tier judges the whole sample")
"""For a test of the generators: that their sample has enough of each kind of case."""


def seeds(usual, *, full, few=None):
    """`full` where FULL_SWEEP=1 is set. A test that gives `few` must be marked `sampled`."""
    if _IS_FULL:
        return full
    return few if FEW_SEEDS and few is not None else usual
