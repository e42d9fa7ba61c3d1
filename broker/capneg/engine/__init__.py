"""The decision: a pure function of a request, a descriptor and a policy. Internal to capneg."""

from typing import Final

from capneg.engine._judge import judge, judge_within, refuse_pair
from capneg.engine._report import Verdict
from capneg.engine._rules import Party, Rules

VERSION: Final = 1
"""Raise this with any change to what the engine answers: cached decisions are keyed on it."""

__all__ = ["VERSION", "Party", "Rules", "Verdict", "judge", "judge_within", "refuse_pair"]
