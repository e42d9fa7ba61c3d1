"""The arguments of the commands for a NATS and a Redis that capneg does not run."""

import argparse
from pathlib import Path

from capneg_ops.arguments.shared import (
    Add,
    commands_of,
    count,
    operator_flags,
    private_network_flag,
    setting,
)


def add_commands(add: Add) -> None:
    _setup(add("setup", "make the keys for a NATS and a Redis of your own", "setup:run"))
    _store(commands_of(add("store", "inspect, replicate, back up and restore JetStream")))


def _setup(command: argparse.ArgumentParser) -> None:
    command.add_argument("--dir", type=Path, required=True, help="where the keys are kept")
    setting(command, "--nats-url", "URL", "several are separated by commas", required=True)
    setting(command, "--redis-url", "URL", "with its password", required=True)
    command.add_argument("--tls-ca", metavar="FILE", type=Path, help="NATS's authority")
    private_network_flag(command)
    elsewhere = "NATS's address in agents' credentials; default: --nats-url"
    command.add_argument("--agent-url", metavar="URL", help=elsewhere)
    joined = "the public key of capneg's account, on a NATS that has its own operator"
    command.add_argument("--nats-account", metavar="KEY", help=joined)
    apart = "also give each service its secrets, in a subfolder; this makes Redis's password"
    command.add_argument("--secrets", metavar="FOLDER", type=Path, help=apart)


def _store(add: Add) -> None:
    operator_flags(add("status", "list the streams, with their sizes and replicas", "store:status"))

    replicas = add("replicas", "keep each stream on N servers of a cluster", "store:replicas")
    replicas.add_argument("count", metavar="N", type=count(5))
    operator_flags(replicas)

    backup = add("backup", "copy all streams to a file, while the broker runs", "store:backup")
    backup.add_argument("file", metavar="FILE", help="a new file, or - for standard output")
    operator_flags(backup)

    restore = add("restore", "load a backup, with the workers stopped", "store:restore")
    restore.add_argument("file", metavar="FILE", help="a file, or - for standard input")
    restore.add_argument("--replace", action="store_true", help="delete what the store holds now")
    copies = "default: as when the backup was made"
    restore.add_argument("--replicas", metavar="N", type=count(5), help=copies)
    operator_flags(restore)
