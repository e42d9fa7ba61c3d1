"""How many seeds the costliest property tests draw."""

import os


def seeds(usual, *, full):
    """`full` where FULL_SWEEP=1 is set."""
    return full if os.environ.get("FULL_SWEEP") == "1" else usual
