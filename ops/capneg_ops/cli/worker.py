"""`capneg worker`: one worker, until a signal."""

from __future__ import annotations

import gc
import os
import sys
from argparse import ArgumentTypeError, Namespace
from functools import partial
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import (
    AddCommand,
    address_type,
    count_type,
    deployment_credentials,
    deployment_flags,
    deployment_folder,
    env_flag,
    operator_credentials,
    private_network_flag,
    read_policy,
)
from capneg_ops.output import Exit
from capneg_ops.process import on_stop_signal

if TYPE_CHECKING:
    from capneg_schemas.credentials import OperatorCredentials
    from capneg_schemas.documents import Policy
    from capneg_workers import WorkerSettings


def add_commands(add: AddCommand) -> None:
    command = add("worker", "run one worker against an existing NATS and Redis", run_worker_command)
    deployment_flags(command, "its worker.creds")
    env_flag(command, "--nats-url", "URL", "instead of the one in the credentials")
    private_network_flag(command)
    env_flag(command, "--redis-url", "URL", "instead of the one in the credentials")
    env_flag(command, "--policy", "FILE", "the policy, if none is stored yet and it may store one")
    where = "where metrics, health and the JWKS are served; default: a free loopback port"
    env_flag(command, "--http", "HOST:PORT", where, type=address_type, default="127.0.0.1:0")
    bound = "messages in hand at once, in each lane; default: 128"
    env_flag(command, "--concurrency", "N", bound, type=count_type(4096), default="128")
    waiting = "negotiations that may wait their turn; default: 512"
    env_flag(command, "--backlog", "N", waiting, type=count_type(16384), default="512")
    least = "debug, info, warning or error; default: info, which logs each negotiation"
    env_flag(command, "--log-level", "LEVEL", least, type=_log_level_type, default="info")


def _log_level_type(text: str) -> str:
    if text.lower() not in ("debug", "info", "warning", "error"):
        raise ArgumentTypeError(f"{text!r} is not debug, info, warning or error")
    return text.lower()


def run_worker_command(arguments: Namespace) -> Exit:
    import uvloop
    from msgspec.structs import replace

    from capneg_ops.stack.network import check_link_is_protected
    from capneg_schemas.credentials import WorkerCredentials
    from capneg_workers import WorkerSettings, secrets_in, start_json_logs

    found = deployment_credentials(arguments, WorkerCredentials)
    if arguments.nats_url and not arguments.private_network:
        check_link_is_protected(arguments.nats_url, "--nats-url", ca=found.store.ca)
    credentials = replace(
        found,
        bus=replace(found.bus, url=arguments.nats_url or found.bus.url),
        store=replace(found.store, url=arguments.nats_url or found.store.url),
        redis_url=arguments.redis_url or found.redis_url,
    )
    host, port = arguments.http
    reread = partial(deployment_credentials, arguments, WorkerCredentials)
    start_json_logs(arguments.log_level, secrets_in(credentials, os.environ))
    settings = WorkerSettings(
        credentials,
        reread,
        read_policy(arguments),
        arguments.concurrency,
        arguments.backlog,
        host,
        port,
    )
    # A full collection would otherwise walk all that was imported, and stall a reply meanwhile.
    gc.freeze()
    # Nearly all that a negotiation makes is freed by counting, so collecting often finds nothing.
    gc.set_threshold(20_000, 20, 50)
    # While a thread makes a costly decision, the event loop waits this long after each signature.
    sys.setswitchinterval(0.0002)
    uvloop.run(_serve(settings, _root_beside(arguments)))
    return Exit.SUCCESS


def _root_beside(arguments: Namespace) -> OperatorCredentials | None:
    """Root's credentials, if they are in the folder and no `capneg up` has prepared the store."""
    from msgspec.structs import replace

    from capneg_ops.admin.folder import Folder

    path = deployment_folder(arguments)
    if not (path and (folder := Folder(path)).operator_credentials.exists()):
        return None
    if folder.nats_config.exists() and arguments.policy is None:
        return None
    root = operator_credentials(arguments)
    return replace(root, store=replace(root.store, url=arguments.nats_url or root.store.url))


async def _prepare_store(root: OperatorCredentials, policy: Policy | None) -> None:
    """A worker's own NATS user may neither make streams nor write the policy."""
    from capneg_ops.admin.account import forbid_rollups
    from capneg_ops.admin.control import controlling
    from capneg_ops.admin.policy import seed_policy

    async with controlling(root) as control:
        await forbid_rollups(control.store)
        if not await control.registry.has_policy():
            await seed_policy(control, policy)


async def _serve(settings: WorkerSettings, root: OperatorCredentials | None) -> None:
    import asyncio

    from capneg_workers import run_worker

    stop = asyncio.Event()
    on_stop_signal(stop.set)
    if root:
        await _prepare_store(root, settings.policy)
    await run_worker(settings, stop)
