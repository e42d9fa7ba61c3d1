"""`capneg negotiate`: each step reads a negotiation file and prints the next one."""

import sys
from argparse import Namespace
from typing import Any

from capneg import manifest as handshake
from capneg.manifest import CapabilityManifest, ExpiredError, Negotiation, NegotiationError
from capneg.manifest._scope import ACCESSES, negations, scope_warnings
from capneg.manifest._verify import check_dates, check_signature
from capneg_ops.commands._manifests import (
    all_lists,
    command,
    last_list,
    read_file,
    read_manifest,
    show,
    warn,
)
from capneg_ops.commands._secret_key import optional_key
from capneg_ops.output import Exit


@command
def query(arguments: Namespace) -> Exit:
    return show(handshake.issue_query(arguments.parent_id, arguments.subagent_id).to_dict())


@command
def advertise(arguments: Namespace) -> Exit:
    key = optional_key(arguments)
    negotiation, manifest = _negotiation(arguments), read_manifest(arguments.manifest)
    if key is not None:
        check_signature(manifest, key)
    handshake.advertise(negotiation, manifest)
    _warn_if_out_of_date(manifest)
    return show(negotiation.to_dict())


@command
def bind(arguments: Namespace) -> Exit:
    key = optional_key(arguments)
    negotiation = handshake.bind(
        _negotiation(arguments),
        agreed_scope_read=last_list(arguments.agreed_scope_read, "--agreed-scope-read"),
        agreed_scope_write=last_list(arguments.agreed_scope_write, "--agreed-scope-write"),
        agreed_forbid=all_lists(arguments.agreed_forbid),
        binding_ttl_seconds=arguments.binding_ttl_seconds,
        secret_key=key or "",
    )
    agreed = negotiation.agreed_scope
    warn(*scope_warnings(agreed))
    if any(negations(agreed[access]) for access in ACCESSES):
        warn("enforce this binding with capneg: other readers take its '!' entries as grants")
    if key is None:
        warn("no secret key was given: the signature was not checked, and the binding has no MAC")
    return show(negotiation.to_dict())


@command
def reject(arguments: Namespace) -> Exit:
    negotiation = _negotiation(arguments)
    return show(handshake.reject(negotiation, arguments.reason, arguments.party).to_dict())


@command
def status(arguments: Namespace) -> Exit:
    key = optional_key(arguments)
    found = _negotiation(arguments).status(
        secret_key=key,
        require_mac=arguments.require_mac,
        accept_weak_binding=arguments.accept_weak_binding,
    )
    if key is None:
        warn("no secret key was given, so no signature, tag or MAC was checked")
    if found["problem"]:
        print(f"error: {found['verdict']}: {found['problem']}", file=sys.stderr)
    if key and found["state"] == "bound" and found["verdict"] == "binding_not_authenticated":
        print("to trust the file as it is, give --accept-weak-binding", file=sys.stderr)
    return show(found, failed=found["verdict"] != "valid")


@command
def diff_report(arguments: Namespace) -> Exit:
    manifest = read_manifest(arguments.manifest)
    report = handshake.diff_report(manifest, _requirements(arguments))
    warn(*scope_warnings(manifest.scope))
    _warn_if_out_of_date(manifest)
    code = show(report.to_dict(), failed=report.has_errors())
    if arguments.human:
        print(f"\n{report.summary()}", file=sys.stderr if arguments.json else sys.stdout)
    return code


def _requirements(arguments: Namespace) -> Any:
    if arguments.requirements is not None:
        return read_file(arguments.requirements, lambda data: data)
    scopes = {
        "read": all_lists(arguments.requires_scope_read),
        "write": all_lists(arguments.requires_scope_write),
        "forbid": all_lists(arguments.requires_forbid),
    }
    return all_lists(arguments.requires_tools) + [
        handshake.Requirement("scope", mode=mode, patterns=patterns)
        for mode, patterns in scopes.items()
        if patterns
    ]


def _negotiation(arguments: Namespace) -> Negotiation:
    def build(data: Any) -> Negotiation:
        # Every member is optional, so any other object would read as a fresh query.
        if not (isinstance(data, dict) and data.keys() & {"negotiation_id", "state", "messages"}):
            raise NegotiationError("is not a negotiation; `capneg negotiate query` makes one")
        return Negotiation.from_dict(data)

    return read_file(arguments.negotiation, build)


def _warn_if_out_of_date(manifest: CapabilityManifest) -> None:
    try:
        check_dates(manifest, None)
    except ExpiredError as error:
        warn(f"{error}, so it cannot be bound")
