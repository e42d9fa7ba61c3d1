"""`capneg hook`. Only exit code 2 stops Claude Code, so every failure must end in it.

It never answers "allow", which would skip the user's own permission prompts.
"""

import contextlib
import json
import os
import sys
import threading
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capneg._messages import printable
from capneg._readers.files import read_text
from capneg_ops.arguments.shared import KEY_VARIABLE
from capneg_ops.output import show_warnings
from capneg_schemas.errors import Denied, Error

if TYPE_CHECKING:
    from capneg._hook import Settings

NO_OBJECTION: Final = 0
BLOCKED: Final = 2


def run(arguments: Namespace) -> int:
    watchdog = threading.Timer(arguments.hook_timeout, _give_up, [arguments.hook_timeout])
    try:
        watchdog.start()
        # Imported here, so that a broken installation blocks too.
        from capneg._hook import judge, read_call

        if arguments.creds:
            show_warnings()
        if doubt := judge(read_call(read_text("-")[0]), _settings(arguments)):
            _ask(doubt)
    except Denied as error:
        return _block(f"denied ({error.code}): {error}")
    except Error as error:
        return _block(f"blocked, as the call could not be checked ({error.code}): {error}")
    except BaseException as error:  # noqa: BLE001
        return _block(f"blocked, as the hook failed (internal): {error!r}")
    finally:
        watchdog.cancel()
    return NO_OBJECTION


def _settings(arguments: Namespace) -> "Settings":
    from capneg._hook.settings import Settings, is_content

    def place(value: str | None) -> str | None:
        if not value:
            return None
        # Not from the working directory, which moves with the agent.
        project = os.environ.get("CLAUDE_PROJECT_DIR", "")
        return str(Path(project, Path(value).expanduser()).absolute())

    def content_or_place(value: str | None) -> str | None:
        return value if value and is_content(value) else place(value)

    key_file = place(arguments.secret_key_file)
    key = read_text(key_file)[0].rstrip("\r\n") if key_file else os.environ.get(KEY_VARIABLE)
    return Settings(
        binding=place(arguments.binding),
        secret_key=key,
        secret_key_file=key_file,
        grant=content_or_place(arguments.grant),
        jwks=place(arguments.jwks),
        creds=content_or_place(arguments.creds),
        key=place(arguments.key),
        subagents=place(arguments.subagents),
        maps=place(arguments.maps),
        no_files=tuple((arguments.no_files or "").replace(",", " ").split()),
        project=os.environ.get("CLAUDE_PROJECT_DIR") or None,
        broker_seconds=arguments.hook_timeout / 2,
    )


def _ask(doubt: str) -> None:
    answer = {
        "hookEventName": "PreToolUse",
        "permissionDecision": "ask",
        "permissionDecisionReason": f"capneg: {printable(doubt)}",
    }
    print(json.dumps({"hookSpecificOutput": answer}), flush=True)


def _block(reason: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        print(f"capneg: {printable(reason)}", file=sys.stderr, flush=True)
    return BLOCKED


def _give_up(seconds: float) -> None:
    # The main thread may be stuck in a read, and would not hear of an exception.
    os._exit(_block(f"blocked, as the call could not be checked (timeout): it took {seconds:g} s"))
