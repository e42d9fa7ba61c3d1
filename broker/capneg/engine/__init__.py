"""The decision: a pure function of a request, a descriptor, a policy and the time. Internal."""

from typing import Final

from capneg.engine._calendar import next_sunset
from capneg.engine._judge import judge, judge_within, refuse_pair
from capneg.engine._profiles import expand
from capneg.engine._report import Verdict
from capneg.engine._rules import Party, Rules
from capneg.engine._survey import Row, survey

VERSION: Final = 2
"""Raise this with any change to what the engine answers: cached decisions are keyed on it."""

__all__ = [
    "VERSION",
    "Party",
    "Row",
    "Rules",
    "Verdict",
    "expand",
    "judge",
    "judge_within",
    "next_sunset",
    "refuse_pair",
    "survey",
]
