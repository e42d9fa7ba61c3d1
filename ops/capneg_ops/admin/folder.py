"""A deployment's folder. `state.json` has its keys and ports; the other files follow from it."""

import contextlib
import fcntl
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from capneg._files import write_json, write_private
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.operator_credentials import write_dashboard_operator
from capneg_ops.audit.keys import AuditKeys, archiver_seal_of
from capneg_schemas.credentials import (
    AccountAuthority,
    AgentCredentials,
    ArchiverCredentials,
    BrokerIdentity,
    BusAccess,
    ControllerCredentials,
    OperatorCredentials,
    WorkerCredentials,
)
from capneg_schemas.encoding import Stored, decode_stored, digest, encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import PrivateKey, PublicKey, jwks

_USERS: Final = {
    "capneg-worker": ("worker", nats_auth.ANSWERING),
    "capneg-store": ("worker", nats_auth.WORKER_STORE),
    "capneg-archiver": ("archiver", nats_auth.ARCHIVER),
    "capneg-operator": ("operator", nats_auth.OPERATOR),
    "capneg-controller": ("controller", nats_auth.CONTROLLER),
}
"""Each NATS user's service and permissions."""


class Ports(Struct, frozen=True):
    nats: int
    redis: int
    workers: tuple[int, ...]
    dashboard: int | None = None
    join: int | None = None


class FolderState(Stored, frozen=True):
    """`ports` is null where the servers are the operator's own."""

    issuer: str
    signing_key: str
    nats_operator_key: str
    nats_system_key: str
    nats_account_key: str
    redis_password: str
    ports: Ports | None
    later_keys: tuple[str, ...] = ()
    nats_account: str | None = None
    """An account of another operator, which lists `nats_account_key` as a signing key."""
    agent_url: str | None = None
    dashboard_token: str | None = None
    archive: str | None = None
    """Where `capneg up` keeps the archive, if not in the folder."""
    nats_signing_key: str | None = None
    """Makes users in the account key's stead, so that it can be replaced. An older folder has none
    until `rotate operator`."""
    generation: int = 1
    """It counts the keys that have made users."""
    has_first_logs: bool = True
    """Whether the store may have logs of format 1, which the archiver has to make anew."""
    salts: dict[str, str] = {}
    """By service. Its NATS users follow from its salt, so a new one replaces them."""
    resolver_dir: str = "nats-accounts"
    """Where each NATS server keeps the accounts that are pushed to it."""
    history: AuditKeys = AuditKeys(())
    """The public keys and seals up to the last rotation, which a restored store lacks."""
    ended_users: tuple[str, ...] = ()
    """The services' NATS users that were ended one by one, for the same reason."""

    def __post_init__(self) -> None:
        _ = self.public_keys

    @property
    def rotation_id(self) -> str:
        """It changes whenever a service's credentials are replaced."""
        return digest(encode(self.salts))

    @property
    def public_keys(self) -> list[PublicKey]:
        return [PrivateKey(seed).public for seed in (self.signing_key, *self.later_keys)]

    @property
    def is_strict(self) -> bool:
        """Whether NATS is to trust signing keys alone."""
        return bool(self.nats_signing_key) and not self.nats_account

    @property
    def user_signer(self) -> str:
        return self.nats_signing_key or self.nats_account_key

    @property
    def account(self) -> str | None:
        """The account that `user_signer` signs for, if it is not that key's own."""
        own = nats_auth.public_key(self.nats_account_key) if self.is_strict else None
        return self.nats_account or own

    def system_user(
        self, name: str, permissions: nats_auth.Permissions, url: str, ca: str | None
    ) -> BusAccess:
        """It ends when `nats_operator_key` is replaced."""
        system = self.nats_system_key
        seed = nats_auth.derived_seed("user", system, f"{name} {self.nats_operator_key}")
        account = nats_auth.public_key(system) if self.is_strict else None
        signer = self.system_signer or system
        return nats_auth.new_user(signer, name, permissions, url, ca, account, seed, issued_at=1)

    @property
    def system_signer(self) -> str | None:
        signer = nats_auth.derived_seed("account", self.nats_system_key, self.nats_operator_key)
        return signer if self.is_strict else None

    def user_seed(self, name: str) -> str:
        """The same at each start, so that no user is left behind that nobody could end."""
        salt = self.salts.get(_USERS[name][0], "")
        purpose = f"{name} {salt} {self.user_signer}"
        return nats_auth.derived_seed("user", self.nats_system_key, purpose)

    def users_of(self, *services: str) -> tuple[str, ...]:
        names = (name for name, (service, _) in _USERS.items() if service in services)
        return tuple(nats_auth.public_key(self.user_seed(name)) for name in names)

    def user(self, name: str, url: str, ca: str | None) -> BusAccess:
        key, seed, (service, permissions) = self.user_signer, self.user_seed(name), _USERS[name]
        if service == "archiver" and self.has_first_logs:
            permissions = nats_auth.REMAKING_ARCHIVER
        return nats_auth.new_user(key, name, permissions, url, ca, self.account, seed, issued_at=1)

    def root(self, url: str, ca: str | None) -> OperatorCredentials:
        return OperatorCredentials(
            account_key=self.user_signer,
            store=self.user("capneg-operator", url, ca),
            broker=BrokerIdentity(self.issuer, tuple(key.text for key in self.public_keys)),
            account=self.account,
            agent_url=self.agent_url,
            archiver_salt=self.salts.get("archiver", ""),
        )

    def authority(self, url: str, ca: str | None) -> AccountAuthority:
        return AccountAuthority(
            key=self.nats_operator_key,
            system=self.system_user("capneg-controller", nats_auth.SYSTEM, url, ca),
            account=nats_auth.public_key(self.nats_account_key),
            signing_keys=(nats_auth.public_key(self.user_signer),) if self.is_strict else (),
            generation=self.generation,
            services=self.users_of("operator", "controller"),
        )


def new_state(ports: Ports | None) -> FolderState:
    return FolderState(
        issuer=f"capneg:{secrets.token_hex(8)}",
        signing_key=PrivateKey.generate().seed,
        nats_operator_key=nats_auth.new_seed("operator"),
        nats_system_key=nats_auth.new_seed("account"),
        nats_account_key=nats_auth.new_seed("account"),
        redis_password=secrets.token_hex(24),
        ports=ports,
        nats_signing_key=nats_auth.new_seed("account"),
        has_first_logs=False,
    )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.state = path / "state.json"
        self.rotation = path / "rotation.json"
        self.restoring = path / "restore.json"
        self.running = path / "stack.json"
        self.jwks = path / "jwks.json"
        self.operator_credentials = path / "operator.creds"
        self.worker_credentials = path / "worker.creds"
        self.archiver_credentials = path / "archiver.creds"
        self.controller_credentials = path / "controller.creds"
        self.nats_accounts = path / "nats-accounts.conf"
        self.nats_config = path / "nats.conf"
        self.redis_config = path / "redis.conf"
        self.agents = path / "agents"
        self.operators = path / "operators"
        self.data = path / "data"
        self.archive = path / "archive"
        self.logs = path / "logs"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = "is in use by a running `capneg up`"
                raise InvalidInput(problem, source=str(self.path)) from None
            yield

    def read_state(self) -> FolderState | None:
        if self.state.exists():
            return decode_stored(self.state.read_bytes(), FolderState, str(self.state))
        if self.operator_credentials.exists():
            problem = "is missing; new keys would cut off every enrolled agent, so restore it"
            raise InvalidInput(problem, source=str(self.state))
        return None

    def write(self, state: FolderState, nats_url: str, redis_url: str, ca: str | None) -> None:
        """The same arguments give the same files."""

        def user(name: str) -> BusAccess:
            return state.user(name, nats_url, ca)

        public = state.public_keys
        worker = WorkerCredentials(
            issuer=state.issuer,
            signing_key=state.signing_key,
            bus=user("capneg-worker"),
            store=user("capneg-store"),
            redis_url=redis_url,
            later_keys=state.later_keys,
        )
        operator, authority = state.root(nats_url, ca), state.authority(nats_url, ca)
        archiver = ArchiverCredentials(
            state.issuer,
            archiver_seal_of(operator).seed,
            user("capneg-archiver"),
        )
        accounts = nats_auth.accounts_config(
            authority, state.nats_system_key, state.system_signer, state.resolver_dir
        )
        write_json(self.state, state)
        write_json(self.worker_credentials, worker)
        write_json(self.operator_credentials, operator)
        write_json(self.archiver_credentials, archiver)
        controller = ControllerCredentials(
            operator, user("capneg-controller"), None if state.nats_account else authority
        )
        write_json(self.controller_credentials, controller)
        write_json(self.jwks, jwks(*public))
        write_private(self.nats_accounts, accounts.encode())
        for public_file in (self.jwks, self.nats_accounts):
            public_file.chmod(0o644)

    def rewrite(self, state: FolderState, redis_url: str | None = None) -> None:
        """For the same servers. The agents' credentials here get the broker's keys too."""
        worker = read_credentials(self.worker_credentials, WorkerCredentials)
        self.write(state, worker.bus.url, redis_url or worker.redis_url, worker.bus.ca)
        broker = state.root(worker.bus.url, worker.bus.ca).broker
        for path, credentials in self.agent_files(state):
            write_json(path, replace(credentials, broker=broker))

    def agent_files(self, state: FolderState) -> Iterator[tuple[Path, AgentCredentials]]:
        for path in sorted(self.agents.glob("*.creds")):
            try:
                credentials = read_credentials(path, AgentCredentials)
            except InvalidInput:
                continue
            if credentials.broker.issuer == state.issuer:
                yield path, credentials

    def keys(self) -> FolderState:
        if state := self.read_state():
            return state
        raise InvalidInput("is missing, and only it has the keys", source=str(self.state))


def check_service_secrets(root: Path, state: FolderState, folder: Folder) -> None:
    """Lost keys must not be replaced unnoticed: the store and the agents belong to them."""
    path = root / "worker" / "worker.creds"
    if path.exists() and read_credentials(path, WorkerCredentials).issuer != state.issuer:
        problem = f"was made from other keys; restore them to {folder.path}, or delete this file"
        raise InvalidInput(problem, source=str(path))


def with_password(redis_url: str, password: str) -> str:
    scheme, _, rest = redis_url.partition("://")
    if scheme not in ("redis", "rediss") or "@" in rest or "password=" in rest:
        problem = "must be one server's, with no password, because --secrets makes that"
        raise InvalidInput(problem, field="--redis-url")
    return f"{scheme}://:{password}@{rest}"


def write_service_secrets(root: Path, state: FolderState, folder: Folder) -> None:
    """Give each service a folder to mount, with only the secrets that it needs."""

    def place(service: str, name: str) -> Path:
        (root / service).mkdir(mode=0o750, parents=True, exist_ok=True)
        return root / service / name

    operator = read_credentials(folder.operator_credentials, OperatorCredentials)
    write_private(place("nats", "accounts.conf"), folder.nats_accounts.read_bytes())
    write_private(place("redis", "redis.conf"), f"requirepass {state.redis_password}\n".encode())
    write_private(place("redis", "password"), state.redis_password.encode())
    write_private(place("worker", "worker.creds"), folder.worker_credentials.read_bytes())
    write_private(place("archiver", "archiver.creds"), folder.archiver_credentials.read_bytes())
    rotated = folder.operators / "dashboard.creds"
    dashboard = write_dashboard_operator(operator, place("dashboard", "operator.creds"), rotated)
    controller = read_credentials(folder.controller_credentials, ControllerCredentials)
    write_json(place("controller", "controller.creds"), replace(controller, operators=(dashboard,)))
    # Grafana runs as a user of its own, and reads its password as a member of our group.
    for path, mode in ((place("dashboard", "token"), 0o600), (place("grafana", "password"), 0o640)):
        if not path.exists():
            write_private(path, f"{secrets.token_hex(24)}\n".encode())
        path.chmod(mode)
