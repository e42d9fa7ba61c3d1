"""The arguments of `capneg worker`."""

import argparse

from capneg_ops.arguments.shared import (
    Add,
    address,
    count,
    deployment,
    private_network_flag,
    setting,
)


def add_commands(add: Add) -> None:
    command = add("worker", "run one worker against an existing NATS and Redis", "worker:run")
    deployment(command, "its worker.creds")
    setting(command, "--nats-url", "URL", "instead of the one in the credentials")
    private_network_flag(command)
    setting(command, "--redis-url", "URL", "instead of the one in the credentials")
    setting(command, "--policy", "FILE", "the policy, if none is stored yet")
    where = "where metrics, health and the JWKS are served; default: a free loopback port"
    setting(command, "--http", "HOST:PORT", where, type=address, default="127.0.0.1:0")
    bound = "messages in hand at once, in each lane; default: 128"
    setting(command, "--concurrency", "N", bound, type=count(4096), default="128")
    waiting = "negotiations that may wait their turn; default: 512"
    setting(command, "--backlog", "N", waiting, type=count(16384), default="512")
    least = "debug, info, warning or error; default: info, which logs each negotiation"
    setting(command, "--log-level", "LEVEL", least, type=_log_level, default="info")


def _log_level(text: str) -> str:
    if text.lower() not in ("debug", "info", "warning", "error"):
        raise argparse.ArgumentTypeError(f"{text!r} is not debug, info, warning or error")
    return text.lower()
