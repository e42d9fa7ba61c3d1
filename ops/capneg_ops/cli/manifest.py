"""`capneg manifest` and `capneg negotiate`: signed manifests, and the file-based handshake.

They keep the conventions that scripts know from `agent-capability-negotiation`: sorted JSON in
UTF-8, and exit code 1 for every failure but wrong usage.
"""

from __future__ import annotations

import functools
import io
import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Final, TypeVar

from capneg_ops.cli._flags import (
    AddCommand,
    Handler,
    json_flag,
    optional_secret_key,
    required_secret_key,
    secret_key_flags,
)
from capneg_ops.output import Exit
from capneg_schemas.errors import Error, InvalidInput

if TYPE_CHECKING:
    from capneg.manifest import CapabilityManifest, Negotiation


T = TypeVar("T")

_FILE_FLAGS: Final = (
    *("manifest", "manifest_a", "manifest_b", "negotiation"),
    *("requirements", "token_file", "secret_key_file"),
)
_DELIMITERS: Final = re.compile(r"\[[^][/]*]|[{,}]")


def add_commands(add: AddCommand) -> None:
    _add_manifest(_group(add, "manifest", "make, check and compare signed manifests"))
    _add_negotiate(_group(add, "negotiate", "run the file-based handshake, a step at a time"))


def _add_manifest(add: AddCommand) -> None:
    _create_flags(add("create", "print a new manifest, signed if there is a key", run_create))
    _verify_flags(add("verify", "check a manifest's signature and its dates", run_verify))
    _diff_flags(add("diff", "show what differs between two manifests", run_diff))
    _tokenize_flags(add("tokenize", "print a manifest as one URL-safe word", run_tokenize))
    _untokenize_flags(
        add("untokenize", "check a token, and print the manifest in it", run_untokenize)
    )


def _add_negotiate(add: AddCommand) -> None:
    _query_flags(add("query", "open a negotiation", run_query))
    _advertise_flags(add("advertise", "answer a query with the subagent's manifest", run_advertise))
    _bind_flags(add("bind", "agree on a scope within the advertised one", run_bind))
    _reject_flags(add("reject", "end a negotiation that is not bound", run_reject))
    _status_flags(add("status", "show a negotiation's state, and whether it holds", run_status))
    _diff_report_flags(
        add("diff-report", "compare what a task needs with what a manifest offers", run_diff_report)
    )


def _group(add: AddCommand, group: str, summary: str) -> AddCommand:
    """Unlike our other groups, one with no subcommand shows its help, as scripts expect of it."""
    parser = add(group, summary, _show_help)
    parser.set_defaults(show_help=parser.print_help)
    commands = parser.add_subparsers(metavar="COMMAND")

    def add_command(name: str, summary: str, handler: Handler) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        json_flag(command)
        return command

    return add_command


def _show_help(arguments: Namespace) -> Exit:
    arguments.show_help()
    return Exit.SUCCESS


def _script_command(run: Handler) -> Handler:
    """Print UTF-8, and exit with 1 for every failure but wrong usage."""

    @functools.wraps(run)
    def reporting(arguments: Namespace) -> int:
        if [getattr(arguments, flag, None) for flag in _FILE_FLAGS].count("-") > 1:
            raise _usage("only one file can come from standard input")
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        try:
            return run(arguments)
        except Error as error:
            if error.code == "usage":
                raise
            print(f"error: {error}", file=sys.stderr)
            if arguments.json:
                print(_as_json({"error": {"code": error.code, "message": str(error)}}))
            return Exit.REFUSED

    return reporting


def _create_flags(command: ArgumentParser) -> None:
    command.add_argument("--agent-id", metavar="ID", required=True)
    _list_flag(command, "--tools", "NAME or NAME:QUALIFIER", required=True)
    _list_flag(command, "--scope-read", "patterns that may be read; !PATTERN subtracts")
    _list_flag(command, "--scope-write", "patterns that may be written; !PATTERN subtracts")
    _list_flag(command, "--forbid", "patterns that are off limits, with all beneath them")
    _list_flag(command, "--skills", "the agent's skills")
    command.add_argument("--model", metavar="NAME", default="")
    command.add_argument("--context-window-tokens", metavar="N", type=int, default=0)
    command.add_argument("--ttl-seconds", metavar="N", type=int, default=3600, help="default: 3600")
    command.add_argument("--version-str", metavar="V", default="1.0.0", help="the agent's own")
    command.add_argument("--schema-version", metavar="V", default="1.0.0", help="the format's")
    secret_key_flags(command)


@_script_command
def run_create(arguments: Namespace) -> Exit:
    from capneg.manifest import create_manifest, scope_warnings

    key = optional_secret_key(arguments)
    manifest = create_manifest(
        arguments.agent_id,
        _last_list(arguments.tools, "--tools"),
        version=arguments.version_str,
        schema_version=arguments.schema_version,
        scope={
            "read": _last_list(arguments.scope_read, "--scope-read"),
            "write": _last_list(arguments.scope_write, "--scope-write"),
            "forbid": _all_lists(arguments.forbid),
        },
        model=arguments.model,
        context_window_tokens=arguments.context_window_tokens,
        skills=_last_list(arguments.skills, "--skills"),
        ttl_seconds=arguments.ttl_seconds,
        secret_key=key or "",
    )
    _warn(*scope_warnings(manifest.scope))
    if key is None:
        _warn("no secret key was given, so the manifest is not signed")
    return _show(manifest.to_dict())


def _verify_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--manifest")
    _dates_flag(command)
    unsigned = "accept a manifest with no signature; a wrong one still fails"
    command.add_argument("--no-require-signature", action="store_true", help=unsigned)
    secret_key_flags(command)


@_script_command
def run_verify(arguments: Namespace) -> Exit:
    from capneg.manifest import verify_manifest

    key = required_secret_key(arguments)
    manifest = _read_manifest(arguments.manifest)
    valid, reason = verify_manifest(
        manifest,
        key,
        check_ttl=not arguments.no_check_ttl,
        require_signature=not arguments.no_require_signature,
    )
    result = {"valid": valid, "reason": reason}
    if valid:
        return _show(result | {"agent_id": manifest.agent_id})
    print(_as_json(result), file=sys.stdout if arguments.json else sys.stderr)
    return Exit.REFUSED


def _diff_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--manifest-a")
    _file_flag(command, "--manifest-b")


@_script_command
def run_diff(arguments: Namespace) -> Exit:
    from capneg.manifest import diff_manifests

    a, b = _read_manifest(arguments.manifest_a), _read_manifest(arguments.manifest_b)
    return _show(diff_manifests(a, b).to_dict())


def _tokenize_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--manifest")
    secret_key_flags(command)


@_script_command
def run_tokenize(arguments: Namespace) -> Exit:
    from capneg.manifest import tokenize_manifest

    key = required_secret_key(arguments)
    manifest = _read_manifest(arguments.manifest)
    token = tokenize_manifest(manifest, key)
    if not manifest.signature:
        _warn("the manifest had no signature, so it was signed as it stands")
    print(_as_json({"token": token}) if arguments.json else token)
    return Exit.SUCCESS


def _untokenize_flags(command: ArgumentParser) -> None:
    command.add_argument("--token", metavar="TOKEN", help="wins over --token-file")
    _file_flag(command, "--token-file", required=False)
    _dates_flag(command)
    secret_key_flags(command)


@_script_command
def run_untokenize(arguments: Namespace) -> Exit:
    from capneg._readers import read_text
    from capneg.manifest import untokenize_manifest

    if arguments.token is None and arguments.token_file is None:
        raise _usage("give the token with --token or --token-file")
    key = required_secret_key(arguments)
    token = arguments.token or ""
    if not token and arguments.token_file is not None:
        token = read_text(arguments.token_file)[0]
    return _show(untokenize_manifest(token, key, check_ttl=not arguments.no_check_ttl).to_dict())


def _query_flags(command: ArgumentParser) -> None:
    command.add_argument("--parent-id", metavar="ID", required=True)
    command.add_argument("--subagent-id", metavar="ID", required=True)


@_script_command
def run_query(arguments: Namespace) -> Exit:
    from capneg import manifest as handshake

    return _show(handshake.issue_query(arguments.parent_id, arguments.subagent_id).to_dict())


def _advertise_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--negotiation")
    _file_flag(command, "--manifest")
    secret_key_flags(command)


@_script_command
def run_advertise(arguments: Namespace) -> Exit:
    from capneg import manifest as handshake
    from capneg.manifest import check_signature

    key = optional_secret_key(arguments)
    negotiation, manifest = _negotiation(arguments), _read_manifest(arguments.manifest)
    if key is not None:
        check_signature(manifest, key)
    handshake.advertise(negotiation, manifest)
    _warn_if_out_of_date(manifest)
    return _show(negotiation.to_dict())


def _bind_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--negotiation")
    _list_flag(command, "--agreed-scope-read", "patterns that may be read")
    _list_flag(command, "--agreed-scope-write", "patterns that may be written")
    _list_flag(command, "--agreed-forbid", "patterns to forbid beyond the manifest's own")
    lifetime = "default: 3600; never past the manifest's expiry"
    command.add_argument(
        "--binding-ttl-seconds", metavar="N", type=int, default=3600, help=lifetime
    )
    secret_key_flags(command)


@_script_command
def run_bind(arguments: Namespace) -> Exit:
    from capneg import manifest as handshake
    from capneg.manifest import negations, scope_warnings
    from capneg_schemas.documents import ACCESSES

    key = optional_secret_key(arguments)
    negotiation = handshake.bind(
        _negotiation(arguments),
        agreed_scope_read=_last_list(arguments.agreed_scope_read, "--agreed-scope-read"),
        agreed_scope_write=_last_list(arguments.agreed_scope_write, "--agreed-scope-write"),
        agreed_forbid=_all_lists(arguments.agreed_forbid),
        binding_ttl_seconds=arguments.binding_ttl_seconds,
        secret_key=key or "",
    )
    agreed = negotiation.agreed_scope
    _warn(*scope_warnings(agreed))
    if any(negations(agreed[access]) for access in ACCESSES):
        _warn("enforce this binding with capneg: other readers take its '!' entries as grants")
    if key is None:
        _warn("no secret key was given: the signature was not checked, and the binding has no MAC")
    return _show(negotiation.to_dict())


def _reject_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--negotiation")
    command.add_argument("--reason", metavar="TEXT", required=True)
    command.add_argument("--party", choices=("parent", "subagent"), default="parent")


@_script_command
def run_reject(arguments: Namespace) -> Exit:
    from capneg import manifest as handshake

    negotiation = _negotiation(arguments)
    return _show(handshake.reject(negotiation, arguments.reason, arguments.party).to_dict())


def _status_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--negotiation")
    rigour = command.add_mutually_exclusive_group()
    strict = "also fail if there is no key, or no binding"
    rigour.add_argument("--require-mac", action="store_true", help=strict)
    lax = "accept a binding with no MAC, whose scope and expiry the key does not cover"
    rigour.add_argument("--accept-weak-binding", action="store_true", help=lax)
    secret_key_flags(command)


@_script_command
def run_status(arguments: Namespace) -> Exit:
    key = optional_secret_key(arguments)
    found = _negotiation(arguments).status(
        secret_key=key,
        require_mac=arguments.require_mac,
        accept_weak_binding=arguments.accept_weak_binding,
    )
    if key is None:
        _warn("no secret key was given, so no signature, tag or MAC was checked")
    if found["problem"]:
        print(f"error: {found['verdict']}: {found['problem']}", file=sys.stderr)
    if key and found["state"] == "bound" and found["verdict"] == "binding_not_authenticated":
        print("to trust the file as it is, give --accept-weak-binding", file=sys.stderr)
    return _show(found, failed=found["verdict"] != "valid")


def _diff_report_flags(command: ArgumentParser) -> None:
    _file_flag(command, "--manifest")
    command.add_argument("--requirements", metavar="FILE", help="replaces the --requires flags")
    _list_flag(command, "--requires-tools", "tools that the task needs")
    _list_flag(command, "--requires-scope-read", "patterns that it must read")
    _list_flag(command, "--requires-scope-write", "patterns that it must write")
    _list_flag(command, "--requires-forbid", "patterns that the manifest must forbid")
    command.add_argument("--human", action="store_true", help="add a summary after the JSON")


@_script_command
def run_diff_report(arguments: Namespace) -> Exit:
    from capneg import manifest as handshake
    from capneg.manifest import scope_warnings

    manifest = _read_manifest(arguments.manifest)
    report = handshake.diff_report(manifest, _requirements(arguments))
    _warn(*scope_warnings(manifest.scope))
    _warn_if_out_of_date(manifest)
    code = _show(report.to_dict(), failed=report.has_errors())
    if arguments.human:
        print(f"\n{report.summary()}", file=sys.stderr if arguments.json else sys.stdout)
    return code


def _requirements(arguments: Namespace) -> Any:
    from capneg import manifest as handshake

    if arguments.requirements is not None:
        return _read_file(arguments.requirements, lambda data: data)
    scopes = {
        "read": _all_lists(arguments.requires_scope_read),
        "write": _all_lists(arguments.requires_scope_write),
        "forbid": _all_lists(arguments.requires_forbid),
    }
    return _all_lists(arguments.requires_tools) + [
        handshake.Requirement("scope", mode=mode, patterns=patterns)
        for mode, patterns in scopes.items()
        if patterns
    ]


def _negotiation(arguments: Namespace) -> Negotiation:
    from capneg.manifest import Negotiation, NegotiationError

    def build(data: Any) -> Negotiation:
        # Every member is optional, so any other object would read as a fresh query.
        if not (isinstance(data, dict) and data.keys() & {"negotiation_id", "state", "messages"}):
            raise NegotiationError("is not a negotiation; `capneg negotiate query` makes one")
        return Negotiation.from_dict(data)

    return _read_file(arguments.negotiation, build)


def _warn_if_out_of_date(manifest: CapabilityManifest) -> None:
    from capneg.manifest import ExpiredError, check_dates

    try:
        check_dates(manifest, None)
    except ExpiredError as error:
        _warn(f"{error}, so it cannot be bound")


def _file_flag(command: ArgumentParser, flag: str, *, required: bool = True) -> None:
    command.add_argument(flag, metavar="FILE", required=required, help="- is standard input")


def _list_flag(command: ArgumentParser, flag: str, summary: str, *, required: bool = False) -> None:
    command.add_argument(
        flag, metavar="A,B", action="append", default=[], required=required, help=summary
    )


def _dates_flag(command: ArgumentParser) -> None:
    command.add_argument("--no-check-ttl", action="store_true", help="ignore the dates")


def _usage(problem: str) -> InvalidInput:
    return InvalidInput(problem, code="usage")


def _as_json(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)


def _show(value: object, *, failed: bool = False) -> Exit:
    print(_as_json(value))
    return Exit.REFUSED if failed else Exit.SUCCESS


def _warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _read_file(path: str, build: Callable[[Any], T]) -> T:
    from capneg._readers import parse_json_file, read_text

    text, source = read_text(path)
    data = parse_json_file(text, source)
    try:
        return build(data)
    except Error as error:
        raise InvalidInput(str(error), source=source, code=error.code) from None


def _read_manifest(path: str) -> CapabilityManifest:
    from capneg.manifest import ignored_members, manifest_from_dict

    def build(data: Any) -> CapabilityManifest:
        manifest = manifest_from_dict(data)
        _warn(*ignored_members(data))
        return manifest

    return _read_file(path, build)


def _last_list(values: list[str], flag: str) -> list[str]:
    """A repeated flag that grants replaces the earlier one: adding them up would widen."""
    if len(values) > 1:
        _warn(f"only the last {flag} adds anything; separate several items with commas")
    return _all_lists(values[-1:]) + [item for item in _all_lists(values[:-1]) if item[0] == "!"]


def _all_lists(values: Iterable[str]) -> list[str]:
    return [item for value in values for item in map(str.strip, _split(value)) if item]


def _split(text: str) -> list[str]:
    """At each comma that no pair of braces or brackets encloses."""
    # The commas seen so far, at the top and in each brace that is still open.
    commas: list[list[int]] = [[]]
    for delimiter in _DELIMITERS.finditer(text):
        if delimiter[0] == "{":
            commas.append([])
        elif delimiter[0] == ",":
            commas[-1].append(delimiter.start())
        elif delimiter[0] == "}" and len(commas) > 1:
            commas.pop()
    cuts = [position for level in commas for position in level]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
