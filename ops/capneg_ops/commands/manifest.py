"""`capneg manifest`: make, check, compare and encode signed manifests."""

import sys
from argparse import Namespace

from capneg._readers.files import read_text
from capneg.manifest import (
    create_manifest,
    diff_manifests,
    tokenize_manifest,
    untokenize_manifest,
    verify_manifest,
)
from capneg.manifest._scope import scope_warnings
from capneg_ops.commands._manifests import (
    all_lists,
    as_json,
    command,
    last_list,
    read_manifest,
    show,
    usage,
    warn,
)
from capneg_ops.commands._secret_key import needed_key, optional_key
from capneg_ops.output import Exit


@command
def create(arguments: Namespace) -> Exit:
    key = optional_key(arguments)
    manifest = create_manifest(
        arguments.agent_id,
        last_list(arguments.tools, "--tools"),
        version=arguments.version_str,
        schema_version=arguments.schema_version,
        scope={
            "read": last_list(arguments.scope_read, "--scope-read"),
            "write": last_list(arguments.scope_write, "--scope-write"),
            "forbid": all_lists(arguments.forbid),
        },
        model=arguments.model,
        context_window_tokens=arguments.context_window_tokens,
        skills=last_list(arguments.skills, "--skills"),
        ttl_seconds=arguments.ttl_seconds,
        secret_key=key or "",
    )
    warn(*scope_warnings(manifest.scope))
    if key is None:
        warn("no secret key was given, so the manifest is not signed")
    return show(manifest.to_dict())


@command
def verify(arguments: Namespace) -> Exit:
    key = needed_key(arguments)
    manifest = read_manifest(arguments.manifest)
    valid, reason = verify_manifest(
        manifest,
        key,
        check_ttl=not arguments.no_check_ttl,
        require_signature=not arguments.no_require_signature,
    )
    result = {"valid": valid, "reason": reason}
    if valid:
        return show(result | {"agent_id": manifest.agent_id})
    print(as_json(result), file=sys.stdout if arguments.json else sys.stderr)
    return Exit.REFUSED


@command
def diff(arguments: Namespace) -> Exit:
    a, b = read_manifest(arguments.manifest_a), read_manifest(arguments.manifest_b)
    return show(diff_manifests(a, b).to_dict())


@command
def tokenize(arguments: Namespace) -> Exit:
    key = needed_key(arguments)
    manifest = read_manifest(arguments.manifest)
    token = tokenize_manifest(manifest, key)
    if not manifest.signature:
        warn("the manifest had no signature, so it was signed as it stands")
    print(as_json({"token": token}) if arguments.json else token)
    return Exit.SUCCESS


@command
def untokenize(arguments: Namespace) -> Exit:
    if arguments.token is None and arguments.token_file is None:
        raise usage("give the token with --token or --token-file")
    key = needed_key(arguments)
    token = arguments.token or ""
    if not token and arguments.token_file is not None:
        token = read_text(arguments.token_file)[0]
    return show(untokenize_manifest(token, key, check_ttl=not arguments.no_check_ttl).to_dict())
