"""The arguments of `capneg up` and `capneg enroll`."""

import argparse
from pathlib import Path

from capneg_ops.arguments.shared import Add, count, label_flag, operator_flags


def add_commands(add: Add) -> None:
    _up(add("up", "run NATS, Redis, workers and the dashboard until interrupted", "up:run"))
    _enroll(add("enroll", "give agents their keys and credentials", "enroll:run"))


def _up(command: argparse.ArgumentParser) -> None:
    command.add_argument("--dir", type=Path, required=True, help="where keys and data are kept")
    command.add_argument("--policy", metavar="FILE", help="the policy, if none is stored yet")
    command.add_argument("--workers", metavar="N", type=count(64), default=2, help="default: 2")
    remote = command.add_argument_group("to admit agents on other machines")
    remote.add_argument("--listen", metavar="IP", default="127.0.0.1", help="NATS's address")
    remote.add_argument("--public-host", metavar="HOST", help="the name that agents connect to")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="NATS's certificate")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
    remote.add_argument("--tls-ca", metavar="FILE", type=Path, help="the authority that signed it")
    remote.add_argument(
        "--nats-is-patched",
        action="store_true",
        help="your nats-server has the security fixes, though its version does not show it",
    )


def _enroll(command: argparse.ArgumentParser) -> None:
    command.add_argument("names", metavar="NAME", nargs="+")
    label_flag(command, "--label", "a label that policy can match")
    command.add_argument("--public-key", metavar="FILE", help="the agent's own Ed25519 key, as PEM")
    command.add_argument(
        "--out", metavar="FOLDER", type=Path, help="default: DIR/agents, or agents"
    )
    operator_flags(command)
