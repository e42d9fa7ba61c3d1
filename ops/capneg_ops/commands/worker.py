"""`capneg worker`: one worker, until a signal."""

import asyncio
import gc
import os
import sys
from argparse import Namespace
from functools import partial

import uvloop
from msgspec.structs import replace

from capneg_ops.commands import _inputs
from capneg_ops.commands._service import on_stop_signal
from capneg_ops.output import Exit
from capneg_ops.stack.network import check_link_is_protected
from capneg_schemas.credentials import WorkerCredentials
from capneg_workers.json_logs import secrets_in, start_json_logs
from capneg_workers.worker import Settings, run_worker


def run(arguments: Namespace) -> Exit:
    found = _inputs.credentials(arguments, WorkerCredentials)
    if arguments.nats_url and not arguments.private_network:
        check_link_is_protected(arguments.nats_url, "--nats-url", ca=found.store.ca)
    credentials = replace(
        found,
        bus=replace(found.bus, url=arguments.nats_url or found.bus.url),
        store=replace(found.store, url=arguments.nats_url or found.store.url),
        redis_url=arguments.redis_url or found.redis_url,
    )
    host, port = arguments.http
    reread = partial(_inputs.credentials, arguments, WorkerCredentials)
    settings = Settings(
        credentials,
        reread,
        _inputs.policy(arguments),
        arguments.concurrency,
        arguments.backlog,
        host,
        port,
        start_json_logs(arguments.log_level, secrets_in(credentials, os.environ)),
    )
    # A full collection would otherwise walk all that was imported, and stall a reply meanwhile.
    gc.freeze()
    # Nearly all that a negotiation makes is freed by counting, so collecting often finds nothing.
    gc.set_threshold(20_000, 20, 50)
    # While a thread makes a costly decision, the event loop waits this long after each signature.
    sys.setswitchinterval(0.0002)
    uvloop.run(_serve(settings))
    return Exit.SUCCESS


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    on_stop_signal(stop.set)
    await run_worker(settings, stop)
