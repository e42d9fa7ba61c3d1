"""A grant's terms beside the schemas of real tools, for the gateways and for served functions."""

from capneg._tools.fit import (
    Misfit,
    Terms,
    fields_of,
    has_terms,
    misfits,
    objects_of,
    refuse_misfits,
)
from capneg._tools.limits import check_size, unmeasured_limits
from capneg._tools.narrowing import narrowed_tool, own_schema

__all__ = [
    "Misfit",
    "Terms",
    "check_size",
    "fields_of",
    "has_terms",
    "misfits",
    "narrowed_tool",
    "objects_of",
    "own_schema",
    "refuse_misfits",
    "unmeasured_limits",
]
