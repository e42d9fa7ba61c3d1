"""Check a coding agent's tool calls against a request, a grant or a bound manifest."""

from typing import TYPE_CHECKING

from capneg._hook.authority import PROVIDER
from capneg._hook.call import read_call
from capneg._hook.check import check_call
from capneg._hook.settings import DEFAULT_REQUEST, Settings, is_content
from capneg._hook.tools import own_names
from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._hook.saved_keys import budgets_of_token
    from capneg._hook.wrapped import unwrapped_twin
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._hook.saved_keys": ["budgets_of_token"],
            "capneg._hook.wrapped": ["unwrapped_twin"],
        },
    )

__all__ = [
    "DEFAULT_REQUEST",
    "PROVIDER",
    "Settings",
    "budgets_of_token",
    "check_call",
    "is_content",
    "own_names",
    "read_call",
    "unwrapped_twin",
]
