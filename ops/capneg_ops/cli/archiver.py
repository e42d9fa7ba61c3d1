"""`capneg archiver`: move old records out of JetStream, until a signal."""

from argparse import Namespace
from pathlib import Path

from capneg_ops.cli._flags import (
    AddCommand,
    count_type,
    deployment_credentials,
    deployment_flags,
    deployment_folder,
    env_flag,
)
from capneg_ops.output import Exit
from capneg_ops.process import run_until_stopped
from capneg_schemas.errors import InvalidInput


def add_commands(add: AddCommand) -> None:
    command = add("archiver", "move old records out of JetStream, and serve them", run_archiver)
    deployment_flags(command, "its archiver.creds")
    where = "a folder, or s3://, gs:// or az:// and a bucket; default: that of --dir"
    env_flag(command, "--archive", "WHERE", where)
    disk = "also report the free space of that folder's disk, such as JetStream's; repeatable"
    command.add_argument("--watch", metavar="FOLDER", type=Path, action="append", help=disk)
    probes = "serve /healthz and /readyz on this port of 127.0.0.1"
    command.add_argument("--health-port", metavar="PORT", type=count_type(65535), help=probes)


def run_archiver(arguments: Namespace) -> Exit:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.archive import archiver
    from capneg_ops.archive.storage import checked_location
    from capneg_schemas.credentials import ArchiverCredentials
    from capneg_workers import start_json_logs

    credentials, folder = (
        deployment_credentials(arguments, ArchiverCredentials),
        deployment_folder(arguments),
    )
    if arguments.archive is not None:
        location = checked_location(arguments.archive, "--archive")
    elif folder:
        state = Folder(folder).read_state() if Folder(folder).state.exists() else None
        location = state.archive if state and state.archive else str(Folder(folder).archive)
    else:
        raise InvalidInput("say where the archive is, with --archive", code="usage")
    for path in (disks := arguments.watch or []):
        if not path.is_dir():
            raise InvalidInput(f"{path} is not a folder", field="--watch")
    start_json_logs("info", (credentials.seal, credentials.store.seed, credentials.store.jwt))
    run_until_stopped(archiver.run_archiver(credentials, location, disks, arguments.health_port))
    return Exit.SUCCESS
