"""The arguments of `capneg hook`."""

import argparse
from typing import Final

from capneg_ops.arguments.shared import KEY_VARIABLE, Add, setting

# Claude Code lets a call through once its hook times out, and the plugin gives it 60 s.
_MOST_SECONDS: Final = 50


def add_commands(add: Add) -> None:
    command = add("hook", "check a Claude Code tool call, as a PreToolUse hook", "hook:run")
    command.epilog = "Exit codes: 0 no objection or a question, 2 blocked. Every failure blocks."
    setting(command, "--binding", "FILE", "a bound manifest, from `capneg negotiate bind`")
    setting(command, "--secret-key-file", "FILE", f"the binding's key, if not in {KEY_VARIABLE}")
    setting(command, "--grant", "FILE", "a grant's token, or a file that holds it")
    setting(command, "--creds", "FILE", "its provider's credentials, to see revocations")
    setting(command, "--key", "FILE", "the provider's private key, if enrolled with its own")
    setting(command, "--jwks", "FILE", "the broker's keys, to verify it with no broker")
    setting(command, "--subagents", "FOLDER", "a binding or a grant for each type of subagent")
    setting(command, "--maps", "FOLDER", "a path map for each MCP server, from `capneg mcp map`")
    setting(command, "--no-files", "SERVERS", "the MCP servers that touch no files, with commas")
    deadline = "block after this long; default: 10"
    setting(command, "--hook-timeout", "SECONDS", deadline, type=_seconds, default="10")


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= _MOST_SECONDS:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, up to {_MOST_SECONDS}")
