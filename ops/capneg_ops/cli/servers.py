"""`capneg setup` and `capneg store`, for a NATS and a Redis that capneg does not run."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from capneg_ops.cli._flags import (
    AddCommand,
    commands_of,
    count_type,
    env_flag,
    operator_credentials,
    operator_flags,
    private_network_flag,
)
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, clock_time, counted, print_json, table
from capneg_ops.process import run_async
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.backup import BackupManifest
    from capneg_ops.admin.control import Control
    from capneg_ops.admin.folder import Folder, FolderState
    from capneg_ops.admin.replicas import StreamStatus
    from capneg_ops.admin.syncing import Syncing


def add_commands(add: AddCommand) -> None:
    _setup_flags(add("setup", "make the keys for a NATS and a Redis of your own", run_setup))
    add = commands_of(add("store", "inspect, replicate, back up and restore JetStream"))
    operator_flags(add("status", "list the streams, with their sizes and replicas", run_status))
    _replicas_flags(add("replicas", "keep each stream on N servers of a cluster", run_replicas))
    _partitions_flags(add("partitions", "spread the decisions over N streams", run_partitions))
    _backup_flags(add("backup", "copy all streams to a file, while the broker runs", run_backup))
    _restore_flags(add("restore", "load a backup, with the workers stopped", run_restore))


def _setup_flags(command: ArgumentParser) -> None:
    command.add_argument("--dir", type=Path, required=True, help="where the keys are kept")
    env_flag(command, "--nats-url", "URL", "several are separated by commas", required=True)
    env_flag(command, "--redis-url", "URL", "with its password", required=True)
    command.add_argument("--tls-ca", metavar="FILE", type=Path, help="NATS's authority")
    private_network_flag(command)
    elsewhere = "NATS's address in agents' credentials; default: --nats-url"
    command.add_argument("--agent-url", metavar="URL", help=elsewhere)
    joined = "the public key of capneg's account, on a NATS that has its own operator"
    command.add_argument("--nats-account", metavar="KEY", help=joined)
    kept = "where each NATS server keeps its accounts; default: nats-accounts, where it runs"
    command.add_argument("--resolver-dir", metavar="PATH", help=kept)
    apart = "also give each service its secrets, in a subfolder; this makes Redis's password"
    command.add_argument("--secrets", metavar="FOLDER", type=Path, help=apart)


def run_setup(arguments: Namespace) -> Exit:
    from capneg_ops.admin import nats_auth
    from capneg_ops.admin.folder import (
        Folder,
        check_service_secrets,
        with_password,
        write_service_secrets,
    )
    from capneg_ops.stack.network import check_link_is_protected, read_authority

    _check_setup(arguments)
    folder, redis_url = Folder(arguments.dir), arguments.redis_url
    ca = read_authority(arguments.tls_ca) if arguments.tls_ca else None
    with folder.locked():
        state = _state(folder, arguments)
        if not arguments.private_network:
            check_link_is_protected(arguments.nats_url, "--nats-url", ca=ca)
            check_link_is_protected(state.agent_url or arguments.nats_url, "--agent-url", ca=ca)
        if arguments.secrets:
            check_service_secrets(arguments.secrets, state, folder)
            redis_url = with_password(redis_url, state.redis_password)
        is_new = not folder.state.exists()
        folder.write(state, arguments.nats_url, redis_url, ca)
        if arguments.secrets:
            write_service_secrets(arguments.secrets, state, folder)
    print(f"{'wrote the keys to' if is_new else 'kept the keys in'} {folder.path}")
    if arguments.secrets:
        print(f"each service's secrets are under {arguments.secrets}")
        return Exit.SUCCESS
    if state.nats_account:
        key = nats_auth.public_key(state.user_signer)
        print(f"next: add the signing key {key} to the account, with JetStream on")
    else:
        print(f"next: include {folder.nats_accounts} in NATS's configuration, with JetStream on")
    print("then run each service, with only its own file:")
    for service, flags in (
        ("controller", " --policy FILE"),
        ("archiver", " --archive WHERE"),
        ("worker", ""),
    ):
        credentials = shlex.quote(str(Path(arguments.dir, f"{service}.creds")))
        print(f"  capneg {service} --creds {credentials}{flags}")
    return Exit.SUCCESS


def _check_setup(arguments: Namespace) -> None:
    from capneg._nats import check_url
    from capneg_ops.admin import nats_auth
    from capneg_workers import check_redis_url

    check_url(arguments.nats_url)
    if arguments.agent_url is not None:
        check_url(arguments.agent_url)
    check_redis_url(arguments.redis_url)
    if arguments.nats_account is not None and not nats_auth.is_account(arguments.nats_account):
        problem = "is not an account's public key, which has 56 characters and starts with A"
        raise InvalidInput(problem, field="--nats-account")


def _state(folder: Folder, arguments: Namespace) -> FolderState:
    from msgspec.structs import replace

    from capneg_ops.admin.folder import new_state

    state = folder.read_state() or new_state(ports=None)
    if state.ports:
        raise InvalidInput("holds a stack of `capneg up`", source=str(arguments.dir))
    return replace(
        state,
        nats_account=arguments.nats_account or state.nats_account,
        agent_url=arguments.agent_url or state.agent_url,
        resolver_dir=arguments.resolver_dir or state.resolver_dir,
    )


def run_status(arguments: Namespace) -> Exit:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.admin.replicas import stream_statuses
    from capneg_ops.admin.syncing import MEANINGS, syncing_of
    from capneg_ops.admin.users import crowding_in

    access, folder = operator_credentials(arguments).store, arguments.dir and Folder(arguments.dir)
    state = folder.read_state() if folder and folder.state.exists() else None

    async def read(control: Control) -> tuple[list[StreamStatus], Syncing]:
        is_own = not ((state and state.nats_account) or operator_credentials(arguments).named)
        if is_own and (
            warning := await crowding_in(control.store, state.generation if state else None)
        ):
            print(f"capneg: warning: {warning}", file=sys.stderr)
        return await stream_statuses(control.store), await syncing_of(control.store, access, state)

    found, syncing = operate(arguments, read)
    _show_streams(arguments, found, sync=syncing)
    if not arguments.json:
        print(f"\n{MEANINGS[syncing]}")
    return Exit.SUCCESS


def _replicas_flags(command: ArgumentParser) -> None:
    command.add_argument("count", metavar="N", type=count_type(5))
    operator_flags(command)


def run_replicas(arguments: Namespace) -> Exit:
    from capneg_ops.admin.replicas import change_replicas

    found = operate(arguments, lambda control: change_replicas(control, arguments.count))
    return _show_streams(arguments, found)


def _show_streams(arguments: Namespace, found: list[StreamStatus], **facts: str) -> Exit:
    if arguments.json:
        print_json([each._asdict() | facts for each in found])
        return Exit.SUCCESS
    rows = [["STREAM", "MESSAGES", "MIB", "CAP", "REPLICAS"]]
    for each in found:
        cap = f"{each.max_bytes >> 20:,}" if each.max_bytes > 0 else "none"
        sizes = f"{each.messages:,}", f"{each.bytes / 2**20:,.1f}", cap
        rows.append([each.stream, *sizes, f"{each.current} of {each.replicas} current"])
    print("\n".join(table(rows, wrap=False)))
    return Exit.SUCCESS


def _partitions_flags(command: ArgumentParser) -> None:
    command.add_argument("count", metavar="N", type=count_type(64))
    operator_flags(command)


def run_partitions(arguments: Namespace) -> Exit:
    from capneg_ops.admin.partitions import change_partitions

    since = operate(arguments, lambda control: change_partitions(control, arguments.count))
    if arguments.json:
        print_json({"partitions": arguments.count, "since": since / 1000})
    else:
        start = f", from {clock_time(since / 1000)}" if since else ""
        print(f"decisions go to {counted(arguments.count, 'stream')}{start}")
    return Exit.SUCCESS


def _backup_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a new file, or - for standard output")
    operator_flags(command)


def run_backup(arguments: Namespace) -> Exit:
    from capneg_ops.admin.backup import back_up
    from capneg_workers import SEGMENTS

    is_piped = arguments.file == "-"
    if is_piped and (arguments.json or sys.stdout.isatty()):
        raise InvalidInput("a backup to - needs a pipe or a file, and no --json", code="usage")
    issuer = operator_credentials(arguments).broker.issuer
    piped = contextlib.nullcontext(sys.stdout.buffer) if is_piped else None
    with piped or _new_file(Path(arguments.file)) as file:
        manifest = operate(arguments, lambda control: back_up(control.store, issuer, file))
    if archived := sum(each.messages for each in manifest.snapshots if each.stream == SEGMENTS):
        print(
            f"capneg: now copy the archive too: it has {counted(archived, 'segment')}",
            file=sys.stderr,
        )
    return _report_backup(arguments, "backed up", manifest, sys.stderr if is_piped else sys.stdout)


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


def _restore_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a file, or - for standard input")
    command.add_argument("--replace", action="store_true", help="delete what the store holds now")
    copies = "default: as when the backup was made"
    command.add_argument("--replicas", metavar="N", type=count_type(5), help=copies)
    operator_flags(command)


def run_restore(arguments: Namespace) -> Exit:
    from capneg_ops.admin.backup import Backup
    from capneg_ops.admin.endings import Endings
    from capneg_ops.admin.folder import Folder

    operator = operator_credentials(arguments)
    operator.require_root("a restore")
    source = "standard input" if arguments.file == "-" else arguments.file
    with _seekable(arguments.file) as file:
        found = Backup(file, source)
        if found.manifest.issuer != operator.broker.issuer:
            problem = "is another broker's; restore the keys that it was made with first"
            raise InvalidInput(problem, source=source)
        endings = Endings(operator, arguments.dir and Folder(arguments.dir))
        steps = run_async(
            found.restore(
                operator.store, endings, replace=arguments.replace, replicas=arguments.replicas
            )
        )
    _report_backup(arguments, "restored", found.manifest, sys.stdout)
    if not arguments.json:
        print("every earlier grant is void; repeat the operator's changes since that time")
    for step in steps:
        print(
            f"capneg: warning: a restored entry has ended or changed; run `{step}`", file=sys.stderr
        )
    return Exit.SUCCESS


@contextlib.contextmanager
def _seekable(name: str) -> Iterator[IO[bytes]]:
    import tempfile

    with tempfile.TemporaryFile() if name == "-" else Path(name).open("rb") as file:
        if name == "-":
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield file


def _report_backup(arguments: Namespace, done: str, manifest: BackupManifest, to: IO[str]) -> Exit:
    messages = {each.stream: each.messages for each in manifest.snapshots}
    if arguments.json:
        print_json({"time": manifest.time, "messages": messages})
    else:
        size = f"{sum(messages.values()):,} messages in {len(messages)} streams"
        print(f"{done} {size}, as of {clock_time(manifest.time)}", file=to)
    return Exit.SUCCESS
