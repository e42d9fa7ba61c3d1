"""The arguments of `capneg manifest` and `capneg negotiate`."""

import argparse

from capneg_ops.arguments.shared import Add, json_flag, secret_key_flags


def add_commands(add: Add) -> None:
    _manifest(_group(add, "manifest", "make, check and compare signed manifests"))
    _negotiate(_group(add, "negotiate", "run the file-based handshake, a step at a time"))


def _group(add: Add, group: str, summary: str) -> Add:
    """Unlike our other groups, one with no subcommand shows its help, as scripts expect of it."""
    parser = add(group, summary, "_manifests:show_help")
    parser.set_defaults(show_help=parser.print_help)
    commands = parser.add_subparsers(metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=f"{group}:{name.replace('-', '_')}")
        json_flag(command)
        return command

    return add_command


def _manifest(add: Add) -> None:
    create = add("create", "print a new manifest, signed if there is a key")
    create.add_argument("--agent-id", metavar="ID", required=True)
    _list(create, "--tools", "NAME or NAME:QUALIFIER", required=True)
    _list(create, "--scope-read", "patterns that may be read; !PATTERN subtracts")
    _list(create, "--scope-write", "patterns that may be written; !PATTERN subtracts")
    _list(create, "--forbid", "patterns that are off limits, with all beneath them")
    _list(create, "--skills", "the agent's skills")
    create.add_argument("--model", metavar="NAME", default="")
    create.add_argument("--context-window-tokens", metavar="N", type=int, default=0)
    create.add_argument("--ttl-seconds", metavar="N", type=int, default=3600, help="default: 3600")
    create.add_argument("--version-str", metavar="V", default="1.0.0", help="the agent's own")
    create.add_argument("--schema-version", metavar="V", default="1.0.0", help="the format's")
    secret_key_flags(create)

    verify = add("verify", "check a manifest's signature and its dates")
    _file(verify, "--manifest")
    _dates_flag(verify)
    unsigned = "accept a manifest with no signature; a wrong one still fails"
    verify.add_argument("--no-require-signature", action="store_true", help=unsigned)
    secret_key_flags(verify)

    diff = add("diff", "show what differs between two manifests")
    _file(diff, "--manifest-a")
    _file(diff, "--manifest-b")

    tokenize = add("tokenize", "print a manifest as one URL-safe word")
    _file(tokenize, "--manifest")
    secret_key_flags(tokenize)

    untokenize = add("untokenize", "check a token, and print the manifest in it")
    untokenize.add_argument("--token", metavar="TOKEN", help="wins over --token-file")
    _file(untokenize, "--token-file", required=False)
    _dates_flag(untokenize)
    secret_key_flags(untokenize)


def _negotiate(add: Add) -> None:
    query = add("query", "open a negotiation")
    query.add_argument("--parent-id", metavar="ID", required=True)
    query.add_argument("--subagent-id", metavar="ID", required=True)

    advertise = add("advertise", "answer a query with the subagent's manifest")
    _file(advertise, "--negotiation")
    _file(advertise, "--manifest")
    secret_key_flags(advertise)

    bind = add("bind", "agree on a scope within the advertised one")
    _file(bind, "--negotiation")
    _list(bind, "--agreed-scope-read", "patterns that may be read")
    _list(bind, "--agreed-scope-write", "patterns that may be written")
    _list(bind, "--agreed-forbid", "patterns to forbid beyond the manifest's own")
    lifetime = "default: 3600; never past the manifest's expiry"
    bind.add_argument("--binding-ttl-seconds", metavar="N", type=int, default=3600, help=lifetime)
    secret_key_flags(bind)

    reject = add("reject", "end a negotiation that is not bound")
    _file(reject, "--negotiation")
    reject.add_argument("--reason", metavar="TEXT", required=True)
    reject.add_argument("--party", choices=("parent", "subagent"), default="parent")

    status = add("status", "show a negotiation's state, and whether it holds")
    _file(status, "--negotiation")
    rigour = status.add_mutually_exclusive_group()
    strict = "also fail if there is no key, or no binding"
    rigour.add_argument("--require-mac", action="store_true", help=strict)
    lax = "accept a binding with no MAC, whose scope and expiry the key does not cover"
    rigour.add_argument("--accept-weak-binding", action="store_true", help=lax)
    secret_key_flags(status)

    report = add("diff-report", "compare what a task needs with what a manifest offers")
    _file(report, "--manifest")
    report.add_argument("--requirements", metavar="FILE", help="replaces the --requires flags")
    _list(report, "--requires-tools", "tools that the task needs")
    _list(report, "--requires-scope-read", "patterns that it must read")
    _list(report, "--requires-scope-write", "patterns that it must write")
    _list(report, "--requires-forbid", "patterns that the manifest must forbid")
    report.add_argument("--human", action="store_true", help="add a summary after the JSON")


def _file(command: argparse.ArgumentParser, flag: str, *, required: bool = True) -> None:
    command.add_argument(flag, metavar="FILE", required=required, help="- is standard input")


def _list(
    command: argparse.ArgumentParser, flag: str, summary: str, *, required: bool = False
) -> None:
    command.add_argument(
        flag, metavar="A,B", action="append", default=[], required=required, help=summary
    )


def _dates_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--no-check-ttl", action="store_true", help="ignore the dates")
