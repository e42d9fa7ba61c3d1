"""Statements about a call's arguments: the one check of a call, and their exact algebra."""

from capneg_schemas.arguments.algebra import conjoin, includes, meet, narrowed, widen
from capneg_schemas.arguments.checking import (
    ArgumentDenied,
    PathTest,
    check_arguments,
    check_unambiguous,
    is_required,
    is_within,
    rule_for,
)
from capneg_schemas.arguments.wording import describe_budget, describe_rule, describe_statement

__all__ = [
    "ArgumentDenied",
    "PathTest",
    "check_arguments",
    "check_unambiguous",
    "conjoin",
    "describe_budget",
    "describe_rule",
    "describe_statement",
    "includes",
    "is_required",
    "is_within",
    "meet",
    "narrowed",
    "rule_for",
    "widen",
]
