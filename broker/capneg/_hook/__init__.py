"""Check a coding agent's tool calls against a request, a grant or a bound manifest."""

from capneg._hook.call import read_call
from capneg._hook.check import check_call
from capneg._hook.settings import DEFAULT_REQUEST, Settings, is_content

__all__ = ["DEFAULT_REQUEST", "Settings", "check_call", "is_content", "read_call"]
