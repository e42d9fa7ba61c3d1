"""`capneg setup`: a deployment's keys and credentials, for servers that capneg does not run."""

import shlex
from argparse import Namespace

from msgspec.structs import replace

from capneg._bus import check_url
from capneg._readers.credentials import read_credentials
from capneg_ops import nats_auth, service_secrets
from capneg_ops.output import Exit
from capneg_ops.stack.folder import Folder, State, new_state
from capneg_ops.stack.network import check_link_is_protected, read_authority
from capneg_schemas.credentials import OperatorCredentials, WorkerCredentials
from capneg_schemas.errors import InvalidInput
from capneg_workers.redis_link import check_redis_url


def run(arguments: Namespace) -> Exit:
    _check(arguments)
    folder, redis_url = Folder(arguments.dir), arguments.redis_url
    ca = read_authority(arguments.tls_ca) if arguments.tls_ca else None
    with folder.locked():
        state = _state(folder, arguments)
        if not arguments.private_network:
            check_link_is_protected(arguments.nats_url, "--nats-url", ca=ca)
            check_link_is_protected(state.agent_url or arguments.nats_url, "--agent-url", ca=ca)
        if arguments.secrets:
            service_secrets.check_owner(arguments.secrets, state, folder)
            redis_url = service_secrets.with_password(redis_url, state.redis_password)
        is_new = not folder.state.exists()
        if not _is_written(folder, state, arguments.nats_url, redis_url, ca):
            folder.write(state, arguments.nats_url, redis_url, ca)
        if arguments.secrets:
            service_secrets.hand_out(arguments.secrets, state, folder)
    print(f"{'wrote the keys to' if is_new else 'kept the keys in'} {folder.path}")
    if arguments.secrets:
        print(f"each service's secrets are under {arguments.secrets}")
        return Exit.SUCCESS
    if state.nats_account:
        key = nats_auth.public_key(state.nats_account_key)
        print(f"next: add the signing key {key} to the account, with JetStream on")
    else:
        print(f"next: include {folder.nats_accounts} in NATS's configuration, with JetStream on")
    print(f"then: capneg worker --dir {shlex.quote(str(arguments.dir))} --policy FILE")
    return Exit.SUCCESS


def _check(arguments: Namespace) -> None:
    check_url(arguments.nats_url)
    if arguments.agent_url is not None:
        check_url(arguments.agent_url)
    check_redis_url(arguments.redis_url)
    if arguments.nats_account is not None and not nats_auth.is_account(arguments.nats_account):
        problem = "is not an account's public key, which has 56 characters and starts with A"
        raise InvalidInput(problem, field="--nats-account")


def _state(folder: Folder, arguments: Namespace) -> State:
    state = folder.read_state() or new_state(ports=None)
    if state.ports:
        raise InvalidInput("holds a stack of `capneg up`", source=str(arguments.dir))
    return replace(
        state,
        nats_account=arguments.nats_account or state.nats_account,
        agent_url=arguments.agent_url or state.agent_url,
    )


def _is_written(
    folder: Folder, state: State, nats_url: str, redis_url: str, ca: str | None
) -> bool:
    """Writing makes new NATS users, which a restart with the same settings has no need of."""
    try:
        worker = read_credentials(folder.worker_credentials, WorkerCredentials)
        operator = read_credentials(folder.operator_credentials, OperatorCredentials)
    except InvalidInput:
        return False
    return (
        folder.read_state() == state
        and (worker.bus.url, worker.redis_url, worker.bus.ca) == (nats_url, redis_url, ca)
        and (worker.signing_key, worker.later_keys) == (state.signing_key, state.later_keys)
        and (operator.account, operator.agent_url) == (state.nats_account, state.agent_url)
        and folder.jwks.exists()
        and folder.nats_accounts.exists()
    )
