"""`capneg up`: a local stack, in the foreground."""

import asyncio
import shlex
import sys
from argparse import Namespace

from capneg_ops.commands import _inputs
from capneg_ops.commands._service import start_logging, until_stopped
from capneg_ops.output import Exit
from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import running_stack
from capneg_schemas.errors import InvalidInput
from capneg_workers.terms import METRICS_PATH


def run(arguments: Namespace) -> Exit:
    start_logging()
    asyncio.run(until_stopped(_serve(arguments)))
    return Exit.SUCCESS


async def _serve(arguments: Namespace) -> None:
    folder, policy = Folder(arguments.dir), _inputs.policy(arguments)
    if policy is None and not folder.state.exists():
        raise InvalidInput("a new stack needs a policy; `capneg init` writes one", field="--policy")
    exposure = Exposure(
        arguments.listen,
        arguments.public_host,
        arguments.tls_cert,
        arguments.tls_key,
        arguments.tls_ca,
        arguments.nats_is_patched,
    )
    async with running_stack(folder, policy, arguments.workers, exposure, dashboard=True) as stack:
        print("capneg is up; Ctrl-C stops it")
        # The token outlasts this run, so it goes to a terminal and never to a log.
        kept = f"{stack.dashboard_address}/ (with its token: dashboard_url in {folder.running})"
        print(f"  dashboard  {stack.dashboard_url if sys.stdout.isatty() else kept}")
        print(f"  NATS       {stack.nats_url}")
        for url in stack.worker_urls:
            print(f"  worker     {url}{METRICS_PATH}")
        print(f"  logs       {folder.logs}")
        print(f"next: capneg enroll NAME --dir {shlex.quote(str(arguments.dir))}")
        await stack.supervise()
