"""`capneg setup`: a deployment's keys and credentials, for servers that capneg does not run."""

import shlex
from argparse import Namespace

from capneg._bus import check_url
from capneg_ops.output import Exit
from capneg_ops.stack.folder import Folder, new_state
from capneg_ops.stack.network import read_authority
from capneg_schemas.errors import InvalidInput
from capneg_workers.redis_link import pool_for


def run(arguments: Namespace) -> Exit:
    check_url(arguments.nats_url)
    pool_for(arguments.redis_url)
    folder = Folder(arguments.dir)
    ca = read_authority(arguments.tls_ca) if arguments.tls_ca else None
    with folder.locked():
        state = folder.read_state() or new_state(ports=None)
        if state.ports:
            raise InvalidInput("holds a stack of `capneg up`", source=str(arguments.dir))
        folder.write(state, arguments.nats_url, arguments.redis_url, ca)
    print(f"wrote the keys to {folder.path}")
    print(f"next: include {folder.nats_accounts} in NATS's configuration, with JetStream on")
    print(f"then: capneg worker --dir {shlex.quote(str(arguments.dir))} --policy FILE")
    return Exit.SUCCESS
