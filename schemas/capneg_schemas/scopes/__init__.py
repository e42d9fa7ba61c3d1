"""Sets of paths: the pattern language, membership, and exact set algebra within a budget."""

from capneg_schemas.scopes.algebra import Algebra, Patterns
from capneg_schemas.scopes.automaton import bits
from capneg_schemas.scopes.budget import (
    DECISION_STEPS,
    EXPLANATION_STEPS,
    Bill,
    Budget,
    TooComplex,
    pay_all,
)
from capneg_schemas.scopes.paths import SetMatcher, is_forbidden, is_matched, normalise
from capneg_schemas.scopes.patterns import (
    check_pattern,
    escape,
    expand_braces,
    expanded_size,
    parse,
    split_literal,
    total_size,
)
from capneg_schemas.scopes.shortcuts import forbids_near

__all__ = [
    "DECISION_STEPS",
    "EXPLANATION_STEPS",
    "Algebra",
    "Bill",
    "Budget",
    "Patterns",
    "SetMatcher",
    "TooComplex",
    "bits",
    "check_pattern",
    "escape",
    "expand_braces",
    "expanded_size",
    "forbids_near",
    "is_forbidden",
    "is_matched",
    "normalise",
    "parse",
    "pay_all",
    "split_literal",
    "total_size",
]
