"""Rewrite one server's entry so that it starts `capneg mcp wrap`, and rewrite it back."""

import itertools
import json
import os
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, Final, NamedTuple

from capneg._readers import OWN_FOLDER, PROJECT_VARIABLE, Wrapper, locate, read_text, wrapper_of
from capneg_ops.protect import json_edits as edit
from capneg_ops.protect.configuration import WORKSPACE, Configuration, Server, fingerprint, words_of
from capneg_ops.protect.secrets import (
    as_variables,
    is_secret_header,
    is_secret_variable,
    read_variables,
)
from capneg_schemas.documents import derive_agent_name

REQUEST_ENDING: Final = ".request.yaml"
MAP_ENDING: Final = ".map.yaml"

_HEADERS_VARIABLE: Final = "CAPNEG_HEADERS"
_TRANSPORTS: Final = (None, "stdio", "local", "http", "sse", "streamable-http", "streamableHttp")
_KINDS: Final = {"command": str, "args": list, "url": str, "env": dict, "headers": dict}
OAUTH: Final = "it signs in through the client's own OAuth, which capneg cannot do for it"


class Wrapped(NamedTuple):
    text: str
    private_files: dict[Path, bytes]
    moved: list[str]
    """The names of the variables or headers that go into those."""


def obstacle(entry: Any) -> str | None:
    """Why the entry cannot be wrapped, as far as it shows that itself."""
    if not isinstance(entry, dict):
        return "its entry is not an object"
    for key, kind in _KINDS.items():
        if entry.get(key) is not None and not isinstance(entry[key], kind):
            what = {str: "text", list: "a list", dict: "an object"}[kind]
            return f"its {key!r} is not {what}"
    if entry.get("type") not in _TRANSPORTS:
        return f"capneg does not speak the transport {str(entry['type'])[:40]!r}"
    if bool((entry.get("command") or "").strip()) == bool(entry.get("url")):
        return "it must have either a 'command' or a 'url'"
    if entry.keys() & {"oauth", "auth"}:
        return OAUTH
    for name, value in (entry.get("headers") or {}).items():
        if not re.fullmatch(r"[!-9;-~]+:[\t -~]*", f"{name}:{value}"):
            return f"its header {name[:40]!r} is not one line of ASCII"
    if "headersHelper" in entry:
        return "its headers come from a helper that only the client runs"
    return None


def own_wrapper(entry: Any) -> Wrapper | None:
    """That of an entry which `protect` wrote, and not the user."""
    wrapper = wrapper_of(entry)
    request = (wrapper and wrapper.value_of("--request")) or ""
    is_ours = request.endswith(REQUEST_ENDING) and OWN_FOLDER in request.split("/")
    return wrapper if is_ours else None


def reference(configuration: Configuration, path: Path) -> str:
    """How the configuration names a file of capneg's. A shared one has no absolute path."""
    if configuration.project is None:
        return str(path)
    relative = path.relative_to(configuration.project)
    return f"{WORKSPACE}/{relative}" if configuration.expands_workspace else str(relative)


def wrapped(
    configuration: Configuration, server: Server, program: str, *, follows_project: bool
) -> Wrapped:
    """`follows_project` says that its request is relative to whichever project is open."""
    text, entry = server.text, server.entry
    drafts = reference(configuration, configuration.drafts_of(server))
    words = ["mcp", "wrap", "--agent", derive_agent_name(server.name)]
    words += ["--request", drafts + REQUEST_ENDING, "--paths", drafts + MAP_ENDING]
    if follows_project and configuration.expands_workspace:
        text = edit.with_inner_member(text, "env", PROJECT_VARIABLE, WORKSPACE)
    if own := words_of(entry):
        variables = _movable(entry)
        files = {}
        if variables:
            place = _new_file(configuration, server, "env")
            files[Path(locate(place))] = as_variables(variables).encode()
            words += ["--env-file", place]
        text = _blanked(text, variables)
        words += ["--", *own[: len(own) - len(entry.get("args") or ())]]
        text = edit.with_member(text, "command", program)
        text = edit.with_first_items(text, "args", words, after="command")
        return Wrapped(text, files, [*variables])

    headers = {k: str(v) for k, v in (entry.get("headers") or {}).items() if v is not None}
    # A value with a variable in it is the client's to fill in, so it must stay in this file.
    secret = {k: v for k, v in headers.items() if is_secret_header(k, v) and "${" not in v}
    files = {}
    if secret:
        place = _new_file(configuration, server, "headers")
        files[Path(locate(place))] = f"{_as_lines(secret)}\n".encode()
        words += ["--headers-file", place]
    if rest := {name: value for name, value in headers.items() if name not in secret}:
        text = edit.with_inner_member(text, "env", _HEADERS_VARIABLE, _as_lines(rest))
    if "type" in entry:
        text = edit.with_member(text, "type", "stdio")
    text = edit.with_member(text, "command", program, after="url")
    text = edit.with_member(text, "args", [*words, "--upstream", entry["url"]], after="command")
    text = edit.without_member(edit.without_member(text, "url"), "headers")
    return Wrapped(text, files, [*secret])


def rotated(configuration: Configuration, server: Server, wrapper: Wrapper) -> Wrapped | None:
    """A wrapped entry, less the secrets that were written into it since. None if there are none."""
    old = wrapper.value_of("--env-file") or ""
    if not (wrapper.command and old.startswith(f"~/{OWN_FOLDER}/env/")):
        return None
    path = Path(locate(old))
    kept = read_variables(path)
    if not (variables := _movable(server.entry, kept)):
        return None
    text = _blanked(server.text, variables)
    is_shared = sum(old in each.text for each in configuration.servers) > 1
    if is_shared or not is_own_file(configuration, path):
        new = _new_file(configuration, server, "env")
        if json.dumps(old) not in text:
            return None
        text, path = text.replace(json.dumps(old), json.dumps(new)), Path(locate(new))
    return Wrapped(text, {path: as_variables(kept | variables).encode()}, [*variables])


def unwrapped(server: Server, wrapper: Wrapper, transport: str | None = None) -> str:
    """The entry as it is now, less the gateway. `transport` is the `type` that it once had."""
    text, entry = server.text, server.entry
    text = edit.without_inner_member(text, "env", PROJECT_VARIABLE)
    path = secrets_file_of(wrapper)
    path = path if path and path.exists() else None
    if wrapper.command:
        for name, value in (read_variables(path) if path else {}).items():
            if (entry.get("env") or {}).get(name) in (None, ""):
                text = edit.with_inner_member(text, "env", name, value)
        count = len(entry["args"]) - len(wrapper.command) + 1
        text = edit.without_first_items(text, "args", count)
        return edit.with_member(text, "command", wrapper.command[0])

    url = wrapper.value_of("--upstream") or ""
    written = [
        read_text(path)[0] if path else "",
        (entry.get("env") or {}).get(_HEADERS_VARIABLE, ""),
        _as_lines(entry.get("headers") or {}),
    ]
    lines = (line.partition(":") for line in "\n".join(written).splitlines() if line.strip())
    text = edit.with_member(text, "url", url, after="command")
    if headers := {name.strip(): value.strip() for name, _, value in lines}:
        text = edit.with_member(text, "headers", headers, after="url")
    if "type" in entry:
        usual = "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
        text = edit.with_member(text, "type", transport or usual)
    text = edit.without_inner_member(text, "env", _HEADERS_VARIABLE)
    return edit.without_member(edit.without_member(text, "command"), "args")


def is_own_file(configuration: Configuration, path: Path) -> bool:
    """Whether that file of secrets was made for this configuration. A clone has its original's."""
    return path.parent.parent == Path.home() / OWN_FOLDER and _mark(configuration) in path.name


def secrets_file_of(wrapper: Wrapper) -> Path | None:
    name = wrapper.value_of("--env-file" if wrapper.command else "--headers-file")
    return Path(locate(name)) if name else None


def _new_file(configuration: Configuration, server: Server, kind: str) -> str:
    """For secrets. One that exists may be that of a renamed entry, or of a clone's."""
    stem = f"~/{OWN_FOLDER}/{kind}/{derive_agent_name(server.name)}{_mark(configuration)}"
    places = (stem + fingerprint(*server.keys, str(count)) for count in itertools.count())
    return next(place for place in places if not os.path.lexists(locate(place)))


def _mark(configuration: Configuration) -> str:
    return f"-{fingerprint(str(configuration.path.resolve()))}-"


def _movable(entry: dict[str, Any], known: Container[str] = ()) -> dict[str, str]:
    """Its secret variables, and those that are `known` to be."""
    return {
        name: value
        for name, value in (entry.get("env") or {}).items()
        if value and isinstance(value, str) and _can_move(name, value)
        if name in known or is_secret_variable(name, value)
    }


def _blanked(text: str, names: Iterable[str]) -> str:
    """An empty value keeps the client's own variable of that name from overriding the file."""
    for name in names:
        text = edit.with_inner_member(text, "env", name, "")
    return text


def _can_move(name: str, value: str) -> bool:
    """Not what the client fills in, what capneg itself reads, or what that file cannot spell."""
    is_plain = re.fullmatch(r"(?!CAPNEG_)[\w.-]+", name) and not value.endswith("\\")
    return bool(is_plain) and "${" not in value and value.replace("\n", "").isprintable()


def _as_lines(headers: dict[str, str]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in headers.items())
