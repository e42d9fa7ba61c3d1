"""What every part of the decision works from."""

from typing import NamedTuple

from capneg.engine._report import Report
from capneg.engine._rules import Rules
from capneg_schemas.budget import Budget
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.scopes.algebra import Algebra


class Tier(NamedTuple):
    """One attempt at agreement. `request` has this tier's replacements applied."""

    request: Request
    offer: Descriptor
    rules: Rules
    report: Report
    budget: Budget
    algebra: Algebra
