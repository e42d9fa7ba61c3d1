"""`capneg hook`. Only exit code 2 stops Claude Code, so every failure must end in it.

It never answers "allow", which would skip the user's own permission prompts.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capneg._messages import printable
from capneg_ops.cli._flags import SECRET_KEY_VARIABLE, AddCommand, env_flag, label_flag, read_labels
from capneg_schemas.errors import Denied, Error, InvalidInput

if TYPE_CHECKING:
    from capneg._hook import Settings


# Claude Code lets a call through once its hook times out, and the plugin gives it 60 s.
_MOST_SECONDS: Final = 50

NO_OBJECTION: Final = 0
BLOCKED: Final = 2


def add_commands(add: AddCommand) -> None:
    command = add("hook", "check a Claude Code tool call, as a PreToolUse hook", run_hook)
    command.epilog = "Exit codes: 0 no objection or a question, 2 blocked. Every failure blocks."
    env_flag(command, "--request", "FILE", "what the agent may do; default: .capneg/hook.yaml")
    env_flag(command, "--policy", "FILE", "the operator's rules, which the request must meet")
    for side in ("requester", "provider"):
        label_flag(command, f"--{side}-label", f"a label of the {side}, for the policy")
    env_flag(command, "--binding", "FILE", "a bound manifest, from `capneg negotiate bind`")
    env_flag(
        command, "--secret-key-file", "FILE", f"the binding's key, if not in {SECRET_KEY_VARIABLE}"
    )
    env_flag(command, "--grant", "FILE", "a grant's token, or a file that holds it")
    env_flag(command, "--creds", "FILE", "its provider's credentials, to see revocations")
    env_flag(command, "--key", "FILE", "the provider's private key, if enrolled with its own")
    env_flag(command, "--jwks", "FILE", "the broker's keys, to verify it with no broker")
    env_flag(command, "--subagents", "FOLDER", "a request, binding or grant for each subagent type")
    env_flag(command, "--maps", "FOLDER", "a path map for each MCP server, from `capneg mcp map`")
    env_flag(command, "--no-files", "SERVERS", "the MCP servers that touch no files, with commas")
    deadline = "block after this long; default: 10"
    env_flag(command, "--hook-timeout", "SECONDS", deadline, type=_seconds, default="10")


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) <= _MOST_SECONDS:
            return seconds
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0, up to {_MOST_SECONDS}")


def run_hook(arguments: Namespace) -> int:
    watchdog = threading.Timer(arguments.hook_timeout, _give_up, [arguments.hook_timeout])
    try:
        watchdog.start()
        # Imported here, so that a broken installation blocks too.
        from capneg._hook import check_call, read_call
        from capneg._readers import read_text

        if arguments.creds:
            from capneg_ops.process import show_warnings

            show_warnings()
        if question := check_call(read_call(read_text("-")[0]), _settings(arguments)):
            _ask(question)
    except Denied as error:
        return _block(f"denied ({error.code}): {error}")
    except Error as error:
        return _block(f"blocked, as the call could not be checked ({error.code}): {error}")
    except BaseException as error:  # noqa: BLE001
        return _block(f"blocked, as the hook failed (internal): {error!r}")
    finally:
        watchdog.cancel()
    return NO_OBJECTION


def _settings(arguments: Namespace) -> Settings:
    from capneg._hook import DEFAULT_REQUEST, Settings, is_content
    from capneg._readers import find_in_project, read_text

    def path_of(value: str | None) -> str | None:
        if not value:
            return None
        # Not from the working directory, which moves with the agent.
        project = os.environ.get("CLAUDE_PROJECT_DIR", "")
        return str(Path(project, Path(value).expanduser()).absolute())

    def content_or_path(value: str | None) -> str | None:
        return value if value and is_content(value) else path_of(value)

    key_file = path_of(arguments.secret_key_file)
    key = read_text(key_file)[0].rstrip("\r\n") if key_file else os.environ.get(SECRET_KEY_VARIABLE)
    # An empty name, as from an unset shell variable, must not pass for one that was left out.
    if "" in (arguments.request, arguments.policy):
        raise InvalidInput("--request and --policy each need a file's name", code="usage")
    is_named = arguments.request or arguments.binding or arguments.grant
    # The variable is also the worker's, so a shell that has a grant may export it for that.
    is_for_a_worker = (arguments.binding or arguments.grant) and (
        arguments.policy == os.environ.get("CAPNEG_POLICY")
    )
    return Settings(
        request=path_of(arguments.request) if is_named else find_in_project(DEFAULT_REQUEST),
        policy=None if is_for_a_worker else path_of(arguments.policy),
        labels=(
            read_labels(arguments.requester_label, "--requester-label"),
            read_labels(arguments.provider_label, "--provider-label"),
        ),
        binding=path_of(arguments.binding),
        secret_key=key,
        secret_key_file=key_file,
        grant=content_or_path(arguments.grant),
        jwks=path_of(arguments.jwks),
        creds=content_or_path(arguments.creds),
        key=path_of(arguments.key),
        subagents=path_of(arguments.subagents),
        maps=path_of(arguments.maps),
        no_files=tuple((arguments.no_files or "").replace(",", " ").split()),
        project=os.environ.get("CLAUDE_PROJECT_DIR") or None,
        broker_seconds=arguments.hook_timeout / 2,
    )


def _ask(question: str) -> None:
    answer = {
        "hookEventName": "PreToolUse",
        "permissionDecision": "ask",
        "permissionDecisionReason": f"capneg: {printable(question)}",
    }
    print(json.dumps({"hookSpecificOutput": answer}), flush=True)


def _block(reason: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        print(f"capneg: {printable(reason)}", file=sys.stderr, flush=True)
    return BLOCKED


def _give_up(seconds: float) -> None:
    # The main thread may be stuck in a read, and would not hear of an exception.
    cause = f"it took {seconds:g} s; give a search a narrower path, or add -n COUNT to a git log"
    os._exit(_block(f"blocked, as the call could not be checked (timeout): {cause}"))
