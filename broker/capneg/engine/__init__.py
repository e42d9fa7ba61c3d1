"""The decision: a pure function of a request, a descriptor, a policy and the time. Internal.

Start at `judge`. It tries each tier of the request in turn, and in each agrees on five things:

1. the protocol, options and features (`_choice`, with `_protocols`, `_constraints` and `_solver`);
2. the limits and the model (`_limits`);
3. the tools with their pins, and the skills (`_names`);
4. the paths (`_scope`);
5. what a call may say, its budgets and its confirmation (`_calls`, with `_restrictions`).

Each asks `_rules` what the policy says, and records a finding for every item in `_findings`. All
work is charged to a budget of steps, so a hard request is refused at the same point everywhere.
`_parts` remembers the work on each part, with its steps, for requests that differ elsewhere.
Where verified capabilities are required, `_verification` holds the offer to what a probe saw.
"""

from typing import Final

from capneg.engine._approvals import approval_command, awaiting, by_tool, definitions_in, unapproved
from capneg.engine._comparison import Difference, Row, contents, difference, survey
from capneg.engine._constraints import Truth, clauses_of
from capneg.engine._deprecations import next_sunset
from capneg.engine._findings import Reason, Verdict
from capneg.engine._judge import judge, judge_within, refusal, refuse_pair, tiers
from capneg.engine._merging import as_offer, expand, following, inheriting, meet, pool
from capneg.engine._parts import fingerprint_of
from capneg.engine._protocols import speaks
from capneg.engine._revalidation import excess, visible_part
from capneg.engine._rules import (
    KINDS,
    NEEDS_APPROVAL,
    ExchangeContext,
    Kind,
    MergedRules,
    Party,
    Rules,
    name_set,
    names_of,
    subject_to_approval,
)
from capneg.engine._solver import Clash, Clause, solve
from capneg.engine._verification import UNVERIFIED, Verification, assume_verified

VERSION: Final = 10
"""Raise this with any change to what the engine answers: cached decisions are keyed on it."""

__all__ = [
    "KINDS",
    "NEEDS_APPROVAL",
    "UNVERIFIED",
    "VERSION",
    "Clash",
    "Clause",
    "Difference",
    "ExchangeContext",
    "Kind",
    "MergedRules",
    "Party",
    "Reason",
    "Row",
    "Rules",
    "Truth",
    "Verdict",
    "Verification",
    "approval_command",
    "as_offer",
    "assume_verified",
    "awaiting",
    "by_tool",
    "clauses_of",
    "contents",
    "definitions_in",
    "difference",
    "excess",
    "expand",
    "fingerprint_of",
    "following",
    "inheriting",
    "judge",
    "judge_within",
    "meet",
    "name_set",
    "names_of",
    "next_sunset",
    "pool",
    "refusal",
    "refuse_pair",
    "solve",
    "speaks",
    "subject_to_approval",
    "survey",
    "tiers",
    "unapproved",
    "visible_part",
]
