"""Check a coding agent's tool calls against a grant or a bound manifest."""

from capneg._hook.call import read_call
from capneg._hook.judge import judge
from capneg._hook.settings import Settings

__all__ = ["Settings", "judge", "read_call"]
