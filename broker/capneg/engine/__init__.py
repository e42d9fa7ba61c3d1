"""The decision: a pure function of a request, a descriptor, a policy and the time. Internal."""

from typing import Final

from capneg.engine._calendar import next_sunset
from capneg.engine._difference import Difference, contents, difference
from capneg.engine._judge import judge, judge_within, refusal, refuse_pair, tiers
from capneg.engine._meet import as_offer, following, inheriting, meet
from capneg.engine._pins import approval_command, awaiting, unapproved
from capneg.engine._profiles import expand
from capneg.engine._report import Reason, Verdict
from capneg.engine._review import excess, visible_part
from capneg.engine._rules import Errand, Party, Rules, subject_to_approval
from capneg.engine._survey import Row, survey

VERSION: Final = 5
"""Raise this with any change to what the engine answers: cached decisions are keyed on it."""

__all__ = [
    "VERSION",
    "Difference",
    "Errand",
    "Party",
    "Reason",
    "Row",
    "Rules",
    "Verdict",
    "approval_command",
    "as_offer",
    "awaiting",
    "contents",
    "difference",
    "excess",
    "expand",
    "following",
    "inheriting",
    "judge",
    "judge_within",
    "meet",
    "next_sunset",
    "refusal",
    "refuse_pair",
    "subject_to_approval",
    "survey",
    "tiers",
    "unapproved",
    "visible_part",
]
