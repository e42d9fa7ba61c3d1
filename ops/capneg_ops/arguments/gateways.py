"""The flags that the gateways and the dashboard share."""

import argparse
from pathlib import Path

from capneg_ops.arguments.shared import address


def identity_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--creds", metavar="FILE", help="the agent's credentials [CAPNEG_CREDS]")
    command.add_argument("--key", metavar="FILE", help="its private key, if enrolled with its own")


def observe_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--observe", action="store_true", help="log what would be denied, and let it through"
    )


def listen_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--listen",
        metavar="HOST:PORT",
        type=address,
        default="127.0.0.1:0",
        help="default: a free loopback port",
    )


def network_flags(command: argparse.ArgumentParser) -> None:
    listen_flag(command)
    remote = command.add_argument_group("to admit callers on other machines, which needs TLS")
    remote.add_argument("--public-url", metavar="URL", help="the address that callers use")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="a certificate to serve")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
    remote.add_argument(
        "--behind-tls",
        action="store_true",
        help="TLS ends in front of it though its URL is http, as in a service mesh or a tunnel",
    )


def serving_flags(command: argparse.ArgumentParser) -> None:
    identity_flags(command)
    observe_flag(command)
    network_flags(command)
    headers_flag(command)


def headers_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--headers-file",
        metavar="FILE",
        help="'NAME: VALUE' lines to send to the upstream [CAPNEG_HEADERS]",
    )
